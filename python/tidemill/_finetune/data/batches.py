"""Lays a step's sequences out as micro-batches.

Packing and the micro-batch size change only the layout, never what a step learns from.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import torch

from tidemill._finetune.data.encode import TARGET, Tokens

IGNORED = -100
MicroBatch = dict[str, torch.Tensor]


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
