"""Going back, and going on with other settings."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import tidemill
from cli_support import metrics, outcome
from data_support import assistant, user
from tidemill._cli.main import main
from tidemill._finetune import dataset
from tidemill._finetune.data.builtin import PLAIN_TEMPLATE
from tidemill._finetune.folder import RunFolder


@pytest.fixture(scope="module")
def finished(train_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert main(train_flags(out=out, steps=6, save_every=2)) == 0
    return out


@pytest.fixture
def out(finished, tmp_path):
    """A run with checkpoints of steps 2, 4 and 6."""
    return shutil.copytree(finished, tmp_path / "run")


def steps(out):
    return tidemill.Checkpointer(out / "checkpoints").steps()


def changes(out):
    return tidemill.load(out / "checkpoints", only=["run"])["run"]["changes"]


@pytest.mark.parametrize("step", [0, 2, 6])
def test_rolling_back_without_a_change_gives_the_same_run(train, finished, out, step):
    train(steps=6, from_step=step)
    assert outcome(out) == outcome(finished)


def test_a_lower_rate_from_an_earlier_step_keeps_the_moments_and_loses_nothing(train, command, finished, out):
    train(steps=3, from_step=2, lr=0.001, accept_changes=True)
    before, after = (tidemill.Checkpointer(out / "checkpoints").load(step)["engine"] for step in (2, 3))
    for name, weight in after["model"].items():
        old, mean, square = (
            before["optimizer"],
            *(after["optimizer"][key][name] for key in ("exp_avg", "exp_avg_sq")),
        )
        gradient = (mean - 0.9 * old["exp_avg"][name]) / 0.1
        torch.testing.assert_close(
            square, 0.999 * old["exp_avg_sq"][name] + 0.001 * gradient**2, atol=1e-9, rtol=1e-3
        )
        update = mean / (1 - 0.9**3) / ((square / (1 - 0.999**3)).sqrt() + 1e-8)
        torch.testing.assert_close(weight, before["model"][name] - 0.001 * update, atol=1e-6, rtol=0)
    assert [line["lr"] for line in metrics(out)] == [0.01, 0.01, 0.001]
    assert metrics(out)[2]["loss"] == metrics(finished)[2]["loss"]
    assert changes(out) == [
        {"step": 2, "changes": ["rolled back from step 6", "--lr was 0.01 and is now 0.001"]}
    ]
    assert "--lr was 0.01 and is now 0.001" in command("inspect", out).out

    assert (steps(out), steps(out / "rolled-back1")) == ([2, 3], [4, 6])
    assert outcome(out / "rolled-back1") == outcome(finished)
    assert "Already finished at step 6" in train(steps=6, out=out / "rolled-back1").out
    assert "resuming from step 3" in train(steps=4, lr=0.001).err
    assert len(changes(out)) == 1


def test_repeating_the_command_resumes_and_another_rate_rolls_back_again(train, out):
    flags = {"steps": 6, "from_step": 2, "accept_changes": True, "save_every": 2}
    train(lr=0.001, **flags)
    whole = outcome(out)
    shutil.rmtree(max((out / "checkpoints").glob("*step-6")))
    assert "resuming from step 4" in train(lr=0.001, **flags).err
    assert outcome(out) == whole and not (out / "rolled-back2").exists()
    assert "resuming from step 2" in train(lr=0.002, **flags).err
    assert outcome(out / "rolled-back2") == whole


def test_a_refusal_names_the_flag_before_the_data_is_read_and_changes_nothing(
    train, finished, out, monkeypatch
):
    monkeypatch.setattr(dataset, "load_corpus", None)
    assert "Pass --accept-changes" in train(1, steps=6, from_step=2, lr=0.001).err
    assert "no checkpoint of it. Choose from 0, 2, 4, 6" in train(1, steps=6, from_step=3).err
    assert "even with --accept-changes" in train(1, steps=9, freeze=["*norm*"], accept_changes=True).err
    assert (outcome(out), steps(out)) == (outcome(finished), [2, 4, 6])


def damage(out, step):
    file = max(out.glob(f"checkpoints/*step-{step}/*"), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)


def test_a_damaged_checkpoint_is_found_before_anything_is_set_aside(train, out):
    damage(out, 2)
    assert "Choose from 0, 4, 6" in train(1, steps=6, from_step=2).err
    assert {4, 6} <= set(steps(out)) and not (out / "rolled-back1").exists() and len(metrics(out)) == 6


def test_a_roll_back_is_not_repeated_for_a_longer_run_or_after_damage(train, out):
    flags = {"from_step": 2, "lr": 0.001, "accept_changes": True}
    train(steps=3, **flags)
    shutil.rmtree(out / "model")
    damage(out, 3)
    assert "resuming from step 2" in train(steps=4, **flags).err
    assert "resuming from step 4" in train(steps=5, **flags).err
    assert "resuming from step 2" in train(steps=3, dtype="bf16", **flags).err


def test_the_model_of_an_earlier_end_is_not_set_aside(train, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "export", lambda *_: None)
        train(steps=8, save_every=1)
        train(steps=7, from_step=7)
    assert (out / "model").exists() and not (out / "rolled-back1/model").exists()


def test_a_template_that_was_learnt_outlives_the_chats(train, make_model, tmp_path):
    (chats := tmp_path / "a.jsonl").write_text(json.dumps([user("a"), assistant("b")]))
    (texts := tmp_path / "a.txt").write_text("the tide")
    flags = {"model": make_model(template=False), "out": tmp_path / "new", "accept_changes": True}
    train(data=chats, steps=1, **flags)
    train(data=texts, steps=2, **flags)
    assert AutoTokenizer.from_pretrained(tmp_path / "new/model").chat_template == PLAIN_TEMPLATE


def test_a_new_order_in_the_middle_of_an_epoch_is_announced(train):
    assert "the last 60% of epoch 2 comes" in train(steps=5, from_step=4, seed=1, accept_changes=True).err


def test_tokens_that_were_added_since_the_run_began_are_reported(train, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(grown := shutil.copytree(model, tmp_path / "grown"))
    tokenizer.add_tokens([f"<{number}>" for number in range(60)])
    tokenizer.save_pretrained(grown)
    assert "past the model's 320 embeddings" in train(steps=7, model=grown).err
    (new := tmp_path / "a.txt").write_text("a<59>")
    assert "--from-step 0" in train(1, steps=8, model=grown, data=new, accept_changes=True).err
    assert "the embeddings grow" in train(steps=1, model=grown, data=new, from_step=0).err


def test_falling_back_past_a_change_needs_it_accepted_again(train, out):
    flags = {"steps": 8, "batch_size": 3, "save_every": 2}
    train(accept_changes=True, **flags)
    whole = outcome(out)
    shutil.rmtree(out / "model")
    damage(out, 8)
    assert "--batch-size was 4 and is now 3" in train(1, **flags).err
    train(accept_changes=True, **flags)
    assert outcome(out) == whole


def test_another_batch_size_finishes_the_epochs_without_skipping_an_example(train, finished, out):
    train(steps=None, epochs=2, from_step=4, batch_size=2, accept_changes=True)
    assert [line["epoch"] for line in metrics(out)] == [1, 1, 1, 2, 2, 2, 2]
    assert sum(line["tokens"] for line in metrics(out)) == sum(line["tokens"] for line in metrics(finished))


def test_other_data_is_accepted_and_recorded(train, out, tmp_path):
    (other := tmp_path / "other.jsonl").write_text('{"input_ids": [5, 6, 7]}\n' * 8)
    assert "Pass --accept-changes" in train(1, steps=9, data=other).err
    assert "the changes would have no effect" in train(1, steps=6, data=other, accept_changes=True).err
    train(steps=None, epochs=3, data=other, accept_changes=True)
    assert [line["tokens"] for line in metrics(out)[6:]] == [12, 12]
    assert changes(out)[0]["step"] == 6 and str(other) in changes(out)[0]["changes"][0]


def test_the_summary_names_the_best_held_out_step(train, command, data, tmp_path):
    (held := tmp_path / "held.txt").write_text("the tide turns and then 0123 4567 QXZJ")
    flags = {
        "out": tmp_path / "new",
        "eval_data": held,
        "eval_every": 1,
        "save_every": 1,
        "keep": 30,
        "lr": 0.03,
    }
    printed = train(steps=20, **flags).out
    best = min(metrics(flags["out"]), key=lambda line: line["eval_loss"])
    assert best["step"] < 20
    assert f"{best['eval_loss']:.4f} at step {best['step']}. `tidemill export {flags['out']} " in printed
    listed = json.loads(command("inspect", flags["out"], "--json").out)["checkpoints"]
    assert [(x["loss"], x["eval_loss"]) for x in listed] == [
        (x["loss"], x["eval_loss"]) for x in metrics(flags["out"])
    ]

    # Only the steps that were tested on today's held-out data compare.
    held.write_text("QXZJ" * 9)
    assert json.loads(train(steps=21, json=True, **flags).out)["best_step"] == 21


def test_trackers_get_the_run_and_how_it_ended(train, out, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert json.loads(train(steps=7, mlflow=True, json=True).out)["finished"]
    [run] = out.glob("mlflow/*/*/params")
    assert (run / "lr").read_text() == "0.01" and "status: 3" in (run.parent / "meta.yaml").read_text()
    assert float((run.parent / "metrics/loss/train").read_text().split()[1]) == metrics(out)[-1]["loss"]
