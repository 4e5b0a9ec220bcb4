"""Strided shards and typed values on several ranks, whose checks are in layouts.py."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

import tidemill
from forked import drain, start
from ranks import layouts
from tidemill._cli.main import main
from tidemill._state import shards


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_save_and_reshard(tmp_path, size):
    ranks = [start(layouts.run, tmp_path, size, rank) for rank in range(size)]
    assert [drain(channel) for _, channel in ranks] == [["passed"]] * size
    assert all(torch.equal(each, layouts.VALUES) for each in tidemill.load(tmp_path / "strided"))
    assert main(["verify", str(tmp_path / "strided")]) == 0


def rows(boxes):
    return [row for box in boxes for row in range(box.offset[0], box.offset[0] + box.shape[0])]


def chunk(tensor, chunks, at):
    return (*tensor.chunk(chunks), *[tensor[:0]] * chunks)[at]


def test_boxes_are_those_of_fsdp2_over_tensor_parallelism_at_any_size():
    for size, data, model in itertools.product(range(1, 20), (2, 3, 4), (2, 3)):
        for i, j in itertools.product(range(data), range(model)):
            held = chunk(chunk(torch.arange(size), model, j), data, i)
            splits = [(_StridedShard(0, split_factor=model), data, i), (Shard(0), model, j)]
            assert rows(shards.strided_boxes([size], held.shape, splits)) == held.tolist()


def test_a_part_that_its_placements_do_not_explain_is_refused():
    with pytest.raises(tidemill.Error, match="does not follow from its placements"):
        shards.strided_boxes([8], [3], [(_StridedShard(0, split_factor=2), 2, 0)])
