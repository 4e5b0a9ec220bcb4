"""What each rank of test_shared_folder.py runs."""

import pytest
import torch
import torch.distributed as dist

import tidemill
from ranks.plain_ranks import join
from tidemill import _core


def restore_after_trouble(folder, rank, channel):
    join(folder / "meeting", rank, 2)
    with tidemill.Checkpointer(folder / "run", keep=1, group=dist.group.WORLD) as ckpt:
        ckpt.save(1, {"w": torch.ones(9)})
        with pytest.raises(tidemill.Error, match="rank 1: the state does not match"):
            ckpt.restore({"w": torch.empty(9 + rank)})
        ckpt.save(2, {"w": torch.ones(9)})
    dist.barrier()
    channel.send(ckpt.steps())

    open_folder = _core.Reader.open_folder

    def prune_first(*arguments):
        _core.Reader.open_folder = open_folder
        with tidemill.Checkpointer(folder / "run", keep=1) as writer:
            writer.save(3, {"w": torch.full((9,), 3.0)})
        return open_folder(*arguments)

    if rank == 1:
        _core.Reader.open_folder = prune_first
    state = {"w": torch.empty(9)}
    step = tidemill.Checkpointer(folder / "run", group=dist.group.WORLD).restore(state)
    channel.send((step, state["w"][0].item()))
