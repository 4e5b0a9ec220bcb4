"""What the child processes of test_processes.py run."""

import hashlib
import os
import signal
import time

import torch

from checkpoint.training import fingerprint, make_state, train
from tidemill import Checkpointer


def run(folder, steps, channel):
    torch.set_num_threads(1)
    state = make_state("fused", width=400)
    with Checkpointer(folder, keep=1) as ckpt:
        last = ckpt.restore(state)
        channel.send(last)
        handles = {}
        for step in range((last or 0) + 1, steps + 1):
            train(state, 3)
            handles[step] = ckpt.save(step, state)
            if step - 1 in handles:
                handles[step - 1].wait()
                channel.send(step - 1)
    del state["rng"]  # Python's and numpy's generators are seeded by each process.
    channel.send(hashlib.sha256(repr(fingerprint(state)).encode()).hexdigest())


def leave_a_worker_behind(folder, channel):
    ckpt = Checkpointer(folder)
    ckpt.save(1, {}).wait()
    if (worker := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    channel.send(worker)
    os.kill(os.getpid(), signal.SIGKILL)


def save_and_return(folder, channel):
    Checkpointer(folder).save(1, {"w": torch.randn(5_000_000)})
