"""docs/recipes.md, as printed."""

import os
import re
import signal
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import tidemill
from integration_support import EXAMPLES, assert_same, run_fragment

BATCH_SCRIPT, MIGRATION = re.findall(
    r"```sh\n(.*?)```", (EXAMPLES.parent / "docs/recipes.md").read_text(), re.S
)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(last_step, during=lambda step: None):
    """The names that the recipes leave to the reader."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())

    def train_one_step(step):
        model(torch.randn(2, 4)).square().sum().backward()
        during(step)
        optimizer.step()
        optimizer.zero_grad()

    state = {"model": model, "optimizer": optimizer, "rng": tidemill.RngState()}
    names = {"tidemill": tidemill, "model": model, "state": state}
    return names | {"train_one_step": train_one_step, "last_step": last_step}


def weights_after(steps):
    names = job(steps)
    for step in range(steps):
        names["train_one_step"](step)
    return names["model"].state_dict()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_preempted_job_saves_its_step_and_resumes_exactly(number):
    with pytest.raises(SystemExit, match="75"):
        run_fragment("recipes", **job(120, lambda step: step == 107 and signal.raise_signal(number)))
    assert tidemill.Checkpointer("runs/a").steps() == [100, 107]
    run_fragment("recipes", **job(120))
    assert_same(tidemill.load("runs/a")["model"], weights_after(120))


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [("exit 0", 0, False), ("exit 1", 1, False), ("exit 75", 75, True), ("kill $PPID; exit 75", 75, False)],
    ids=["finished", "failed", "near the time limit", "preempted or cancelled"],
)
def test_the_batch_script_requeues_only_near_the_time_limit(srun, status, requeued):
    """Scripts stand in for SLURM's commands."""
    for name, text in {"srun": srun, "scontrol": 'echo "$@"'}.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.defpath}", "SLURM_JOB_ID": "7"}
    ended = subprocess.run(["bash", "-c", BATCH_SCRIPT], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (status, "requeue 7\n" * requeued)


def test_a_job_goes_on_from_the_step_that_it_was_rolled_back_to():
    run_fragment("recipes", **job(300))
    run_fragment("recipes", 1, **job(0))
    taken = []
    run_fragment("recipes", **job(203, taken.append))
    assert taken == [201, 202, 203]
    assert_same(tidemill.load("runs/a")["model"], weights_after(203))


def test_the_best_outlives_a_restart():
    losses = iter([0.5, 0.7, 0.6, 0.8]).__next__
    run_fragment("recipes", 2, held_out_loss=losses, **job(200))
    names = run_fragment("recipes", 2, held_out_loss=losses, **job(400))
    assert names["ckpt"].steps() == [100, 300, 400]
    assert_same(names["model"].state_dict(), weights_after(100))


def test_an_evaluator_follows_a_run_that_prunes():
    trained, seen, idle = job(0), {}, threading.Barrier(2, timeout=60)

    def train():
        with tidemill.Checkpointer("runs/a", keep=1) as ckpt:
            for steps in ([1], [2, 3]):
                idle.wait()
                for step in steps:
                    trained["model"].weight.data.fill_(step)
                    ckpt.save(step, trained["state"]).wait()
                idle.wait()

    def evaluate(model, step):
        seen[step] = model.weight.unique().item()

    trainer = threading.Thread(target=train)
    trainer.start()
    with mock.patch("time.sleep", lambda _: (idle.wait(), idle.wait())):
        run_fragment("recipes", 3, evaluate=evaluate, **job(3))
    trainer.join()
    assert seen == {1: 1, 3: 3}


def test_a_run_moves_in_from_torch_save_and_out_again(command):
    into, out = (line.split()[1:] for line in MIGRATION.splitlines())
    old = job(0)
    for step in range(200):
        old["train_one_step"](step)
    torch.save({name: part.state_dict() for name, part in old["state"].items()}, "old.pt")
    assert command(*into).code == 0
    taken = []
    run_fragment("recipes", **job(202, taken.append))
    assert taken == [201, 202]
    assert "weights_only" in command(*out).err  # NumPy's random state is an array.
    assert_same(torch.load("new.pt", weights_only=False)["model"], weights_after(202))
