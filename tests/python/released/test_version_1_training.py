"""An Engine's checkpoint and `tidemill train` folders that version 1 wrote."""

import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tidemill
from released import version_1 as v1
from released.tolerance import close_to


def test_an_engine_restores_to_the_bit_and_trains_on(copy_of, expected, tmp_path):
    engine = v1.engine()
    assert tidemill.Checkpointer(copy_of("engine")).restore({"engine": engine}, partial=True) == 3
    assert engine.steps == 3
    tidemill.save(engine, tmp_path / "again")
    assert v1.engine_digests(tidemill.load(tmp_path / "again")) == expected["engine"]["digests"]
    losses = [engine.step(v1.engine_batches(step)).loss for step in (4, 5, 6)]
    assert losses == close_to(expected["engine"]["losses"])


def test_an_engine_takes_the_loaded_state(copy_of, expected):
    engine = v1.engine()
    engine.load_state_dict(tidemill.load(copy_of("engine"))["engine"])
    losses = [engine.step(v1.engine_batches(step)).loss for step in (4, 5, 6)]
    assert losses == close_to(expected["engine"]["losses"])


def test_an_engines_checkpoint_exports_as_a_model(copy_of, expected, tmp_path):
    v1.command_json("export", copy_of("engine"), tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert v1.digest(dict(model.named_parameters())) == expected["engine"]["digests"]["model"]


def test_random_generators_and_gradients_restore(copy_of):
    def draws():
        return random.gauss(), random.random(), np.random.randn(3).tolist(), torch.rand(3).tolist()

    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    random.gauss(), np.random.randn()
    after_the_save = draws()

    head = torch.nn.Linear(3, 2)
    head.bias.grad = torch.ones(2)
    state = {"rng": tidemill.RngState(), "gradients": tidemill.Gradients(head)}
    tidemill.Checkpointer(copy_of("engine")).restore(state, partial=True)
    assert draws() == after_the_save
    assert torch.equal(head.weight.grad, v1.noise(2, 3))
    assert head.bias.grad is None


@pytest.mark.parametrize("out", ["killed", "finished"])
def test_a_runs_checkpoint_loads_to_the_bit(out, copy_of, expected):
    state = tidemill.load(copy_of("train") / out / "checkpoints")
    assert v1.engine_digests(state["engine"]) == expected["train"][out]


@pytest.mark.parametrize("keep_only_checkpoints", [False, True])
def test_a_killed_run_resumes_from_another_path(keep_only_checkpoints, copy_of):
    """Without the cache, the data must also give the same tokens as it did in version 1."""
    folder = copy_of("train")
    out, before = folder / "killed", v1.metrics(folder / "killed")
    assert [line["step"] for line in before] == [1, 2, 3, 4, 5, 6]
    if keep_only_checkpoints:
        shutil.rmtree(out / "cache")
        (out / "run.json").unlink()
        (out / "metrics.jsonl").unlink()

    summary = v1.command_json(*v1.train_flags(folder, "killed"))
    assert (summary["resumed_from"], summary["step"], summary["finished"]) == (4, 8, True)
    lines = v1.metrics(out)
    assert lines[:-4] == ([] if keep_only_checkpoints else before[:4])
    for line, unbroken in zip(lines[-4:], v1.metrics(folder / "finished")[4:], strict=True):
        for key in ("step", "epoch", "target_tokens", "lr", "loss", "grad_norm", "eval_loss"):
            assert line.get(key, 0) == close_to(unbroken.get(key, 0)), (line["step"], key)
    weights, unbroken = (load_file(each / "model/model.safetensors") for each in (out, folder / "finished"))
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=1e-3)


def test_a_killed_run_still_refuses_another_hyperparameter(copy_of):
    result = v1.command(*v1.train_flags(copy_of("train"), "killed"), "--seed", 6)
    assert result.code == 1
    assert "--seed was 5 and is now 6" in result.err


def test_a_finished_run_is_left_alone_and_can_be_extended(copy_of):
    folder = copy_of("train")
    flags, weights = v1.train_flags(folder, "finished"), folder / "finished/model/model.safetensors"
    before, exported = v1.metrics(folder / "finished"), weights.stat()

    summary = v1.command_json(*flags)
    assert (summary["resumed_from"], summary["loss"], summary["checkpoints"]) == (8, before[-1]["loss"], [])
    assert weights.stat().st_ino == exported.st_ino

    summary = v1.command_json(*flags, "--steps", 9)
    assert (summary["resumed_from"], summary["step"], summary["finished"]) == (8, 9, True)
    assert v1.metrics(folder / "finished")[:-1] == before
    assert tidemill.Checkpointer(folder / "finished/checkpoints").steps() == [9]
