"""Which sequences a step takes, and how they are laid out as micro-batches.

A step's sequences depend only on the seed and the step's number, so resuming needs no saved position.
Packing and the micro-batch size change only the layout, never what a step learns from.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tidemill._finetune.data.encode import TARGET, Tokens

IGNORED = -100
MicroBatch = dict[str, torch.Tensor]
Indexes = NDArray[np.int64]


def _shuffled(count: int, *seed: int) -> Indexes:
    # RandomState's stream is frozen across NumPy versions. Generator's is not.
    return np.random.RandomState(seed).permutation(count).astype(np.int64, copy=False)


def hold_out(count: int, fraction: float) -> tuple[Indexes, Indexes]:
    """Splits the indexes into training and evaluation. Runs with other seeds get the same split."""
    if not fraction:
        return np.arange(count), np.arange(0)
    order, held = _shuffled(count, 0), max(1, round(count * fraction))
    return np.sort(order[held:]), np.sort(order[:held])


class Order:
    """Every epoch takes each index once, in an order of its own. Its last step may be short."""

    def __init__(self, indexes: Indexes, *, batch_size: int, seed: int) -> None:
        self._indexes = indexes
        self._batch_size = batch_size
        self._seed = seed
        self._current = (0, indexes)
        self.steps_per_epoch = math.ceil(len(indexes) / batch_size)

    def epoch(self, step: int) -> int:
        """Steps and epochs count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def batch(self, step: int) -> Indexes:
        epoch = self.epoch(step)
        if self._current[0] != epoch:
            self._current = epoch, self._indexes[_shuffled(len(self._indexes), self._seed, epoch)]
        start = (step - 1) % self.steps_per_epoch * self._batch_size
        return self._current[1][start : start + self._batch_size]


def _packed(longest_first: list[Tokens], width: int) -> list[list[Tokens]]:
    """As few rows as this greedy rule finds, filled evenly so that little padding remains."""
    count = math.ceil(sum(map(len, longest_first)) / width)
    while True:
        rows: list[list[Tokens]] = [[] for _ in range(count)]
        emptiest = [(0, index) for index in range(count)]
        for sequence in longest_first:
            used, index = emptiest[0]
            rows[index].append(sequence)
            heapq.heapreplace(emptiest, (used + len(sequence), index))
        if max(emptiest)[0] <= width:
            return [rows[index] for used, index in sorted(emptiest, reverse=True) if used]
        count += 1 + count // 32


def _micro_batch(rows: list[list[Tokens]]) -> MicroBatch:
    lengths = np.array([sum(map(len, row)) for row in rows])
    tokens = np.zeros((len(rows), lengths.max()), np.uint32)
    for index, row in enumerate(rows):
        tokens[index, : lengths[index]] = np.concatenate(row)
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


def micro_batches(sequences: Sequence[Tokens], *, rows: int, width: int, pack: bool) -> list[MicroBatch]:
    """Lays sequences out in micro-batches of at most `rows` rows of at most `width` tokens."""
    longest_first = sorted(sequences, key=len, reverse=True)
    laid_out = _packed(longest_first, width) if pack else [[sequence] for sequence in longest_first]
    return [_micro_batch(laid_out[at : at + rows]) for at in range(0, len(laid_out), rows)]
