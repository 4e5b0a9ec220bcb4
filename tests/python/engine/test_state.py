"""Saving and restoring an Engine, and its life in a process."""

import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.tiny import assert_same_bits, padded, plain, tiny_engine, values
from tidemill import Checkpointer, Error, RngState
from tidemill._engine.hf import export
from tidemill._engine.options import Simulation


def trained(family="llama", **options):
    engine = tiny_engine(family, **options)
    engine.step([plain()])
    return engine


def test_the_stored_layout_does_not_change():
    tree = trained("deepseek_v3", dtype="bfloat16", config={"tie_word_embeddings": True}).state_dict()
    assert list(tree) == ["version", "config", "generation_config", "model", "optimizer"]
    assert list(tree["optimizer"]) == ["step", "exp_avg", "exp_avg_sq"]
    assert (tree["version"], tree["optimizer"]["step"]) == (1, 1)
    assert json.loads(tree["config"])["model_type"] == "deepseek_v3"
    assert "model.embed_tokens.weight" in tree["model"] and "lm_head.weight" not in tree["model"]
    assert "model.layers.1.mlp.gate.e_score_correction_bias" in tree["model"]
    assert {value.dtype for value in values(tree)["model"].values()} == {torch.float32}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_state_goes_on_bit_for_bit(dtype):
    first = tiny_engine("deepseek_v3", dtype=dtype)
    changed = values(first)
    changed["model"]["model.layers.1.mlp.gate.e_score_correction_bias"] += torch.tensor([0, 0, 0.3, 0.3])
    first.load_state_dict(changed)
    first.step([plain()])
    second = tiny_engine("deepseek_v3", dtype=dtype)
    second.load_state_dict(first.state_dict())
    assert first.step([padded()]).loss == second.step([padded()]).loss
    assert_same_bits(first, second)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"config": {"num_hidden_layers": 3}}, "lacks model.layers.3"),
        ({"config": {"num_hidden_layers": 5}}, "unknown model.layers.4"),
        ({"config": {"intermediate_size": 64}}, r"is float32\[64, 32\]"),
        ({"freeze": ["*norm*"]}, "frozen parameters"),
    ],
)
def test_another_models_state_is_refused_before_anything_changes(other, message):
    engine = trained()
    before = values(engine)
    with pytest.raises(Error, match=message):
        engine.load_state_dict(values(tiny_engine(**other)))
    assert_same_bits(engine, before)


def test_a_state_that_is_not_ours_or_is_newer_is_refused():
    engine = tiny_engine()
    with pytest.raises(Error, match=r"not from Engine\.state_dict"):
        engine.load_state_dict(values(engine)["model"])
    with pytest.raises(Error, match="version 2"):
        engine.load_state_dict({**values(engine), "version": 2})


def test_a_state_dict_kept_in_memory_cannot_pass_for_a_copy():
    engine = tiny_engine()
    kept = engine.state_dict()
    engine.step([plain()])
    with pytest.raises(Error, match="has changed"):
        engine.load_state_dict(kept)


def test_a_restore_that_stopped_half_way_leaves_the_engine_unusable():
    engine = trained()
    engine._begin_restore()
    with pytest.raises(Error, match="a restore stopped half way"):
        engine.step([plain()])
    engine.load_state_dict(engine._restore_target())
    assert not engine.step([plain()]).skipped


def test_a_state_alone_exports_in_shards_over_an_older_model(tmp_path, monkeypatch):
    tiny_engine("mixtral").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    tree = values(trained("mixtral"))
    monkeypatch.setattr(export, "SHARD_BYTES", 60_000)
    export.export(tmp_path, tree["config"], tree["model"].__getitem__, dtype="bfloat16")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2 and (tmp_path / "tokenizer.json").exists()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(
        dict(loaded), {name: value.bfloat16() for name, value in tree["model"].items()}
    )


def test_a_failed_export_leaves_the_older_model(tmp_path):
    engine = tiny_engine()
    engine.save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(Error, match="cannot export"):
        export.export(tmp_path, engine.config, lambda _name: torch.zeros(3))
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    with pytest.raises(Error, match="cannot write the model"):
        engine.save_pretrained(tmp_path / "config.json" / "below")


def test_an_engines_memory_goes_without_the_garbage_collector():
    gc.disable()
    try:
        engine = trained("mixtral")
        parts = [weakref.ref(engine._state), weakref.ref(engine._templates.model.lm_head.weight)]
        del engine
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


FORKS_INTERRUPTS_AND_EXIT = """
import os, signal, sys, torch, tidemill
from engine.tiny import assert_same_bits, plain, tiny_engine

engine, undisturbed = tiny_engine(), tiny_engine()
batches = [plain(seed=seed) for seed in range(6)]
engine.step(batches[0])
if os.fork() == 0:
    try:
        engine.step(batches[0])
    except tidemill.Error:
        del engine, undisturbed
        os._exit(0)
    os._exit(1)
assert os.wait()[1] == 0

armed = False
def interrupt(*_):
    if armed:
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
interrupts = 0
for batch in torch.utils.data.DataLoader(batches[1:], batch_size=None, num_workers=1):
    target, delay = engine.steps + 1, 0.001
    while engine.steps < target:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, delay := delay * 1.3)
            engine.step(batch)
            armed = False
        except KeyboardInterrupt:
            interrupts += 1
assert interrupts > 0 and torch.is_grad_enabled()
for batch in batches:
    undisturbed.step(batch)
assert_same_bits(engine, undisturbed)
engine.step(batches[0])  # Its update is still queued at exit.
"""


def test_forks_interrupts_and_exit_neither_hang_nor_corrupt():
    command = [sys.executable, "-c", FORKS_INTERRUPTS_AND_EXIT]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "update": "streaming", "max_grad_norm": None}])
def test_a_checkpoint_taken_while_training_goes_on_resumes_bit_for_bit(options, tmp_path):
    options = {"config": {"resid_pdrop": 0.2}, "_simulation": Simulation(0, 2e-4, poison=True), **options}
    first, second = tiny_engine("gpt2", **options), tiny_engine("gpt2", **options)
    with Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2, 3):
            first.step([plain(seed=step)])
            checkpointer.save(step, {"engine": first, "rng": RngState()})
        checkpointer.restore({"engine": second, "rng": RngState()}, step=1)
    for step in (2, 3):
        second.step([plain(seed=step)])
    assert_same_bits(first, second)


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_checkpoint_resumes_under_the_other_compute_dtype(dtypes, device, tmp_path):
    first = trained("deepseek_v3", dtype=dtypes[0], device=device)
    restored, loaded = (tiny_engine("deepseek_v3", dtype=dtypes[1], device=device) for _ in range(2))
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"engine": first})
        checkpointer.restore({"engine": restored})
        loaded.load_state_dict(checkpointer.load()["engine"])
    assert_same_bits(first, restored)
    assert_same_bits(first, loaded)
    assert restored.step([plain()]).loss == pytest.approx(first.step([plain()]).loss, rel=0.02)


def test_a_failed_update_is_forgotten_only_when_all_the_state_is_restored(tmp_path):
    engine = tiny_engine(offload_dir=tmp_path / "state", _tiers=1)
    engine.step([plain()])
    handles, before = engine.state_dict(), values(engine)
    parts = {"model": handles["model"], "optimizer": handles["optimizer"]}
    with Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, parts).wait()
        (file,) = (tmp_path / "state").iterdir()
        with file.open("r+b") as opened:
            opened.write(b"\1" * file.stat().st_size)
        engine.step([plain()])  # Its update fails in the background.
        for tree in (handles | {"optimizer": before["optimizer"]}, engine._restore_target()):
            with pytest.raises(Error, match="has changed"):
                engine.load_state_dict(tree)
        with pytest.raises(Error, match="restore the whole Engine"):
            ckpt.restore({"optimizer": parts["optimizer"]}, partial=True)
        with pytest.raises(Error, match="stopped half way"):
            engine.evaluate([plain()])
        ckpt.restore(parts)
    assert_same_bits(engine, before)
