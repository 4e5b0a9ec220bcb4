"""Every way to read: with few descriptors, beside a writer that prunes, and given the wrong kind of file."""

import contextlib
import gc
import io
import json
import os
import pickle
import resource
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tidemill
from tidemill import Checkpointer, _core
from tidemill._checkpoint.options import Encoding
from tidemill._checkpoint.request import save_now
from tidemill._cli.main import main
from tidemill._state.flatten import Leaf
from tidemill._storage.location import locate
from tidemill.integrations.dcp import TidemillReader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error:passing over")

# As DCP lays a state out, so that every reader accepts it.
TREE = json.dumps(["object", ["dict", "w", ["tensor", "w", False]], "torch.distributed.checkpoint"])


def save(path, step, ranks):
    """One process writes each rank's file, with one element that is `step` plus the rank. It keeps one."""
    location = locate(path)
    folder = _core.Folder(location.storage, location.path)
    draft, reports = folder.begin(step), []
    for rank in range(ranks):
        part = _core.RankPart(location.storage, draft, step, rank)
        leaf = Leaf("w", torch.tensor([float(step + rank)]), share=([ranks], [rank], True))
        save_now(TREE, [leaf], Encoding("none", 1, 0, 1), part.sink())
        reports.append(part.report())
    folder.commit(draft, reports)
    folder.prune(_core.Retention(1))
    folder.unlock()


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main([*map(str, arguments), "--json"])
    assert code == 0, out.getvalue() + err.getvalue()
    return json.loads(out.getvalue())


def step_of(w):
    assert torch.equal(w - w[0], torch.arange(len(w)).float())
    return int(w[0])


def restore(path, ranks, _):
    state = {"w": torch.empty(ranks)}
    assert Checkpointer(path).restore(state) == step_of(state["w"])
    return step_of(state["w"])


def through_dcp(path, ranks, _):
    state = {"w": torch.empty(ranks)}
    dcp.load(state, storage_reader=TidemillReader(path))
    return step_of(state["w"])


def export(path, _, scratch):
    command("export", path, scratch / "out.safetensors", "--force")
    return step_of(safetensors.torch.load((scratch / "out.safetensors").read_bytes())["w"])


READERS = {
    "load": lambda path, *_: step_of(tidemill.load(path)["w"]),
    "Checkpointer.load": lambda path, *_: step_of(Checkpointer(path).load()["w"]),
    "restore": restore,
    "dcp": through_dcp,
    "export": export,
    "inspect": lambda path, *_: command("inspect", path)["step"],
    "verify": lambda path, *_: command("verify", path)["checked"][-1]["step"],
    "cost": lambda path, *_: command("cost", "--checkpoint", path) and Checkpointer(path).steps()[-1],
}


def open_under(folder):
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


@pytest.fixture(scope="module")
def many_ranks(tmp_path_factory):
    save(path := tmp_path_factory.mktemp("many"), 7, ranks=1024)
    return path


@pytest.mark.parametrize("name", READERS)
def test_1024_ranks_are_read_with_256_descriptors(many_ranks, tmp_path, name):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    gc.disable()
    try:
        assert READERS[name](many_ranks, 1024, tmp_path) == 7
        assert open_under(many_ranks) == []
    finally:
        gc.enable()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "fail",
    [
        lambda path: tidemill.load(path, only=["absent"]),
        lambda path: Checkpointer(path).load(only=["absent"]),
        lambda path: Checkpointer(path).restore({"w": torch.empty(9)}),
        lambda path: dcp.load({"absent": torch.empty(2)}, storage_reader=TidemillReader(path)),
    ],
)
def test_a_kept_exception_holds_no_file_open(tmp_path, fail):
    save(tmp_path, 1, ranks=2)
    with pytest.raises((tidemill.Error, dcp.CheckpointException)) as kept:
        fail(tmp_path)
    assert kept.tb and open_under(tmp_path) == []


@pytest.fixture
def when_opened(monkeypatch):
    """Runs an action once, when a reader has read a manifest but no rank's file."""

    def arrange(action):
        open_folder, waiting = _core.Reader.open_folder, [action]

        def opening(*arguments):
            reader = open_folder(*arguments)
            if waiting:
                waiting.pop()()
            return reader

        monkeypatch.setattr(_core.Reader, "open_folder", opening)

    return arrange


@pytest.mark.parametrize("store", ["file", "memory"])
@pytest.mark.parametrize("name", READERS)
def test_a_reader_whose_checkpoint_is_pruned_reads_the_next(tmp_path, when_opened, name, store):
    path = f"{store}://{tmp_path}/run"
    save(path, 1, ranks=2)
    when_opened(lambda: save(path, 2, ranks=2))
    assert READERS[name](path, 2, tmp_path) == 2


@pytest.mark.parametrize(("ranks", "problem"), [(2, None), (3, "holds other tensors")])
def test_dcp_follows_a_prune_after_planning_only_to_the_same_tensors(tmp_path, ranks, problem):
    class Late(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            save(tmp_path, 2, ranks)
            return plan

    save(tmp_path, 1, ranks=2)
    state = {"w": torch.zeros(2)}
    with pytest.raises(dcp.CheckpointException, match=problem) if problem else contextlib.nullcontext():
        dcp.load(state, storage_reader=TidemillReader(tmp_path), planner=Late())
    assert state["w"].tolist() == ([0, 0] if problem else [2, 3])


def test_asking_for_a_pruned_step_says_so(tmp_path, when_opened):
    save(tmp_path, 1, ranks=1)
    when_opened(lambda: save(tmp_path, 2, ranks=1))
    for read, cause in [
        (lambda: Checkpointer(tmp_path).load(1), "step 1: it was pruned while it was being read"),
        (lambda: Checkpointer(tmp_path).load(1), "step 1: it has been pruned"),
        (lambda: tidemill.load(tmp_path / "000001-step-1"), "has been pruned"),
        (lambda: TidemillReader(tmp_path, step=1).read_metadata(), "has been pruned"),
    ]:
        with pytest.raises(tidemill.Error, match=cause) as error:
            read()
        assert not isinstance(error.value, tidemill.CorruptionError)


def test_a_file_replaced_on_a_store_without_versions_is_read_again(tmp_path, monkeypatch):
    url, restore_tensors, waiting = f"memory://{tmp_path}/a.tide", _core.restore, [2.0]

    def replace_first(*arguments):
        if waiting:
            tidemill.save(torch.full((9,), waiting.pop()), url)
        return restore_tensors(*arguments)

    tidemill.save(torch.ones(9), url)
    monkeypatch.setattr(_core, "restore", replace_first)
    assert tidemill.load(url).tolist() == [2] * 9


def test_a_users_failure_does_not_shield_a_checkpoint_from_pruning(tmp_path):
    class Refusing:
        def state_dict(self):
            raise tidemill.Error("not now")

        def load_state_dict(self, state):
            raise tidemill.Error("not now")

    with Checkpointer(tmp_path, keep=1) as ckpt:
        ckpt.save(1, {"a": torch.nn.Linear(2, 2)})
        with pytest.raises(tidemill.Error, match="not now"):
            ckpt.restore({"a": Refusing()})
        with pytest.raises(tidemill.Error, match="cannot load to the device"):
            ckpt.load(device="nowhere")
        ckpt.save(2, {})
    assert ckpt.steps() == [2]


@pytest.mark.parametrize("store", ["file", "memory"])
@pytest.mark.parametrize("name", READERS)
def test_names_that_are_not_utf_8_stop_no_reader_and_no_save(tmp_path, name, store):
    path, litter = f"{store}://{tmp_path}/run", os.fsdecode(b"caf\xe9")
    save(path, 1, ranks=2)
    for place in (f"{litter}.txt", f"{litter}/a", f"000001-step-1/{litter}"):
        with fsspec.open(f"{path}/{place}", "wb"):
            pass
    assert READERS[name](path, 2, tmp_path) == 1
    save(path, 2, ranks=2)
    assert READERS[name](path, 2, tmp_path) == 2


def test_a_messy_folder_of_files_is_verified(tmp_path, capsys):
    tidemill.save(torch.ones(9), tmp_path / "a.tide")
    (tmp_path / "._a.tide").write_bytes(b"\0\5\x16\7")
    (odd := tmp_path / os.fsdecode(b"caf\xe9")).touch()
    assert len(command("verify", tmp_path)["checked"]) == 1
    odd.rename(f"{odd}.tide")
    assert main(["verify", str(tmp_path), "--json"]) == 1
    good, bad = json.loads(capsys.readouterr().out)["checked"]
    assert (good["status"], bad["status"]) == ("ok", "unreadable") and "rename it" in bad["problems"][0]


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "b")


@pytest.mark.parametrize(
    ("write", "what"),
    [
        (lambda path: torch.save({"w": torch.ones(9)}, path), "torch.save"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "torch.save"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(9)}, path), "safetensors"),
        (lambda path: path.write_bytes(tidemill.compress(torch.ones(9))), "tidemill.decompress"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "pickle"),
        (lambda path: np.save(path, np.ones(9)), "numpy"),
        (write_zip, "zip archive"),
        (lambda path: path.write_text("{}"), "JSON"),
        (lambda path: path.write_text("Tide tables\r\n"), "text"),
        (lambda path: path.write_bytes(bytes(range(256))), "some other format"),
    ],
)
def test_a_file_of_another_format_is_named_and_not_called_corrupt(tmp_path, capsys, write, what):
    write(path := tmp_path / "a.npy")
    with pytest.raises(tidemill.Error, match=f"not a tidemill file, but .*{what}") as error:
        tidemill.load(path)
    assert type(error.value) is tidemill.Error
    for name in ("verify", "inspect"):
        assert main([name, str(path)]) == 1
        printed = "".join(capsys.readouterr())
        assert what in printed and "damaged" not in printed


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"X" + good[1:-5],
        lambda good: b"PK\3\4" * 8 + good[32:],
        lambda good: b"12345678" + good[8:-5],
        lambda good: bytes(len(good)),
        lambda good: good[:3],
        lambda good: b"",
    ],
)
def test_a_file_that_is_damaged_in_its_magic_is_corrupt(tmp_path, damage):
    tidemill.save(torch.ones(9), path := tmp_path / "a.tide")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tidemill.CorruptionError):
        tidemill.load(path)


def test_another_format_inside_a_checkpoint_is_damage(tmp_path):
    save(tmp_path, 1, ranks=1)
    torch.save({}, tmp_path / "000001-step-1" / "rank-0.tide")
    with pytest.raises(tidemill.CorruptionError):
        tidemill.load(tmp_path)
