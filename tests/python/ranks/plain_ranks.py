"""Ranks started without torchrun, which would end the others as soon as one died."""

import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import tidemill
from ranks import job


def join(meeting, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=meeting.as_uri(), rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )


def lose_a_rank(folder, how, rank, channel):
    join(folder / "first", rank, 2)
    ckpt = tidemill.Checkpointer(folder / "run", group=dist.group.WORLD, timeout=5)
    ckpt.save(1, {"w": torch.ones(9)}).wait()
    if rank == 1:
        if how == "killed":
            ckpt._ranks.gather = lambda _: os.kill(
                os.getpid(), signal.SIGKILL
            )  # Its file is durable by then.
            ckpt.save(2, {"w": torch.zeros(9)})
        time.sleep(120)
    try:
        ckpt.save(2, {"w": torch.zeros(9)}).wait()
    except tidemill.Error as error:
        channel.send(str(error))


def restart(folder, rank, channel):
    join(folder / "second", rank, 2)
    state = {"w": torch.empty(9)}
    with tidemill.Checkpointer(folder / "run", group=dist.group.WORLD) as ckpt:
        channel.send((ckpt.restore(state), state["w"].sum().item()))
        ckpt.save(3, state)


def run_job(folder, size, rank, channel):
    join(folder / f"meeting-{size}", rank, size)
    job.check(folder)
    channel.send("passed")
