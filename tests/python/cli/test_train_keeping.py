"""`tidemill train --keep-best`, `--keep-weights` and `--differences`."""

import json
import shlex
import shutil
import signal

import pytest

import tidemill
from cli_support import outcome, weights
from tidemill._checkpoint.keeping import Upkeep
from tidemill._cli.main import main
from tidemill._finetune.loop import Loop

SLOW = {"lr": 1e-5, "save_every": 1}  # So that differences save space.


@pytest.fixture(scope="module")
def finished(train_flags, tmp_path_factory):
    """Steps 1 and 2 are thinned, and all up to 4 are differences."""
    out = tmp_path_factory.mktemp("kept")
    assert main(train_flags(out=out, steps=6, keep=4, keep_weights=2, differences=True, **SLOW)) == 0
    return out


@pytest.fixture
def forms(command, out):
    def listed(folder=out):
        found = json.loads(command("inspect", folder, "--json").out)["checkpoints"]
        return {each["step"]: "t" * each["thinned"] + "d" * bool(each["base"]) for each in found}

    return listed


@pytest.fixture
def scored(train, monkeypatch):
    """Trains with these held-out losses, by step."""

    def run(losses, **flags):
        given = iter(losses.values() if min(losses) > 1 else [99, *losses.values()])
        monkeypatch.setattr(Loop, "_evaluate", lambda _: {"loss": next(given)})
        return train(**{"steps": max(losses), "eval_fraction": 0.2, "eval_every": 1, "keep": 1} | flags)

    return run


def test_the_best_is_saved_between_saves_and_outlasts_a_resume_without_the_flag(scored, command, forms, out):
    summary = json.loads(scored({1: 3, 2: 1, 3: float("nan"), 4: 4}, keep_best=1, json=True).out)
    assert [saved["step"] for saved in summary["checkpoints"]] == [1, 2, 4]
    assert summary["best_step"] == 2 and summary["best_checkpoint"].endswith("-step-2")
    for name in ("run.json", "metrics.jsonl"):
        (out / name).unlink()
    resumed = scored({5: 2, 6: 5})
    assert "goes on with --keep-best 1" in resumed.err and list(forms()) == [2, 6]
    assert f"at step 2. `{summary['best_export']}` gives" in resumed.out
    assert command(*shlex.split(summary["best_export"])[1:]).code == 0
    assert weights(out / "step-2") != weights(out / "model")

    assert "at step 5. No checkpoint of it is kept; --keep-best 1" in scored({7: 5}, keep_best=0).out
    assert list(forms()) == [7]


def test_losses_on_other_held_out_data_take_no_place_among_the_best(scored, forms):
    scored({1: 1}, keep_best=1)
    scored({2: 5, 3: 6}, eval_fraction=0.3, accept_changes=True)
    assert list(forms()) == [1, 2, 3]


def test_a_best_from_before_the_flag_stays_until_it_is_beaten(scored, forms):
    scored({1: 1})
    scored({2: 5, 3: 6}, keep_best=1)
    assert 1 in forms()
    scored({4: 0.5})
    assert 1 not in forms()


def test_keeping_the_best_needs_held_out_data(train, out):
    assert "needs --eval-data or --eval-fraction" in train(2, keep_best=1).err and not out.exists()


def test_a_thinned_step_is_exported_but_not_resumed(train, command, forms, finished, out, tmp_path):
    shutil.copytree(finished, out)
    assert forms() == {1: "td", 2: "td", 3: "d", 4: "d", 5: "", 6: ""}
    before = {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}
    assert "no optimizer state. Choose from 0, 3, 4, 5, 6," in train(1, steps=6, from_step=2, **SLOW).err
    assert before == {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}

    train(out=tmp_path / "plain", steps=1, **SLOW)
    result = command("export", out, tmp_path / "first", "--step", 1)
    assert (result.code, result.err) == (0, "")
    assert weights(tmp_path / "first") == weights(tmp_path / "plain" / "model")


def test_rolling_back_to_a_difference_survives_the_loss_of_later_steps(train, command, forms, finished, out):
    shutil.copytree(finished, out)
    train(steps=4, from_step=4, keep=4, **SLOW)
    train(steps=3, from_step=3, keep=4, **SLOW)
    for aside in ("rolled-back1", "rolled-back2"):
        assert command("verify", out / aside).code == 0
        shutil.rmtree(out / aside)
    assert command("verify", out).code == 0
    train(steps=6, keep=4, no_differences=True, **SLOW)
    assert outcome(out) == outcome(finished) and command("verify", out).code == 0
    assert list(forms()) == [1, 2, 3, 4, 5, 6] and not list(out.glob("checkpoints/rolled-back*"))


def test_a_thinned_adapter_is_exported(train, command, forms, out, tmp_path):
    train(lora_rank=2, steps=1)
    first = weights(out / "model")
    train(lora_rank=2, steps=2, keep=1, keep_weights=1)
    assert forms() == {1: "t", 2: ""}
    assert command("export", out, tmp_path / "merged", "--step", 1).code == 0
    assert command("export", out, tmp_path / "adapter", "--step", 1, "--adapter").code == 0
    assert weights(tmp_path / "merged") == first


def test_a_signal_ends_the_wait_for_rewriting(train, out, monkeypatch):
    waits = []

    def never_idle(*_):
        waits.append(signal.raise_signal(signal.SIGTERM))
        assert len(waits) == 1
        return False

    monkeypatch.setattr(Upkeep, "is_idle_within", never_idle)
    assert "Finished 1 step" in train(steps=1, differences=True).out
    assert waits and tidemill.Checkpointer(out / "checkpoints").steps() == [1]


def test_the_plan_counts_what_is_kept_and_room_to_rewrite(command, model):
    def kept(*flags):
        plan = json.loads(command("plan", "--json", "--model", model, *flags).out)
        return plan["kept_checkpoint_bytes"] / plan["stored_bytes"]

    assert (kept(), kept("--differences"), kept("--keep-best", 2, "--eval-fraction", 0.1)) == (4, 5, 6)
    assert kept("--keep-weights", 6) == pytest.approx(7, rel=0.01)
