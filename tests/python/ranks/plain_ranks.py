"""Ranks started without torchrun, which would end the others as soon as one died."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import tidemill
from ranks import job
from tidemill._checkpoint.channel import Round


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
            Round.gather = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # Its file is durable by then.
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


def be_late(folder, rank, channel):
    """Rank 1 misses step 2, and then, for longer than the timeout of either, steps 4 and 5."""
    join(folder / "meeting", rank, 3)
    ckpt = tidemill.Checkpointer(
        folder / "run", group=dist.group.WORLD, timeout=120, stop_signals=[signal.SIGUSR1]
    )
    stops = [ckpt.should_stop()]
    if rank == 2:
        signal.raise_signal(signal.SIGUSR1)
    stops.append(ckpt.should_stop())
    for steps, late in [([1], False), ([2], True), ([3], False), ([4, 5], True), ([6], False)]:
        ckpt._ranks._saves.timeout = 0.5 if late else 120
        if late:  # A new connection, since PyTorch 2.7 cannot shorten the timeout of the old one.
            store = dist.PrefixStore(f"before {steps}", ckpt._ranks._saves.store)
            ckpt._ranks._saves.gloo = dist.ProcessGroupGloo(store, rank, 3, timedelta(seconds=3))
        if late and rank == 1:
            dist.barrier()
        for step in steps:
            with contextlib.suppress(tidemill.Error):
                ckpt.save(step, {"w": torch.ones(9)}).wait()
        if rank != 1 or not late:
            dist.barrier()
    channel.send((ckpt.steps(), stops, ckpt._ranks.on_this_host))
    dist.barrier()
