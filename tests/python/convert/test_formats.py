"""Each pair of formats, and what becomes of each kind of value."""

import dataclasses
import itertools
import json
import pickle
import shutil
import tracemalloc
import zipfile
from collections import namedtuple
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tidemill
from convert.states import assert_identical, everything, harmless, tensors
from tidemill.integrations.dcp import TidemillWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

NAMES = {"tidemill": "a", "tidemill-file": "a.tide", "torch": "a.pt", "dcp": "a.dcp"}
Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Settings:
    rate: float


def save(state, kind):
    if kind == "tidemill":
        with tidemill.Checkpointer("a") as checkpointer:
            checkpointer.save(5, state)
    elif kind == "dcp":
        dcp.save(state, checkpoint_id="a.dcp", no_dist=True)
    else:
        (torch.save if kind == "torch" else tidemill.save)(state, NAMES[kind])
    return NAMES[kind]


def load(path, kind):
    if kind == "dcp":
        dcp_to_torch_save(path, path := "by-pytorch.pt")
    return tidemill.load(path) if kind.startswith("tidemill") else torch.load(path, weights_only=True)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(NAMES, repeat=2)))
def test_every_pair_keeps_every_bit(command, source, target):
    state = tensors() if "dcp" in (source, target) else everything()
    result = command("convert", save(state, source), out := f"new/{NAMES[target]}", "--json")
    assert (result.code, result.err) == (0, "")
    facts = json.loads(result.out)
    assert facts["format"] == target and facts["path"] == str(Path(out).absolute())
    if not target.startswith("tidemill"):
        assert facts["stored_bytes"] == sum(x.stat().st_size for x in Path("new").rglob("*") if x.is_file())
    assert_identical(found := load(out, target), state)
    if "model" in state:
        tied = found["model"]["0.weight"], found["model"]["2.weight"], found["parameters"][0]
        assert len({each.data_ptr() for each in tied}) == 1


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_files_of_any_age_and_from_a_gpu(convert, zipped, protocol):
    state = everything() | harmless()
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        torch.save(state, "old", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert b"cuda:3" in Path("old").read_bytes() and not convert("old", "a")
    assert_identical(tidemill.load("a"), state)
    warned = convert("old", "a.pt")
    assert "weights_only=False, because numpy, arrays, args" in warned and "argparse.Namespace" in warned
    assert_identical(torch.load("a.pt", weights_only=False), state)


def test_a_file_without_checksums_or_zipped_again(convert):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors(), "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(save(tensors(), "torch")) as old, zipfile.ZipFile("zipped.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for name in ("unchecked", "zipped"):
        convert(f"{name}.pt", name)
        assert_identical(tidemill.load(name), tensors())


def test_the_file_can_be_mapped_and_has_checksums(convert):
    convert(save(tensors(), "tidemill"), "a.pt")
    assert zipfile.ZipFile("a.pt").testzip() is None
    assert_identical(found := torch.load("a.pt", mmap=True), tensors())
    assert not any(each.data_ptr() % 64 for each in found["dtypes"].values())


def test_large_records_are_aligned_too(convert):
    save(tensors(), "tidemill")
    with mock.patch("zipfile.ZIP64_LIMIT", 1000):
        convert("a", "a.pt")
    assert_identical(found := torch.load("a.pt", mmap=True), tensors())
    assert found["transposed"].data_ptr() % 64 == 0
    convert("a.pt", "back")
    assert_identical(tidemill.load("back"), tensors())


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(("tidemill", "torch", "dcp"), 2)))
def test_no_more_than_two_tensors_are_allocated_at_once(convert, source, target):
    size = 1 << 20
    convert(save({"warm": torch.ones(1)}, "tidemill-file"), "imports.dcp")
    save({str(index): torch.zeros(512, size // 2048).t() for index in range(16)}, source)
    tracemalloc.start()  # It sees numpy's arrays, which are what holds a tensor here.
    try:
        convert(NAMES[source], NAMES[target])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * size and (source != "tidemill" or peak > size)


def test_dcp_serialised_as_safetensors(convert):
    """As FileSystemWriter lays it out since PyTorch 2.8: every tensor's offset is that of the header."""
    state = {"a": torch.randn(2, 3), "b": torch.randn(2, 3), "c": torch.ones(1, dtype=torch.bfloat16)}
    metadata = dcp.FileSystemReader(save(state, "dcp")).read_metadata()
    for index, place in metadata.storage_data.items():
        place.offset, place.length = 3, state[index.fqn].nbytes
    Path("a.dcp/.metadata").write_bytes(pickle.dumps(metadata))
    Path("a.dcp/__0_0.distcp").write_bytes(b"..." + safetensors.torch.save(state))
    convert("a.dcp", "a")
    assert_identical(tidemill.load("a"), state)


def test_ties_survive_a_dcp_folder_of_its_own(convert):
    weight = torch.randn(5)
    convert(save({"a": weight, "b": weight, "c": weight.clone()}, "torch"), "a.dcp")
    convert("a.dcp", "back")
    found = tidemill.load("back")
    assert found["a"].data_ptr() == found["b"].data_ptr() != found["c"].data_ptr()


def test_what_is_changed_is_named(convert):
    flat, marked = torch.randn(8), torch.nn.Parameter(torch.ones(2))
    marked.is_expert = True
    warned = convert(save({"flat": flat, "part": flat[2:4], "marked": marked}, "torch"), "b")
    assert "flat, part are different views" in warned and "left out: is_expert" in warned
    warned = convert(save({"p": Point(1, 2), "s": Settings(0.5), "n": {3: 4}, "e": {}}, "tidemill"), "a.dcp")
    assert "plain tuple takes the place of each" in warned and "plain dict takes the place of each" in warned
    assert "so e is left out" in warned and "those of n become text" in warned
    assert "the keys of n are digits" in convert("a.dcp", "b.pt")
    assert_identical(torch.load("b.pt"), {"p": (1, 2), "s": {"rate": 0.5}, "n": {"3": 4}})


def test_what_a_tidemill_writer_pickled_becomes_plain_values(convert):
    dcp.save(tensors(), storage_writer=TidemillWriter("a", step=3), no_dist=True)
    convert("a", "a.pt")
    assert_identical(torch.load("a.pt"), tensors())
    convert("a", "run", "--as-step", 3)
    assert_identical(tidemill.load("run"), tensors())


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ([torch.ones(1)], "DCP holds only a dict"),
        ({"a.b": 1, "a": {"b": 2}}, "both be called a.b"),
        ({"s": torch.eye(2).to_sparse()}, "s is a sparse tensor"),
    ],
)
def test_what_dcp_cannot_hold_is_refused(refusal, state, cause):
    assert cause in refusal(save(state, "torch"), "a.dcp")


def test_the_flag_outranks_the_name_and_contents_outrank_both(convert, refusal, command):
    convert(save(tensors(), "torch"), "last.ckpt", "--to", "tidemill-file")
    convert("last.ckpt", "folder.pt/")
    convert("folder.pt", "plain", "--to", "dcp")
    convert("plain", "model.pth.tar", "--to", "torch")
    assert Path("last.ckpt").is_file() and Path("folder.pt/manifest.tide").exists()
    assert_identical(torch.load("model.pth.tar"), tensors())
    assert "`tidemill export`" in refusal("a.pt", "a.safetensors")
    assert "give its folder" in refusal("plain/__0_0.distcp", "b")
    assert "--as-step gives" in refusal("a.pt", "b", "--step", 3)
    assert command("convert", "a.pt", "b", "--as-step", 3, "--to", "dcp").code == 2
    assert command("convert", "a.pt", "b", "--keep-keys").code == 2


@pytest.mark.parametrize("kind", NAMES)
def test_each_format_goes_to_a_url_and_back(convert, refusal, request, tmp_path, kind):
    url = request.getfixturevalue("url") if kind == "dcp" else f"memory://{tmp_path.name}"
    torch.save(tensors(), "in.pt")
    convert("in.pt", place := f"{url}/{NAMES[kind]}")
    assert "replaces nothing at a URL" in refusal("in.pt", place, "--force")
    convert(place, "back.pt")
    assert_identical(torch.load("back.pt"), tensors())


def test_only_force_replaces_and_never_a_whole_run(convert, refusal):
    torch.save({"n": 1}, "1.pt")
    torch.save({"n": 2}, "2.pt")
    for kind, name in NAMES.items():
        convert("1.pt", name)
        assert "replaces nothing without --force" in refusal("2.pt", name)
        convert("2.pt", name, "--force")
        assert load(name, kind) == {"n": 2}
    assert "would replace the input" in refusal("1.pt", "1.pt", "--force")
    shutil.copytree("a", "run/000001-step-0")
    assert "only if it is one checkpoint" in refusal("1.pt", "run", "--force")
