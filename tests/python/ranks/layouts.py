"""What each rank of test_layouts.py runs."""

import random
from collections import deque

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import tidemill
from checkpoint.training import fingerprint
from ranks.job import grouped
from ranks.plain_ranks import join

VALUES = torch.arange(70.0 * 131).reshape(70, 131)


def placed(values, mesh, placements):
    """By the definition of each placement, and without tidemill."""
    part = values
    for each, ranks, at in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if not each.is_replicate():
            groups = part.chunk(getattr(each, "split_factor", 1), each.dim)
            part = torch.cat([group.chunk(ranks, each.dim)[at] for group in groups], each.dim)
    return DTensor.from_local(part.clone(), mesh, placements, shape=values.shape, stride=values.stride())


def reshards_strided_tensors(folder, size):
    rows, columns = _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)
    mesh = init_device_mesh("cpu", (2,) if size == 2 else (2, 2))
    layouts = [[rows], [columns], [Shard(0)]]
    if size == 4:
        layouts = [[rows, columns], [Replicate(), rows], [rows, Shard(0)], [Shard(1), columns]]
    with grouped(folder / "strided") as ckpt:
        ckpt.save(1, [placed(VALUES, mesh, each) for each in layouts])
    for layout in layouts:
        targets = [placed(VALUES * 0, mesh, layout) for _ in layouts]
        ckpt.restore(targets)
        assert all(torch.equal(each.to_local(), placed(VALUES, mesh, layout).to_local()) for each in targets)


def resumes_an_optimizer_over_a_strided_parameter(folder):
    def state(values):
        weight = torch.nn.Parameter(placed(values, mesh, layout))
        return {"weight": weight, "optimizer": torch.optim.SGD([weight], 0.1, momentum=0.9)}

    def step(each):
        each["weight"].grad = placed(VALUES.cos(), mesh, layout)
        each["optimizer"].step()

    mesh, layout = init_device_mesh("cpu", (2,)), [_StridedShard(0, split_factor=2)]
    first, second = state(VALUES), state(VALUES * 0)
    step(first)
    with grouped(folder / "optimizer") as ckpt:
        ckpt.save(1, first)
        step(first)
    ckpt.restore(second)
    step(second)
    assert fingerprint(second["weight"].to_local().data) == fingerprint(first["weight"].to_local().data)


def keeps_typed_values_by_rank(folder, rank):
    items = [0, 8, 16] if rank else [16, 8, 0]  # These collide, so the ranks' sets differ in order.
    with grouped(folder / "typed") as ckpt:
        ckpt.save(1, [random.Random(rank), deque([rank]), tidemill.Replicated(set(items))])
    live = [random.Random(), deque(), tidemill.Replicated(set())]
    ckpt.restore(live)
    assert (live[0].random(), live[1][0], live[2].value) == (random.Random(rank).random(), rank, {0, 8, 16})


def run(folder, size, rank, channel):
    join(folder / "meeting", rank, size)
    reshards_strided_tensors(folder, size)
    if size == 2:
        resumes_an_optimizer_over_a_strided_parameter(folder)
        keeps_typed_values_by_rank(folder, rank)
    dist.barrier()
    dist.destroy_process_group()
    channel.send("passed")
