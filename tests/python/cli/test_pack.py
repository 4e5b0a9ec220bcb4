import base64
import io
import json
import os
import pickle
import struct
import zipfile

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from tidemill import _core
from tidemill._archive import layout


def contents(root):
    """What a program that opens the files sees."""
    if root.is_file():
        return root.read_bytes()
    return {path.name: contents(path) for path in root.iterdir()}


@pytest.fixture
def round_trip(command, tmp_path):
    def run(source, *flags):
        archive, back = tmp_path / "archive.tide", tmp_path / "back"
        packed = command("pack", source, archive, "--json", "--force", *flags)
        assert packed.code == 0, packed.err
        assert command("unpack", archive, back, "--force").code == 0
        assert contents(back) == contents(source)
        reader = _core.Reader.open_file(_core.Storage.local(), str(archive))
        packed.tensors = [(dtype, shape) for _, dtype, shape, _, _ in reader.entries(0)]
        packed.ratio, packed.back = json.loads(packed.out)["ratio"], back
        return packed

    return run


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def torch_bytes(state, **options):
    torch.save(state, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def second_moments(rows, columns):
    torch.manual_seed(0)
    return (3 * torch.randn(rows, 1) + 3 * torch.randn(1, columns) + torch.randn(rows, columns) / 4).exp()


def test_a_trainer_folder_comes_back(round_trip, model, tmp_path):
    folder = tmp_path / "checkpoint-500"
    for file in model.iterdir():
        written(folder / file.name, file.read_bytes())
    written(folder / "optimizer.pt", torch_bytes({"state": {0: {"exp_avg_sq": second_moments(64, 96)}}}))
    written(folder / "training_args.bin", torch_bytes(range(3)))
    written(folder / "empty file", b"")
    written(folder / "données" / os.fsdecode(b"latin-\xe9\n.txt"), b"text " * 1000)
    (folder / "runs" / "empty").mkdir(parents=True)
    script = written(folder / ".run.sh", b"#!/bin/sh\n")
    script.chmod(0o750)
    os.utime(script, ns=(0, 1_500_000_000_123_456_789))

    packed = round_trip(folder)
    assert packed.err == ""
    assert packed.ratio > 1.15
    assert {("float32", (320, 32)), ("float32", (64, 96))} <= {(d, tuple(s)) for d, s in packed.tensors}
    status = (packed.back / ".run.sh").stat()
    assert (status.st_mode & 0o777, status.st_mtime_ns) == (0o750, script.stat().st_mtime_ns)


@pytest.mark.parametrize("make", [lambda path: path.write_bytes(b""), lambda path: path.mkdir()])
def test_nothing_comes_back_as_nothing(round_trip, tmp_path, make):
    make(tmp_path / "empty")
    assert round_trip(tmp_path / "empty").tensors == []


def test_odd_safetensors_keep_their_tensors(round_trip, tmp_path):
    header = {
        "late": {"data_offsets": [101, 149], "shape": [3, 4], "dtype": "F32"},
        "__metadata__": {"dtype": "F32", "note": "é"},
        "early": {"dtype": "BF16", "shape": [2, 5], "data_offsets": [3, 23]},
        "overlaps": {"dtype": "I16", "shape": [7], "data_offsets": [11, 25]},
        "unknown": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [30, 33]},
        "wrong size": {"dtype": "F64", "shape": [9], "data_offsets": [40, 48]},
        "empty": {"dtype": "F16", "shape": [0, 2**62], "data_offsets": [50, 50]},
        "past the end": {"dtype": "I64", "shape": [2**40], "data_offsets": [149, 149 + 2**43]},
    }
    text = json.dumps(header, indent=3, ensure_ascii=False).encode() + b" \n\0"
    file = written(tmp_path / "odd.safetensors", struct.pack("<Q", len(text)) + text + os.urandom(160))
    tensors = round_trip(file).tensors
    assert [each for each in tensors if each[0] != "uint8"] == [("bfloat16", [2, 5]), ("float32", [3, 4])]


@pytest.mark.parametrize("shape", [(1100, 4100), (40, 120_001), (3, 1_500_001)])
def test_wide_matrices_stream(round_trip, tmp_path, shape):
    file = written(tmp_path / "wide.safetensors", save({"w": torch.rand(shape), "b": torch.ones(3)}))
    assert round_trip(file, "--threads", 3).ratio > 1.15


@pytest.mark.parametrize(
    "options",
    [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}],
    ids=["zip", "protocol 5", "legacy"],
)
def test_pytorch_files_are_seen_as_their_tensors(round_trip, tmp_path, options):
    flat = torch.randn(1000)
    state = {
        "parameter": (tied := torch.nn.Parameter(torch.randn(6, 70).bfloat16())),
        "tied": tied,
        "transposed": torch.randn(5, 80).half().T,
        "channels last": torch.randn(4, 3, 2, 7).double().to(memory_format=torch.channels_last),
        "views": [flat[100:400].view(10, 30), flat[400:900].view(20, 25), flat[::2]],
        "float8": torch.randn(8, 9).to(torch.float8_e4m3fn),
        "empty": torch.empty(0, 3),
        "plain": [{1, 2}, b"x", 2**70, (1.5, None)],
    }
    packed = round_trip(written(tmp_path / "pytorch_model.bin", torch_bytes(state, **options)))
    assert sorted(each for each in packed.tensors if each[0] != "uint8") == [
        ("bfloat16", [6, 70]),
        ("float16", [5, 80]),
        ("float32", [10, 30]),
        ("float32", [20, 25]),
        ("float32", [100]),
        ("float32", [100]),
        ("float64", [4, 2, 7, 3]),
        ("float8_e4m3fn", [8, 9]),
    ]


def test_row_and_column_prediction_applies_inside_a_pytorch_file(round_trip, tmp_path):
    moments = second_moments(300, 500)
    shaped = round_trip(written(tmp_path / "a.pt", torch_bytes(moments))).ratio
    flat = round_trip(written(tmp_path / "b.pt", torch_bytes(moments.flatten()))).ratio
    assert shaped > flat * 1.08


def test_a_pickle_is_never_run(round_trip, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = tmp_path / "in"
    written(folder / "a.pt", torch_bytes([Runs(), torch.ones(4, 5)]))
    written(folder / "b.bin", torch_bytes([Runs(), torch.ones(6, 7)], _use_new_zipfile_serialization=False))
    written(folder / "c.pkl", pickle.dumps(Runs()))
    tensors = round_trip(folder).tensors
    assert ("float32", [4, 5]) in tensors and ("float32", [6, 7]) in tensors
    assert not (tmp_path / "ran").exists()


def test_files_that_are_not_understood_come_back_with_a_warning(round_trip, tmp_path, monkeypatch):
    whole = torch_bytes({"w": torch.ones(100)})
    written(tmp_path / "in" / "cut.pt", whole[:-40])
    written(tmp_path / "in" / "large.pt", torch_bytes("x" * 2000))
    written(tmp_path / "in" / "deep.safetensors", struct.pack("<Q", 10**5) + b'{"a":' + b"[" * 10**5)
    with zipfile.ZipFile(tmp_path / "in" / "zipped again.pt", "w", zipfile.ZIP_DEFLATED) as again:
        for name in (original := zipfile.ZipFile(io.BytesIO(whole))).namelist():
            again.writestr(name, original.read(name))
    monkeypatch.setattr(layout, "MAX_PICKLE_BYTES", 1000)
    warnings = round_trip(tmp_path / "in").err.splitlines()
    assert [line.split()[1].rpartition("/")[2] for line in warnings] == [
        "cut.pt",
        "deep.safetensors",
        "large.pt",
    ]


_STATE = {"a": torch.ones(3, 4), "b": torch.ones(5).half()}
_SAMPLES = [save(_STATE), torch_bytes(_STATE), torch_bytes(_STATE, _use_new_zipfile_serialization=False)]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(_SAMPLES), st.lists(st.tuples(st.integers(0, 2000), st.binary(max_size=3)), max_size=3)
)
def test_spans_cover_any_damaged_file(tmp_path, sample, edits):
    data = bytearray(sample)
    for at, replacement in edits:
        data[at % len(data) : at % len(data) + 1] = replacement
    file, done = written(tmp_path / "file", data), []
    (tmp_path / "out").unlink(missing_ok=True)
    _core.Packer(tmp_path / "out", "none", 1).add(
        file, layout.spans(layout.parts(file, len(data)), "file"), done.append
    )
    assert sum(done) == len(data)


@pytest.fixture
def hub_cache(tmp_path):
    root = tmp_path / "models--a--b"
    written(root / "blobs" / "0f3a", save({"w": torch.randn(50, 60)}))
    (snapshot := root / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to("../../blobs/0f3a")
    return root


def test_links_that_leave_the_input_become_files(round_trip, hub_cache):
    (hub_cache / "snapshots" / "main" / "folder").symlink_to(hub_cache / "blobs")
    back = round_trip(hub_cache / "snapshots" / "main").back
    assert not any(path.is_symlink() for path in back.rglob("*"))


def test_links_inside_the_input_stay_links(round_trip, hub_cache):
    (hub_cache / "latest").symlink_to(hub_cache / "snapshots" / "main")
    packed = round_trip(hub_cache)
    assert packed.tensors.count(("float32", [50, 60])) == 1
    assert os.readlink(packed.back / "snapshots" / "main" / "model.safetensors") == "../../blobs/0f3a"
    assert os.readlink(packed.back / "latest") == "snapshots/main"


def test_what_holds_no_bytes_is_left_out_with_a_warning(command, hub_cache, tmp_path):
    os.mkfifo(hub_cache / "pipe")
    (hub_cache / "dangling").symlink_to("nowhere")
    packed = command("pack", hub_cache, tmp_path / "a.tide")
    assert packed.code == 0
    assert "dangling is left out" in packed.err and "pipe is left out" in packed.err


def test_a_link_to_a_folder_above_is_refused(command, hub_cache, tmp_path):
    (hub_cache / "snapshots" / "up").symlink_to("..")
    packed = command("pack", hub_cache / "snapshots", tmp_path / "a.tide")
    assert packed.code == 1 and "which holds it" in packed.err


_VERSION_1 = """
VElERU1JTEwBAAEAeIElaK9OVRX00ciYABqcGenhygxAAAAAAAAAAHsidyI6eyJkdHlwZSI6IkYzMiIsInNoYXBlIjpbMiwzXSwi
ZGF0YV9vZmZzZXRzIjpbMCwyNF19fSAgICAgICDdYMokCm5uVgCEJSFhOJEGAAAAAAAAgD8AAABAAABAQAAAgEAAAKBAANoBWyJh
cmNoaXZlIiwxLFtbImZvbGRlciIsIiIsNDkzLDE3OTgxODM3NDY2MDU4ODgzMDMsMCwiIl0sWyJmaWxlIiwiYS5zYWZldGVuc29y
cyIsNDIwLDE3OTgxODM3NDY2MDU4ODgzMDMsMiwiIl0sWyJmb2xkZXIiLCJlbXB0eSIsNDkzLDE3OTgxODM3NDY1NzY5NTU5NzMs
MCwiIl0sWyJsaW5rIiwibGluayIsNDIwLDE3OTgxODM3NDY2MDU4ODgzMDMsMCwiYS5zYWZldGVuc29ycyJdXV0CD2Euc2FmZXRl
bnNvcnNAMAEAAUgBAAFIAUgBSBBYr05VFfTRyJgPYS5zYWZldGVuc29yczp3CwACAgMCAAACAgMBBgEGaCjdYMokCm5uVpAAAAAA
AAAAWW1+lIcjagpaYx4oyYwpHQ==
"""


def test_an_archive_of_version_1_is_read_for_ever(command, tmp_path):
    archive = written(tmp_path / "a.tide", base64.b64decode(_VERSION_1))
    assert command("unpack", archive, tmp_path / "out").code == 0
    assert load_file(tmp_path / "out" / "link")["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert os.readlink(tmp_path / "out" / "link") == "a.safetensors"
    assert os.listdir(tmp_path / "out" / "empty") == []
