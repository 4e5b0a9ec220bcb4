"""Lays pairs out as micro-batches. A pair's loss needs both its sides, so they share a micro-batch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tidemill._finetune.data import batches
from tidemill._finetune.data.encode import TARGET, Tokens

# The sequences in each row of one micro-batch. Pair p has the sequences 2p and 2p + 1.
Rows = list[list[int]]


def arrange(lengths: Sequence[int], *, rows: int, width: int, pack: bool) -> list[Rows]:
    """Like `batches.arrange`, but `rows` counts pairs of rows."""

    def laid_out(pairs: list[int]) -> list[Rows]:
        numbers = [2 * pair + side for pair in pairs for side in (0, 1)]
        found = batches.arrange([lengths[n] for n in numbers], rows=2 * rows, width=width, pack=pack)
        return [[[numbers[at] for at in row] for row in each] for each in found]

    # Without packing, a pair costs what its longer side does, since the other is padded to that.
    sizes = [(sum if pack else max)(both) for both in zip(lengths[::2], lengths[1::2], strict=True)]
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    if not pack:
        return [laid_out(order[at : at + rows])[0] for at in range(0, len(order), rows)]
    count = math.ceil(sum(lengths) / (2 * rows * width))
    while True:
        found = [laid_out(group) for group in batches.evenly(order, sizes, count)]
        if all(len(each) == 1 for each in found):
            return [each[0] for each in found]
        count += 1 + count // 32


def label_places(sequences: Sequence[Tokens], rows: Rows, width: int) -> tuple[list[int], NDArray[np.int64]]:
    """The pairs of a micro-batch, and where their labels are once its rows of `width` tokens are flattened.

    The places have the shape [pairs, 2, labels]. They are padded with 0, where there is never a label.
    """
    found = {}
    for number, row in enumerate(rows):
        start = number * width
        for sequence in row:
            found[sequence] = start + np.flatnonzero(sequences[sequence] >= TARGET)
            start += len(sequences[sequence])
    numbers = sorted(found)
    places = batches.spread([[found[number]] for number in numbers])
    return [number // 2 for number in numbers[::2]], places.reshape(len(numbers) // 2, 2, -1)
