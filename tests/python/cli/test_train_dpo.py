"""`--objective dpo` in train, preview and plan. tests/frameworks compares its figures with TRL's."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest

from cli_support import metrics, outcome
from tidemill._finetune.metrics import Metrics
from train_support import put_all_on_disk, signal_after

EXAMPLE = Path(__file__).parents[3] / "examples/wrenmouth-preferences.jsonl"
FIGURES = ("margin", "accuracy", "chosen_reward", "rejected_reward")
FLAGS = {"objective": "dpo", "data": EXAMPLE, "seq_len": 128, "lr": 0.003}


@pytest.fixture
def dpo(train):
    return lambda code=0, **changes: train(code, **FLAGS | changes)


def test_the_example_starts_at_ln_2_despite_dropout_and_learns_the_preference(dpo, out):
    result = dpo(steps=6, batch_size=6, eval_fraction=0.25, json=True)
    first, *_, last = metrics(out)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert all(abs(first[name]) < 1e-4 for name in FIGURES if name != "accuracy")
    assert last["margin"] == pytest.approx(last["chosen_reward"] - last["rejected_reward"])
    assert last["loss"] < 0.6 and last["margin"] > 0.2 and last["accuracy"] == 1 and last["epoch"] == 3
    summary = json.loads(result.out)
    assert all(summary[key] == last[key] for name in FIGURES for key in (name, f"eval_{name}"))
    assert (summary["data"]["examples"], summary["data"]["held_out"]) == (16, 4)
    assert "dropout off" in result.err and "16 pairs" in result.err and "  rejected, " in result.err
    assert f"Held out: margin {last['eval_margin']:.4f}" in dpo(steps=6, batch_size=6, eval_fraction=0.25).out


def test_the_layout_of_micro_batches_does_not_change_what_is_learnt(dpo, tmp_path):
    """The last step of the epoch is short, and there are two sources."""
    other = tmp_path / "other.csv"
    other.write_text("prompt,chosen,rejected\n" + "".join(f"{n}?,{'tide ' * n},mill\n" for n in range(1, 6)))
    flags = {"data": [EXAMPLE, other], "data_weight": [1, 1], "batch_size": 9, "steps": 3, "eps": 1e-4}
    dpo(out=tmp_path / "packed", micro_batch_size=2, **flags)
    dpo(out=tmp_path / "padded", micro_batch_size=4, no_pack=True, **flags)
    for packed, padded in zip(metrics(tmp_path / "packed"), metrics(tmp_path / "padded"), strict=True):
        for name in ("loss", "margin", "grad_norm", "tokens"):
            assert packed[name] == pytest.approx(padded[name], rel=1e-4, abs=1e-4), name


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora-on-disk"])
def test_a_stop_a_lost_cache_and_a_roll_back_change_no_bit(dpo, out, tmp_path, monkeypatch, lora):
    flags = {"eval_fraction": 0.25, "eval_every": 2, "keep_best": 1} | ({"lora_rank": 2} if lora else {})
    dpo(out=tmp_path / "straight", **flags)
    if lora:
        put_all_on_disk(monkeypatch)
        flags["offload_dir"] = tmp_path / "state"
    signal_after(monkeypatch, Metrics, "add_step", 2)
    stopped = dpo(143, **flags)
    assert "Stopped at step 2 of 4" in stopped.out and ("of state on disk" in stopped.err) == lora
    shutil.rmtree(out / "cache")
    assert "so they are computed from" in dpo(**flags).err
    assert outcome(out) == outcome(tmp_path / "straight")
    assert "its scores are cached" in dpo(from_step=2, **flags).err
    assert outcome(out) == outcome(tmp_path / "straight")
    assert "--dpo-beta was 0.1 and is now 0.2" in dpo(1, dpo_beta=0.2, **flags).err


def test_going_on_from_sft_names_the_reference_and_the_progress_fits_a_terminal(
    dpo, train, model, monkeypatch
):
    train(steps=1, batch_size=1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    said = dpo(steps=2, batch_size=1, accept_changes=True).err
    assert f"DPO's reference is {model}, not the model of step 1" in said
    assert re.search(r"step 2/2 .* tokens/s\s+margin .* rejected_reward -?\d\.\d{4}", said)


def test_the_default_rate_is_lower_without_lora(dpo, tmp_path):
    for rank, rate in ((None, 1e-6), (2, 1e-5)):
        dpo(out=tmp_path / str(rank), lr=None, lora_rank=rank, steps=1, batch_size=1)
        assert metrics(tmp_path / str(rank))[0]["lr"] == rate


def test_mistakes_are_refused_before_anything_is_written(dpo, data, out):
    for code, changes, words in (
        (1, {"data": data}, "needs rows with a chosen and a rejected answer, and found the columns 'prompt'"),
        (1, {"eval_data": data}, "needs rows with a chosen and a rejected answer"),
        (1, {"objective": "sft"}, "to learn from both, pass --objective dpo"),
        (2, {"objective": "sft", "dpo_beta": 0.1}, "--dpo-beta needs --objective dpo"),
        (2, {"objective": "sft", "chosen_column": "a"}, "--chosen-column needs --objective dpo"),
        (2, {"dpo_beta": 0}, "above 0"),
        (2, {"completion_column": "chosen"}, "name them with --chosen-column"),
        (2, {"chosen_column": "a", "rejected_column": "a"}, "the same column"),
        (2, {"lora_rank": 2, "lora_dropout": 0.1}, "leave out --lora-dropout"),
    ):
        assert words in dpo(code, **changes).err and not out.exists()


def test_preview_shows_both_sides(command, train_flags):
    flags = [*train_flags(**FLAGS)[1:], "--examples", 1]
    text = command("preview", *flags).out
    assert text.index("  chosen, ") < text.index("⟦It stands on a causeway") < text.index("  rejected, ")
    (pair,) = json.loads(command("preview", *flags, "--json").out)["examples"]
    assert pair["chosen"][0] == pair["rejected"][0] and not pair["chosen"][0]["loss"]
    assert pair["rejected"][1]["text"] == "It stands on a hill, far from any river.<|end|>\n"


def test_a_plan_for_pairs_is_that_for_twice_the_rows(command, model):
    def plan(*flags):
        return json.loads(command("plan", "--json", "--model", model, "--gpu", "4090", *flags).out)

    pairs = plan("--objective", "dpo", "--batch-size", 8, "--micro-batch-size", 2)
    rows, half = (plan("--batch-size", 8 * n, "--micro-batch-size", 2 * n) for n in (2, 1))
    for name in ("tokens_a_step", "device_bytes", "step_seconds"):
        assert pairs[name] == rows[name] > half[name], name
