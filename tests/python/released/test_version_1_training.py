"""An Engine's checkpoint and `tidemill train` folders that version 1 wrote."""

import json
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
from tidemill._finetune.data import corpus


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


def edit_rows(folder, change):
    path = folder / "data.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in change(rows)))


def with_history(rows):
    """Version 1 ignored this column, so it gave these rows the tokens that the run has."""
    return [row | {"history": [["a", "b"]]} for row in rows]


def test_a_run_goes_on_with_a_corrected_reading_and_says_so_once(copy_of):
    folder = copy_of("train")
    shutil.rmtree(folder / "killed/cache")
    edit_rows(folder, with_history)
    result = v1.command(*v1.train_flags(folder, "killed"))
    assert result.code == 0 and "reading of this data has been corrected" in result.err
    assert "resuming from step 4" in result.err and len(v1.metrics(folder / "killed")) == 8
    assert "a corrected reading" in v1.command("inspect", folder / "killed").out
    result = v1.command(*v1.train_flags(folder, "killed"), "--steps", 9)
    assert result.code == 0 and "corrected" not in result.err


def test_the_old_cache_tells_a_corrected_reading_from_changed_data(copy_of):
    folder = copy_of("train")
    [old] = (folder / "killed/cache").iterdir()
    edit_rows(folder, with_history)
    assert "Pass --accept-changes" in v1.command(*v1.train_flags(folder, "killed")).err

    # As if the run had begun with the file as it is now.
    [new] = set(old.parent.iterdir()) - {old}
    old.rename(old.with_stem(corpus.read_footer(new)["version_1_key"]))
    result = v1.command(*v1.train_flags(folder, "killed"))
    assert result.code == 0 and "has been corrected" in result.err and "cache is gone" not in result.err


def test_the_name_of_version_1s_cache_is_still_known(copy_of):
    folder = copy_of("train")
    [old] = (folder / "finished/cache").iterdir()
    v1.command_json(*v1.train_flags(folder, "finished"))
    [new] = set(old.parent.iterdir()) - {old}
    assert corpus.read_footer(new)["version_1_key"] == old.stem


def test_changed_data_is_still_refused_without_the_cache(copy_of):
    folder = copy_of("train")
    shutil.rmtree(folder / "killed/cache")
    edit_rows(folder, lambda rows: rows[1:])
    result = v1.command(*v1.train_flags(folder, "killed"))
    assert result.code == 1 and "does not give the tokens" in result.err


def test_a_run_goes_on_with_data_that_a_new_one_would_refuse(copy_of):
    folder = copy_of("train")
    edit_rows(folder, lambda rows: [row | {"chosen": "a", "rejected": "b"} for row in rows])
    result = v1.command(*v1.train_flags(folder, "killed"))
    assert result.code == 0 and "warning: the data holds preferences" in result.err
    assert v1.command(*v1.train_flags(folder, "new")).code == 1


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
