"""Real processes: killed, exiting, and forking."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

from checkpoint.children import leave_a_worker_behind, readme_loop_on_the_gpu, run, save_and_return
from checkpoint.training import fingerprint, make_state, train
from forked import drain, start
from tidemill import Checkpointer


def test_kill_9_at_any_moment_loses_no_acknowledged_save_and_changes_no_bit(tmp_path):
    moments = random.Random(0)
    acknowledged = 0
    for _ in range(15):
        process, channel = start(run, tmp_path / "killed", 10**6)
        assert (channel.recv() or 0) >= acknowledged
        acknowledged = channel.recv()
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        process.join()
        acknowledged = max([acknowledged, *drain(channel)])
    ends = [drain(start(run, tmp_path / name, acknowledged + 5)[1])[-1] for name in ("killed", "whole")]
    assert ends[0] == ends[1]
    assert isinstance(ends[0], str)
    assert len(list((tmp_path / "killed").iterdir())) == 2


@pytest.mark.gpu
@pytest.mark.encodes_nothing
def test_a_loop_on_the_gpu_that_is_killed_in_mid_save_resumes_through_the_kernels(tmp_path):
    def loop(name, killed_at=None):
        return drain(start(readme_loop_on_the_gpu, tmp_path / name, killed_at)[1])

    assert loop("killed", killed_at=8) == []
    ((last, (in_use, encoded, decoded), resumed),) = loop("killed")
    assert last in (4, 8)
    assert in_use and encoded >= 3 and decoded >= 3
    assert resumed == loop("whole")[0][2]


def test_a_worker_that_outlives_a_killed_trainer_does_not_hold_the_folder(tmp_path):
    process, channel = start(leave_a_worker_behind, tmp_path)
    worker = channel.recv()
    try:
        while process.is_alive():
            time.sleep(0.01)
        with Checkpointer(tmp_path) as ckpt:
            ckpt.save(2, {})
    finally:
        os.kill(worker, signal.SIGKILL)
    assert ckpt.steps() == [1, 2]


def test_data_loader_workers_forked_in_mid_save_do_no_harm(tmp_path):
    state = make_state(width=1000)
    train(state)
    with Checkpointer(tmp_path) as ckpt:
        for step in (1, 2):
            expected = fingerprint(state["model"])
            ckpt.save(step, state)
            loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
            assert sum(loader).item() == 6
            train(state)
    assert fingerprint(ckpt.load()["model"]) == expected


SCRIPT = """
import atexit, os, resource, signal, sys, torch, tidemill
atexit.register(print, "other handlers ran")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), -1))
ckpt = tidemill.Checkpointer(sys.argv[1])
ckpt.save(1, {"w": torch.randn(5_000_000)})
if os.fork() == 0:
    sys.exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(("limit", "status", "steps"), [(-1, 0, [1]), (1 << 20, 1, [])])
def test_exit_waits_for_the_save_and_fails_if_it_did(tmp_path, limit, status, steps):
    command = [sys.executable, "-c", SCRIPT, tmp_path, str(limit)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    assert result.stdout.count("other handlers ran") == 2
    assert ("step 1 was not saved" in result.stderr) == bool(status)
    assert Checkpointer(tmp_path).steps() == steps


def test_a_multiprocessing_child_waits_for_its_save_too(tmp_path):
    process, _ = start(save_and_return, tmp_path)
    process.join()
    assert (process.exitcode, Checkpointer(tmp_path).steps()) == (0, [1])


def test_a_save_from_an_exit_handler_is_durable(tmp_path):
    script = """
import atexit, sys, torch, tidemill
ckpt = tidemill.Checkpointer(sys.argv[1])
atexit.register(lambda: ckpt.save(2, {"w": torch.randn(5_000_000)}))
ckpt.save(1, {})
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    assert Checkpointer(tmp_path).steps() == [1, 2]
