"""`tidemill train --mirror`."""

import json
import shlex

from cli_support import weights
from tidemill import Checkpointer
from tidemill._finetune.loop import Loop


def test_a_new_machine_resumes_from_the_mirror_and_keeps_the_best_there(
    train, command, monkeypatch, tmp_path, out
):
    losses = iter([9, 1, 5, 4, 3])
    monkeypatch.setattr(Loop, "_evaluate", lambda _: {"loss": next(losses)})
    far, moved = tmp_path / "far", tmp_path / "moved"
    flags = {"mirror": far, "keep": 1, "eval_fraction": 0.2, "eval_every": 1, "schedule": "constant"}
    train(steps=2, keep_best=1, **flags)
    summary = json.loads(train(out=moved, steps=3, json=True, **flags).out)
    assert (summary["resumed_from"], summary["best_checkpoint"]) == (2, str(far / "000001-step-1"))
    assert Checkpointer(far).steps() == [1, 3]
    assert command(*shlex.split(summary["best_export"])[1:]).code == 0

    assert "is not used unless" in train(steps=3, **flags | {"mirror": None}).err
    assert weights(moved / "model") == weights(out / "model")


def test_a_roll_back_needs_an_empty_mirror_and_the_old_one_is_then_refused(train, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    train(steps=3, save_every=1, mirror=old)
    assert "give an empty --mirror" in train(1, steps=2, from_step=1, mirror=old).err
    train(steps=2, from_step=1, mirror=new)
    assert "different runs" in train(1, steps=2, mirror=old).err
    assert (Checkpointer(old).steps(), Checkpointer(new).steps()) == ([1, 2, 3], [1, 2])


def test_a_finished_run_fails_if_the_mirror_is_behind_and_sends_the_rest_when_run_again(train, tmp_path, out):
    far = tmp_path / "far"
    train(steps=1)
    far.touch()
    failed = train(1, steps=2, mirror=far)
    assert "steps 1, 2 did not reach the mirror" in failed.err
    assert (out / "model/config.json").exists()
    far.unlink()
    train(steps=2, mirror=far)
    assert Checkpointer(far).steps() == [1, 2]
