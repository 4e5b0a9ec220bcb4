"""What the tests of an Engine on many ranks share. `forked_ranks.run` calls a `job` in each rank."""

import functools
import warnings

import torch
import torch.distributed as dist

from engine.tiny import values
from tidemill._engine.shards import Shards


def job(function):
    """Gives the function its rank and the number of ranks."""

    @functools.wraps(function)
    def in_a_group(*args):
        warnings.simplefilter("error", UserWarning)
        dist.init_process_group("gloo")
        return function(dist.get_rank(), dist.get_world_size(), *args)

    return in_a_group


def world():
    return {"group": dist.group.WORLD, "timeout": 120}


def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def assert_rows_match(shared, alone, atol=2e-5):
    """This rank's weights against its rows of one process's."""
    shards, whole = Shards(dist.get_rank(), dist.get_world_size()), values(alone)["model"]
    for name, ours in values(shared)["model"].items():
        theirs = whole[name] if ours.shape == whole[name].shape else shards.take(whole[name])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, msg=lambda m, n=name: f"{n}: {m}")
