"""Damaged, unsafe and oversized input, and outputs that fail half way."""

import os
import pickle
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import forked
import tidemill
from convert.jobs import killed_before_it_appears
from convert.states import assert_identical
from integration_support import flip_a_bit
from tidemill import _core
from tidemill._convert import dcp_reader, deferred, torch_reader
from tidemill._convert.files import Files

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = {"w": torch.arange(12.0).view(3, 4), "more": {"n": [1, 2]}}
OUTPUTS = ["out", "out.tide", "out.pt", "out.dcp"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def edit_metadata(change):
    dcp.save(STATE, checkpoint_id="a.dcp")
    change(metadata := dcp.FileSystemReader("a.dcp").read_metadata())
    Path("a.dcp/.metadata").write_bytes(pickle.dumps(metadata))


def each_place(**changes):
    return lambda metadata: [vars(each).update(changes) for each in metadata.storage_data.values()]


def test_no_pickle_runs_code(refusal):
    state = {"x": MakesAFolder()}
    torch.save(state, "zip.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    dcp.save(state, checkpoint_id="value.dcp")
    edit_metadata(lambda metadata: setattr(metadata, "planner_data", state))
    for name in ("zip.pt", "legacy.pt", "value.dcp", "a.dcp"):
        assert "posix.mkdir" in (told := refusal(name, "out")) and "save it again" in told


def nested(kind, depth, width=1):
    value = kind()
    for _ in range(depth):
        value = kind([value] * width)
    return value


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (lambda: torch.Tensor, "a class, a function or a bare storage"),
        (lambda: torch.ones(1).untyped_storage(), "a class, a function or a bare storage"),
        (lambda: np.array([{}]), "neither numbers nor text"),
        (lambda: torch.ones(1, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_sparse_csr(), "only COO"),
        (lambda: torch.ones(1).expand(1 << 40), "would grow by over 1 GiB"),
        (lambda: nested(list, 101), "nested over 100 deep"),
        (lambda: nested(tuple, 101), "nested over 100 deep"),
        (lambda: (lambda own: own.append(own) or own)([]), "contains itself"),
        (lambda: nested(list, 60, width=2), "over 50,000,000 values"),
        (lambda: nested(tuple, 60, width=2), "over 50,000,000 values"),
    ],
)
def test_what_is_not_converted_is_named(refusal, make, cause):
    torch.save({"x": make()}, "a.pt")
    assert cause in refusal("a.pt", "out.pt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (each_place(relative_path="../outside.distcp"), "not a file inside its folder"),
        (each_place(relative_path="/outside.distcp"), "not a file inside its folder"),
        (each_place(relative_path="\x1b[2J"), r"a.dcp/\x1b[2J: there is no such file"),
        (each_place(length=1 << 40), "__0_0.distcp: it is damaged or cut short"),
        (each_place(transform_descriptors=["stream.zstd/1"]), "written through stream.zstd/1"),
        (lambda metadata: metadata.state_dict_metadata["w"].chunks.clear(), "leave a gap"),
        (
            lambda metadata: setattr(metadata.state_dict_metadata["w"], "size", torch.Size([4, 3])),
            "leave a gap",
        ),
        (
            lambda metadata: setattr(metadata.state_dict_metadata["w"].properties, "dtype", torch.int32),
            "not as",
        ),
    ],
)
def test_metadata_is_not_believed(refusal, change, cause):
    edit_metadata(change)
    assert cause in refusal("a.dcp", "out")


def test_other_kinds_of_dcp_folder_are_named(refusal):
    dcp.save(STATE, checkpoint_id="a.dcp")
    os.rename("a.dcp/.metadata", "a.dcp/__0.metadata")
    assert "use_collectives=False" in refusal("a.dcp", "out")
    os.remove("a.dcp/__0.metadata")
    assert "DCP did not finish it" in refusal("a.dcp", "out")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("harmed", ["a.pt", "legacy.pt", "a.dcp/.metadata", "a.dcp/__0_0.distcp"])
def test_truncation_and_flipped_bits_give_an_error_or_the_same_state(harmed):
    def read():
        files = Files(harmed.partition("/")[0], None)
        state = dcp_reader.load(files) if "/" in harmed else torch_reader.load(files.open(), harmed, files)
        return {
            path: each.values.tensor() if isinstance(each, deferred.Deferred) else each
            for path, each in deferred.walk(state)
            if not isinstance(each, dict)
        }

    torch.save(STATE, "a.pt")
    torch.save(STATE, "legacy.pt", _use_new_zipfile_serialization=False)
    dcp.save(STATE, checkpoint_id="a.dcp")
    good, expected = (path := Path(harmed)).read_bytes(), read()
    for at in range(0, len(good), 7):
        path.write_bytes(good[:at])
        with pytest.raises(tidemill.Error):
            read()
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
        try:
            found = read()
        except tidemill.Error:
            continue
        if harmed in ("a.pt", "a.dcp/__0_0.distcp"):  # The others have no checksum.
            assert_identical(found, expected)


@pytest.mark.parametrize("out", OUTPUTS)
def test_damage_found_half_way_leaves_nothing(refusal, out):
    state = {"first": torch.zeros(10), "second": torch.randn(20_000)}
    torch.save(state, "a.pt")
    tidemill.save(state, "a.tide")
    for name in ("a.pt", "a.tide"):
        flip_a_bit(Path(name), 30_000)
        assert name in refusal(name, out)


@pytest.mark.parametrize("flags", [*([name] for name in OUTPUTS), ["run", "--as-step", 1]])
@pytest.mark.parametrize("source", ["a.pt", "a.tide"])
def test_a_full_disk_leaves_nothing(command, source, flags):
    (torch.save if source == "a.pt" else tidemill.save)({"w": torch.randn(50_000)}, source)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):
            result = command("convert", source, *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result.code == 1 and result.err.endswith("File too large\n") and result.err.count("\n") == 1
    assert set(os.listdir()) <= {source, "run"} and not list(Path("run").glob("*step*"))


def test_ctrl_c_cancels_the_cores_save(command, monkeypatch):
    def interrupted(save, _seconds):
        saves.append(save)
        raise KeyboardInterrupt

    saves = []
    torch.save({"w": torch.randn(1000).expand(200_000, 1000)}, "a.pt")
    monkeypatch.setattr(_core.Save, "wait_for", interrupted)
    assert command("convert", "a.pt", "out").code == 130 and os.listdir() == ["a.pt"]
    with pytest.raises(tidemill.Error, match="cancelled"):
        saves[0].result()


@pytest.mark.parametrize("out", OUTPUTS)
def test_a_kill_leaves_only_a_hidden_folder(convert, tmp_path, out):
    torch.save(STATE, "a.pt")
    (process := forked.launch(killed_before_it_appears, tmp_path, out)).join()
    assert process.exitcode == -signal.SIGKILL
    assert [name for name in os.listdir() if not name.endswith(".partial")] == ["a.pt"]
    convert("a.pt", out)
