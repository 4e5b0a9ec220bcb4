"""A converted checkpoint resumes bit-identically, in tidemill and without it."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import forked
import forked_ranks
import tidemill
from convert import jobs
from convert.states import Model, assert_identical, train, training
from integration_support import assert_same
from tidemill.integrations import _torchtitan_mark
from tidemill.integrations.dcp import TidemillWriter

forked.preload("convert.jobs")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state_dicts(state):
    return {key: each.state_dict() for key, each in state.items()}


def loaded(path):
    state, saved = training(Model(1)), torch.load(path, weights_only=True)
    for key, each in state.items():
        each.load_state_dict(saved[key])
    return state


@pytest.fixture
def state():
    train(made := training(Model(0)), 2)
    return made


@pytest.mark.parametrize("saver", ["torch.save", "get_state_dict", "state_dict"])
def test_a_checkpointer_and_load_state_dict_resume_what_pytorch_saved(convert, state, saver):
    if saver == "torch.save":
        torch.save(state_dicts(state), "saved")
    else:
        dcp.save((state_dicts if saver == "state_dict" else jobs.as_dcp_has_it)(state), checkpoint_id="saved")
    expected = train(state, 3)
    assert not convert("saved", "run", "--as-step", 2) and not convert("saved", "back.pt")
    assert tidemill.Checkpointer("run").restore(resumed := training(Model(1))) == 2
    assert train(resumed, 3) == expected == train(loaded("back.pt"), 3)


def test_pytorch_resumes_what_a_checkpointer_saved(convert, state):
    with tidemill.Checkpointer("run") as checkpointer:
        checkpointer.save(2, state)
    torch.save(state_dicts(state), "unnamed.pt")
    expected = train(state, 3)
    convert("run", "a.pt")
    convert("run", "a.dcp")
    assert train(loaded("a.pt"), 3) == expected == train(jobs.load_with_dcp(training(Model(1)), "a.dcp"), 3)
    assert "stays by position" in convert("unnamed.pt", "b.dcp")
    convert("run", "c.dcp", "--keep-keys")
    for folder in ("b.dcp", "c.dcp"):
        train(resumed := training(Model(1)), 1)  # DCP loads only the keys that a state has.
        dcp.load(resumed, checkpoint_id=folder)
        assert train(resumed, 3) == expected


def test_dcp_gets_the_names_of_get_state_dict(convert):
    model = torch.nn.Linear(2, 2)
    wrapped = torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": model})})
    optimizer = torch.optim.SGD(wrapped.named_parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": wrapped.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    assert "the keys of model lose the prefixes" in convert("a.pt", "a.dcp")
    names = dcp.FileSystemReader("a.dcp").read_metadata().state_dict_metadata.keys()
    assert {"model.weight", "optimizer.state.bias.momentum_buffer"} <= names


def test_an_optimizer_and_a_scheduler_get_back_the_empty_dicts_that_dcp_drops(convert):
    optimizer = torch.optim.SGD([torch.ones(2)], lr=0.25)
    state = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, partial(pow, 0.5)),
    }
    dcp.save(state, checkpoint_id="a.dcp")
    convert("a.dcp", "a.pt")
    assert torch.load("a.pt") == state_dicts(state)


def test_a_step_joins_a_checkpointers_folder(convert, refusal):
    with tidemill.Checkpointer("run") as checkpointer:
        checkpointer.save(9, {"n": 9})
        checkpointer.wait()
        torch.save({"n": 1}, "a.pt")
        assert "run" in refusal("a.pt", "run", "--as-step", 4)
    assert "also has step 9, but a restore now takes step 4" in convert("a.pt", "run", "--as-step", 4)
    assert "replaces nothing without --force" in refusal("a.pt", "run", "--as-step", 9)
    assert "give the folder above" in refusal("a.pt", "run/000001-step-9", "--as-step", 9)
    convert("a.pt", "run", "--as-step", 9, "--force")
    assert len(list(Path("run").glob("*-step-*"))) == 2 and tidemill.load("run") == {"n": 1}
    convert("a.pt", "named/000001-step-7")
    assert tidemill.Checkpointer("named").restore({"n": 0}) == 7


def test_a_metadata_file_does_not_hide_tidemills_checkpoints(convert, refusal):
    dcp.save({"n": 1}, storage_writer=TidemillWriter("step-1"))
    _torchtitan_mark.mark("step-1", None)
    assert not convert("step-1", "a.pt") and torch.load("a.pt") == {"n": 1}
    dcp.save({"n": 2}, checkpoint_id="both")
    convert("both", "both", "--as-step", 2)
    convert("a.pt", "both", "--as-step", 3)
    assert "passing over DCP's files" in convert("both", "b.pt") and torch.load("b.pt") == {"n": 1}
    for folder in ("step-1", "both"):
        assert "only if it is one checkpoint" in refusal("a.pt", folder, "--force")


def test_other_files_in_a_dcp_folder_are_named(convert):
    dcp.save({"n": 1}, checkpoint_id="a")
    torch.save({"epoch": 3}, "a/meta.pt")
    assert convert("a", "a.pt").endswith("wrote them: meta.pt\n")


def test_shards_of_three_ranks(convert, refusal, tmp_path):
    for weights in forked_ranks.run(3, jobs.resume_sharded, tmp_path):
        assert weights == dict.fromkeys(
            ("uninterrupted", "from-dcp", "from-torch", "to-dcp"), weights["to-dcp"]
        )
    ours, stock = torch.load("ours.pt"), torch.load("stock.pt")
    assert ours["position"] == 1
    assert_same(ours["model"], stock["model"])
    # One process reads the same folder.
    assert train(jobs.load_with_dcp(training(Model(1)), "ours.dcp"), 1) == train(loaded("stock.pt"), 1)
    assert "saved different values of position, and" in refusal("ours", "a.pt")
    assert "own values of position are left out" in convert("ours", "a.pt", "--rank", 2)
    assert "has no rank 3" in refusal("ours", "b.pt", "--rank", 3)
    assert "different values of model/layer," in refusal("stages", "b.pt")
    assert not convert("stages", "b.pt", "--step", 2)
    layers = {f"layer{rank}": torch.full([2], rank) for rank in range(3)}
    assert_identical(torch.load("b.pt"), {"model": layers, "same": torch.ones(2)})
    assert "model/layer0, model/layer2 are left out" in convert("stages", "c", "--step", 2, "--rank", 1)
    for name, load in (("columns.pt", torch.load), ("columns.tide", tidemill.load)):
        convert("columns", name)
        assert_identical(load(name), {"columns": torch.arange(20.0).view(4, 5)})
