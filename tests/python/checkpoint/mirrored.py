"""What the child processes of test_mirror.py run."""

import os
import shutil
import signal
import sys

import torch
import torch.distributed as dist

from ranks.plain_ranks import join
from tidemill import Checkpointer


def save_and_return(folder, mirror, options, channel):
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    Checkpointer(folder / "fast", mirror=mirror, **options).save(7, {"w": torch.ones(300_000)})


def read_in_a_fork(folder, channel):
    with Checkpointer(folder / "fast", mirror=folder / "far") as ckpt:
        ckpt.save(1, {"step": 1})
        ckpt.wait(mirror=True)
        shutil.rmtree(folder / "fast/000001-step-1")
        if (child := os.fork()) == 0:
            found = ckpt.load()
            ckpt.close()
            os._exit(found != {"step": 1})
        channel.send(os.waitpid(child, 0)[1])


def move_together(folder, rank, channel):
    join(folder / "meeting", rank, 2)
    options = {"mirror": folder / "far", "keep": 4, "differences": True, "group": dist.group.WORLD}
    with Checkpointer(folder / "first", stop_signals=[signal.SIGUSR1], **options) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, {"mine": torch.full((9,), 10.0 * step + rank)})
        signal.raise_signal(signal.SIGUSR1)
    dist.barrier()
    state = {"mine": torch.empty(9)}
    with Checkpointer(folder / "second", **options) as ckpt:
        channel.send((ckpt.restore(state), state["mine"][0].item()))
        ckpt.save(5, state)
