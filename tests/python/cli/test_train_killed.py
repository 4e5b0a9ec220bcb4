"""Real processes, forked from one server that has already imported PyTorch."""

import itertools
import os
import random
import shutil
import signal
import time

import pytest

import tidemill
from cli_support import metrics, outcome, run_in_child, weights
from forked import launch
from tidemill._cli.main import main

# Ten epochs of shuffled data, with dropout.
LONG = {"steps": 30, "schedule": "cosine", "warmup": 2, "eval_fraction": 0.1, "eval_every": 4}


@pytest.fixture
def start(train_flags, out, tmp_path):
    children = []

    def start(killed_at=None, **changes):
        arguments = train_flags(**{"out": out} | changes)
        children.append(launch(run_in_child, arguments, tmp_path / "log", killed_at))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


@pytest.fixture(scope="module")
def uninterrupted(train_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    assert main(train_flags(out=out, **LONG)) == 0
    return outcome(out)


def exit_code(child):
    child.join(120)
    return child.exitcode


def wait_for_step(child, out, step):
    """Until the child has written that step's line, which must be one that the file does not have yet."""
    path = out / "metrics.jsonl"
    deadline = time.monotonic() + 120
    while child.is_alive() and not (path.exists() and path.read_bytes().count(b"\n") >= step):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_kill_9_while_stepping_and_saving_changes_nothing(start, train, uninterrupted, out):
    delays = random.Random(0)
    killed = 0
    for step in range(1, 31, 3):
        child = start(save_every=1 + step % 2, keep=1, **LONG)
        wait_for_step(child, out, step)
        time.sleep(delays.uniform(0, 0.02))
        child.kill()
        killed += exit_code(child) == -signal.SIGKILL
    assert killed >= 5
    assert "resuming from step" in (out.parent / "log").read_text()
    train(**LONG)
    assert outcome(out) == uninterrupted


@pytest.mark.parametrize("extending", [False, True], ids=["first-run", "replacing-a-model"])
def test_kill_9_before_each_change_to_the_folder_leaves_a_whole_model_or_none(
    start, train, tmp_path, extending
):
    short, full = tmp_path / "short", tmp_path / "full"
    train(out=short, steps=1)
    train(out=full, steps=2)
    whole = [weights(short / "model"), weights(full / "model")]
    names = sorted(os.listdir(full / "model"))
    during_export = 0
    for change in itertools.count(1):
        out = tmp_path / f"killed-{change}"
        if extending:
            shutil.copytree(short, out)
        code = exit_code(start(change, out=out, steps=2))
        if code == 0:
            break
        assert code == -signal.SIGKILL, (tmp_path / "log").read_text()
        during_export += any(out.glob(".model.*.partial"))
        if (out / "model").exists():
            assert sorted(os.listdir(out / "model")) == names and weights(out / "model") in whole
        train(out=out, steps=2)
        assert outcome(out) == outcome(full)
        assert sorted(os.listdir(out)) == sorted(os.listdir(full))
    assert during_export >= 3


def test_kill_9_during_a_roll_back_loses_no_checkpoint(start, train, tmp_path):
    first, whole = tmp_path / "first", tmp_path / "whole"
    flags = {"steps": 2, "from_step": 1, "lr": 0.001, "accept_changes": True}
    train(out=first, steps=3, save_every=1)
    train(out=shutil.copytree(first, whole), **flags)
    moved = set()
    for change in itertools.count(1):
        out = shutil.copytree(first, tmp_path / f"killed-{change}")
        assert exit_code(start(change, out=out, **flags)) == -signal.SIGKILL
        moved.add(len(list(out.glob("rolled-back1/checkpoints/*"))))
        train(out=out, **flags)
        assert outcome(out) == outcome(whole)
        aside = [tidemill.Checkpointer(path).steps() for path in out.glob("rolled-back*/checkpoints")]
        assert sorted(itertools.chain(*aside)) == [2, 3]
        if 2 in moved:
            break
    assert moved == {0, 1, 2}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_finishes_the_step_saves_and_exits(start, train, out, tmp_path, number):
    child = start(steps=100_000)
    wait_for_step(child, out, 4)
    for _ in range(2):  # Once from the terminal, and once from a wrapper that passes it on.
        os.kill(child.pid, number)
        time.sleep(0.005)
    assert exit_code(child) == 128 + number
    last = metrics(out)[-1]["step"]
    assert tidemill.Checkpointer(out / "checkpoints").steps() == [last]
    log = (tmp_path / "log").read_text()
    assert f"Stopped at step {last} of 100000" in log and "Traceback" not in log
    assert not (out / "model").exists()

    train(steps=last + 2)
    train(steps=last + 2, out=tmp_path / "uninterrupted")
    assert outcome(out) == outcome(tmp_path / "uninterrupted")


def test_a_second_run_on_the_same_folder_is_refused_and_harms_nothing(start, train, out):
    child = start(steps=100_000)
    wait_for_step(child, out, 1)
    assert train(1, steps=100_000).err.count("\n") == 1
    child.terminate()
    assert exit_code(child) == 128 + signal.SIGTERM
    steps = [line["step"] for line in metrics(out)]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.gpu
def test_a_run_on_the_gpu_that_is_killed_resumes_and_has_the_cpus_losses(start, train, make_model, out):
    flags = {"model": make_model(), "steps": 12, "save_every": 2, "dtype": "float32", "lr": 0.001}
    child = start(device="cuda", **flags)
    # A save waits for the one before last, so by then the first has been committed.
    wait_for_step(child, out, 7)
    child.kill()
    child.join()
    assert "resuming from step" in train(device="cuda", **flags).err
    train(out=out.parent / "cpu", **flags)
    on_gpu, on_cpu = ([line["loss"] for line in metrics(each)] for each in (out, out.parent / "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
