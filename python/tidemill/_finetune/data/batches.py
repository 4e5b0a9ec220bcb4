"""Lays a step's sequences out as micro-batches.

Packing and the micro-batch size change only the layout, never what a step learns from.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tidemill._finetune.data.encode import TARGET, Tokens

IGNORED = -100
MicroBatch = dict[str, torch.Tensor]


def evenly(longest_first: list[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Up to `count` groups, the fullest first. Each item goes to the group that is the emptiest by then."""
    groups: list[list[int]] = [[] for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for item in longest_first:
        used, index = emptiest[0]
        groups[index].append(item)
        heapq.heapreplace(emptiest, (used + lengths[item], index))
    return [groups[index] for used, index in sorted(emptiest, reverse=True) if used]


def _packed(longest_first: list[int], lengths: Sequence[int], width: int) -> list[list[int]]:
    """As few rows as this greedy rule finds, filled evenly so that little padding remains."""
    count = math.ceil(sum(lengths) / width)
    while True:
        rows = evenly(longest_first, lengths, count)
        if sum(lengths[sequence] for sequence in rows[0]) <= width:
            return rows
        count += 1 + count // 32


def spread(rows: Sequence[Sequence[NDArray[Any]]]) -> NDArray[Any]:
    """Joins each row's arrays, which have an entry for each token of a sequence, and pads with zeros."""
    joined = [np.concatenate(row) for row in rows]
    result = np.zeros((len(rows), max(map(len, joined)), *joined[0].shape[1:]), joined[0].dtype)
    for index, row in enumerate(joined):
        result[index, : len(row)] = row
    return result


def micro_batch(rows: Sequence[Sequence[Tokens]]) -> MicroBatch:
    lengths = np.array([sum(map(len, row)) for row in rows])
    tokens = spread(rows)
    ids = (tokens & ~TARGET).astype(np.int64)
    batch = {"input_ids": ids, "labels": np.where(tokens >= TARGET, ids, IGNORED)}
    if any(len(row) > 1 for row in rows):
        # transformers keeps sequences apart where positions restart, but only if there is no mask. So the
        # padding is laid out as one more sequence.
        parts = [[*map(len, row), ids.shape[1] - length] for row, length in zip(rows, lengths, strict=True)]
        batch["position_ids"] = np.stack([np.concatenate([np.arange(n) for n in row]) for row in parts])
    elif lengths.min() < lengths.max():
        batch["attention_mask"] = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def arrange(lengths: Sequence[int], *, rows: int, width: int, pack: bool) -> list[list[list[int]]]:
    """For each micro-batch, the sequences in each of its at most `rows` rows of at most `width` tokens."""
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    laid_out = _packed(longest_first, lengths, width) if pack and lengths else [[n] for n in longest_first]
    return [laid_out[at : at + rows] for at in range(0, len(laid_out), rows)]


def pick(values: Sequence[NDArray[Any]], rows: list[list[int]]) -> list[list[NDArray[Any]]]:
    """`values` has an array for each sequence, and `rows` is one micro-batch of what `arrange` returned."""
    return [[values[number] for number in row] for row in rows]


def micro_batches(sequences: Sequence[Tokens], *, rows: int, width: int, pack: bool) -> list[MicroBatch]:
    places = arrange(list(map(len, sequences)), rows=rows, width=width, pack=pack)
    return [micro_batch(pick(sequences, each)) for each in places]
