"""Stored checkpoints with the features `metric`, `rewritten`, `differences` and `thinned`."""

import hashlib
import json
import shutil

import pytest
import torch

import tidemill
from released import version_1 as v1

FIXTURES = v1.FIXTURES.with_name("rewritten")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
THINNED = (2, 3)


def digests(ckpt, step):
    parts = ckpt.load(step, only=["model"] if step in THINNED else None)
    tensors = {name: each for part in parts.values() for name, each in part.items()}
    return {
        name: hashlib.sha256(each.view(torch.uint8).numpy()).hexdigest() for name, each in tensors.items()
    }


def expected(step):
    return {
        name: each for name, each in EXPECTED[str(step)].items() if name != "exp_avg" or step not in THINNED
    }


def test_each_form_gives_its_values_back():
    ckpt = tidemill.Checkpointer(FIXTURES / "run")
    assert (ckpt.steps(), ckpt.best_step()) == ([1, 2, 3, 4, 5, 6], 1)
    for step in ckpt.steps():
        assert digests(ckpt, step) == expected(step)
    with pytest.raises(tidemill.Error, match="thinned"):
        ckpt.load(2, only=["optimizer"])


def test_a_later_run_keeps_the_bases_that_are_needed(tmp_path):
    with tidemill.Checkpointer(
        shutil.copytree(FIXTURES / "run", tmp_path / "run"), keep=1, keep_every=2
    ) as ckpt:
        ckpt.save(7, {})
    assert ckpt.steps() == [2, 4, 6, 7]
    for step in (2, 4, 6):
        assert digests(ckpt, step) == expected(step)


def test_a_stored_checkpoint_becomes_a_difference(tmp_path):
    folder = shutil.copytree(FIXTURES / "run/000006-step-6", tmp_path / "run/000001-step-6").parent
    with tidemill.Checkpointer(folder, differences=True) as ckpt:
        state = ckpt.load()
        ckpt.save(7, state)
        ckpt.save(8, state)
    assert not (folder / "000001-step-6/rank-0.tide").exists()
    assert digests(ckpt, 6) == expected(6)
