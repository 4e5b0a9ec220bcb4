"""What `save` takes, and that `load` gives it back."""

import collections
import json
import random
import struct
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tidemill
from checkpoint.training import fingerprint, flip
from tidemill import _core

VALUES = {
    "scalars": [
        None,
        True,
        0,
        -(2**63),
        2**20000,
        1.0,
        -0.0,
        float("inf"),
        float("nan"),
        1 - 2j,
        "é\ud800",
        "",
    ],
    "bytes": [b"", b"\0\xff", bytes(range(256)) * 40],
    "keys": {1: "int", "1": "str", 1.5: 0, None: 0, (1, ("a", b"b")): 0, b"k": 0, np.int64(7): 0},
    "colliding names": {
        "a/b": torch.ones(1),
        "a.b": torch.ones(2),
        "a": {"b": torch.ones(3)},
        1: torch.ones(4),
        "1": torch.ones(5),
        "\udc80": torch.ones(6),
    },
    "containers": [
        (),
        [],
        {},
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        torch.Size([2, 3]),
    ],
    "lookalikes": [["tensor", "x", False], ["int", "0x1"]],
    "strided": [torch.randn(300, 1100).T, torch.arange(20)[::3], torch.randn(1).expand(4, 5)],
    "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).half(),
    "lazy views": [
        torch.randn(4, dtype=torch.complex64).conj(),
        torch.randn(4, dtype=torch.complex64).conj().imag,
    ],
    "small": [torch.tensor(3), torch.empty(0, 4), torch.empty(0), torch.tensor([True])],
    "autograd": [torch.nn.Parameter(torch.randn(3)), torch.randn(3, requires_grad=True)],
    "dtypes": [torch.randn(70).to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float64)],
    "sparse": torch.eye(4).to_sparse(),
    "arrays": [
        np.arange(12).reshape(3, 4).T,
        np.array(2.5),
        np.zeros((0, 3)),
        np.array(["a", "bc"]),
        np.arange(3, dtype=">u2"),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.array([(1, 2.0)], [("a", "i2"), ("b", "f8")]),
    ],
    "numpy scalars": [np.float32(1.5), np.float64(2), np.bool_(True), np.str_("ab"), np.str_("")],
    "numpy generators": [np.random.RandomState(1).get_state(), np.random.default_rng(1).bit_generator.state],
    "bare tensor": torch.randn(5),
}


@pytest.mark.parametrize("name", VALUES)
def test_comes_back_as_it_went_in(tmp_path, name):
    tidemill.save(VALUES[name], tmp_path / "f")
    assert fingerprint(tidemill.load(tmp_path / "f")) == fingerprint(VALUES[name])


def test_any_nesting_comes_back(tmp_path):
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
    leaves = scalars | st.lists(st.integers(0, 9)).map(torch.tensor)
    trees = st.recursive(
        leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(scalars, inner)
    )

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(trees)
    def check(value):
        tidemill.save(value, tmp_path / "f")
        assert fingerprint(tidemill.load(tmp_path / "f")) == fingerprint(value)

    check()


def test_a_nan_keeps_its_payload(tmp_path):
    bits = bytes.fromhex("fff8000000001234")
    tidemill.save(struct.unpack(">d", bits), tmp_path / "f")
    assert struct.pack(">d", *tidemill.load(tmp_path / "f")) == bits


@pytest.mark.parametrize(
    "codec", ["auto", "ans", pytest.param("zstd", marks=pytest.mark.encodes_nothing), "none"]
)
def test_every_codec_loads_on_any_device(tmp_path, codec, device):
    value = {"w": torch.randn(700, 500, device=device), "t": torch.randn(30, 20, device=device).T}
    tidemill.save(value, tmp_path / "f", codec=codec)
    for target in {"cpu", device}:
        loaded = tidemill.load(tmp_path / "f", device=target)
        assert loaded["w"].device.type == target
        assert fingerprint(loaded) == fingerprint(value)


def test_tied_tensors_are_stored_once_and_a_slice_alone(tmp_path):
    weight = torch.randn(100_000)
    tidemill.save({"a": weight, "b": weight.detach(), "slice": torch.randn(2_000_000)[:10]}, tmp_path / "f")
    loaded = tidemill.load(tmp_path / "f")
    assert loaded["a"] is loaded["b"]
    assert (tmp_path / "f").stat().st_size < weight.nbytes


def test_what_was_loaded_can_be_saved_over_its_own_file(tmp_path):
    value = torch.randn(300_000)
    tidemill.save(value, tmp_path / "f")
    tidemill.save(tidemill.load(tmp_path / "f"), tmp_path / "f")
    assert torch.equal(tidemill.load(tmp_path / "f"), value)
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_a_part_loads_without_the_rest(tmp_path):
    tidemill.save({"big": torch.randn(9000), "in": {"a": 1, "b": 2}}, tmp_path / "f")
    flip(tmp_path / "f", 1000)
    assert tidemill.load(tmp_path / "f", only=[("in", "b")]) == {"in": {"b": 2}}
    with pytest.raises(tidemill.CorruptionError, match="of big is damaged"):
        tidemill.load(tmp_path / "f")
    with pytest.raises(tidemill.Error, match="no part 'x'; it has 'big', 'in'"):
        tidemill.load(tmp_path / "f", only=["x"])


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        str,
        random.SystemRandom(),
        time.gmtime(0),
        np.array([None]),
        torch.empty(1, device="meta"),
        {collections.namedtuple("Key", "w")(torch.ones(1)): 0},
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_path_and_the_old_file_stays(tmp_path, value):
    tidemill.save(1, tmp_path / "f")
    with pytest.raises(tidemill.Error, match="cannot save outer/1/inner:"):
        tidemill.save({"outer": [0, {"inner": value}]}, tmp_path / "f")
    assert tidemill.load(tmp_path / "f") == 1


def test_nesting_has_a_limit(tmp_path):
    nested = 0
    for _ in range(100):
        nested = {"k": nested}
    tidemill.save(nested, tmp_path / "f")
    assert tidemill.load(tmp_path / "f") == nested
    cycle = []
    cycle.append(cycle)
    for value in ([nested], cycle):
        with pytest.raises(tidemill.Error, match="nested over 100 deep"):
            tidemill.save(value, tmp_path / "f")


@pytest.mark.parametrize(
    "tree",
    [
        "[" * 100_000,
        "{}",
        "[]",
        '["pickle", "x"]',
        '["tensor", "absent", false]',
        '["dict", 1]',
        '["enum", 1]',
        '["enum", ["list", 1, 1]]',
        '["deque", ["list", ["list"], -1]]',
        '["fraction", ["list", 1, 0]]',
        '["bytearray", 1000000000000]',
        '["numpy_random", ["dict", "bit_generator", "seed"]]',
        '["tensor", 5, false]',
        '["versioned", 1, null]',
        '["optimizer", null, "SGD"]',
        '["int", "not hex"]',
        '["dict", ["list"], 1]',
        '["list",' * 300 + "1" + "]" * 300,
        json.dumps(["scalar", "|O", "00" * 8]),
    ],
    ids=lambda tree: tree[:12],
)
@pytest.mark.usefixtures("deep_recursion")
def test_a_malformed_tree_under_good_checksums_is_refused(tmp_path, tree):
    request = _core.Request()
    request.metadata = tree
    sink = _core.Sink.file(_core.Storage.local(), str(tmp_path / "f"))
    _core.Snapshotter("auto", 1, 0, 1, True).save(request, sink, False).result()
    with pytest.raises(tidemill.Error, match="cannot read"):
        tidemill.load(tmp_path / "f")


def test_the_wrong_kind_of_path_gets_its_cause(tmp_path):
    torch.save({}, tmp_path / "torch.pt")
    for path, cause in [
        ("absent", "No such file"),
        ("torch.pt", "not a tidemill file"),
        (".", "no checkpoint"),
    ]:
        with pytest.raises(tidemill.Error, match=cause):
            tidemill.load(tmp_path / path)
    with pytest.raises(tidemill.Error, match="not a regular file"):
        tidemill.save(1, tmp_path)
    with pytest.raises(tidemill.Error, match=r"torch\.pt"):
        tidemill.save(1, tmp_path / "torch.pt" / "f")


def test_the_generators_of_intels_gpus_are_saved_and_a_missing_one_is_named(monkeypatch):
    restored = {}
    with monkeypatch.context() as xpu:
        xpu.setattr(torch.xpu, "is_initialized", lambda: True)
        xpu.setattr(torch.xpu, "init", lambda: None)
        xpu.setattr(torch.xpu, "device_count", lambda: 1)
        xpu.setattr(torch.xpu, "get_rng_state_all", lambda: [torch.tensor([7])])
        xpu.setattr(torch.xpu, "set_rng_state", lambda value, index: restored.update({index: value.item()}))
        state = tidemill.RngState().state_dict()
        tidemill.RngState().load_state_dict(state)
    assert restored == {0: 7}
    with pytest.warns(UserWarning, match="1 GPUs was saved and 0 are here"):
        tidemill.RngState().load_state_dict(state)
