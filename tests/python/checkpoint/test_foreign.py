"""Restoring from a folder that holds no checkpoint of a Checkpointer, but may hold others."""

import re
import shlex
import uuid
import warnings

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tidemill import Checkpointer
from tidemill._checkpoint import foreign

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["local", "objects"])
def folder_of(request, tmp_path):
    root = str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"

    def make(*names):
        for name in names:
            with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True) as file:
                file.write(b"x")
        return Checkpointer(root)

    return make


@pytest.mark.parametrize(
    ("names", "told"),
    [
        (["run.json", "checkpoints/000001-step-5/manifest.tide"], "`tidemill train`.*/checkpoints'"),
        (
            ["exp1/000001-step-5/manifest.tide"],
            "'exp1/000001-step-5'.*give the Checkpointer the folder .*/exp1'",
        ),
        (["ckpt.pt"], "'ckpt.pt'.*`tidemill convert .*/ckpt.pt .* --as-step N`"),
        (["weights/epoch=3-step=40.ckpt"], "'weights/epoch=3-step=40.ckpt'.*tidemill convert"),
        ([".metadata", "__0_0.distcp"], "DCP"),
        (["step-100/.metadata"], "'step-100/.metadata'.*DCP.*tidemill convert .*/step-100 "),
        (["checkpoint/step-100/.metadata"], "'checkpoint/step-100'"),
        (["checkpoint-500/optimizer.pt"], "'checkpoint-500'.*resume_from_checkpoint"),
        (["config.json", "model.safetensors"], "'model.safetensors'"),
        (["state.tide"], "'state.tide'.*tidemill convert"),
        (["copy/manifest.tide", "copy/rank-0.tide"], "tidemill convert [^ ]*/copy "),
        (["a\x1b[2J.pt"], r"'a\\x1b\[2J.pt'"),
    ],
)
def test_other_checkpoints_are_named_with_what_to_do(folder_of, names, told):
    with pytest.warns(UserWarning, match=f"nothing was restored.*{told}") as warned:
        assert folder_of("train.log", *names).restore({"n": 0}) is None
    assert [each.filename for each in warned] == [__file__]


@pytest.mark.parametrize("name", ["my model.pt", "step-7", "."])
def test_the_command_that_is_named_works(command, tmp_path, name):
    saved = {"w": torch.ones(3)}
    if name.endswith(".pt"):
        torch.save(saved, tmp_path / name)
    else:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(saved, checkpoint_id=tmp_path / name, no_dist=True)
    state = {"w": torch.zeros(3)}
    with pytest.warns(UserWarning, match="nothing was restored") as warned:
        Checkpointer(tmp_path).restore(state)
    words = shlex.split(re.search("`tidemill (.*) N`", str(warned[0].message))[1])
    assert command(*words, 7).code == 0
    assert Checkpointer(tmp_path).restore(state) == 7 and state["w"].all()


def test_logs_configs_data_and_unfinished_saves_are_not(folder_of):
    assert folder_of().restore({"n": 0}) is None
    names = [
        "config.yaml",
        "run.json",
        "logs/0.txt",
        "tb/events.out.tfevents.1",
        "data/tokens.pt",
        "train.bin",
    ]
    names += ["samples/step-5/1.png", "step_5/eval.json", "000001-step-5.partial/rank-0.tide"]
    assert folder_of(*names).restore({"n": 0}) is None


def test_few_folders_are_listed_and_the_likely_ones_first(folder_of, monkeypatch):
    listed, names = [], foreign._names
    monkeypatch.setattr(foreign, "_names", lambda *where: listed.append(where) or names(*where))
    assert folder_of(*(f"a{index}/notes.txt" for index in range(40))).restore({}) is None
    assert len(listed) == 17
    with pytest.warns(UserWarning, match="saved/1.pth"):
        folder_of("saved/1.pth").restore({})
