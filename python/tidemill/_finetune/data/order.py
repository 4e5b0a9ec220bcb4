"""Which examples are held out, and which each step takes.

That depends only on the seed and on the position after some earlier step, so resuming needs no random state.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.int64]


def _shuffled(count: int, *seed: int) -> Indexes:
    # RandomState's stream is frozen across NumPy versions. Generator's is not.
    return np.random.RandomState(seed).permutation(count).astype(np.int64, copy=False)


def held_count(rows: int, fraction: float) -> int:
    return max(1, round(rows * fraction)) if fraction else 0


def hold_out(starts_row: NDArray[np.bool_], fraction: float) -> tuple[Indexes, Indexes]:
    """Splits the examples into training and evaluation, by row. Runs with other seeds get the same split."""
    if not fraction:
        return np.arange(len(starts_row)), np.arange(0)
    held = np.zeros(np.count_nonzero(starts_row), bool)
    held[_shuffled(len(held), 0)[: held_count(len(held), fraction)]] = True
    held = held[np.cumsum(starts_row) - 1]
    return np.flatnonzero(~held), np.flatnonzero(held)


class Part(NamedTuple):
    """Examples, and how many of them an epoch takes."""

    indexes: Indexes
    quota: int

    def of_epoch(self, epoch: int, *seed: int) -> Indexes:
        """The next stretch of an endless series of shuffles, so that all examples take their turn."""
        size, start = len(self.indexes), (epoch - 1) * self.quota
        laps = range(start // size, (start + self.quota - 1) // size + 1)
        series = np.concatenate([_shuffled(size, *seed, lap) for lap in laps])
        return self.indexes.take(series[start % size :][: self.quota])


def mix(sources: Sequence[Indexes], weights: Sequence[float]) -> list[Part]:
    """An epoch keeps its length, and each source has its weight's share of that."""
    total, shares = sum(map(len, sources)), [weight / max(weights) for weight in weights]
    return [
        Part(each, max(1, round(total * share / sum(shares))))
        for each, share in zip(sources, shares, strict=True)
    ]


class Position(NamedTuple):
    """After `step`, `taken` of the `size` examples of `epoch` have been trained on."""

    step: int = 0
    epoch: int = 1
    taken: int = 0
    size: int = 1


class Order:
    """Every epoch has an order of its own, and its last step may be short. Steps and epochs count from 1.

    If an epoch now has another size than at `start`, the same share of it counts as done.
    """

    def __init__(
        self, parts: Sequence[Part], *, batch_size: int, seed: int, start: Position | None = None
    ) -> None:
        self._parts, self._batch_size, self._seed = parts, batch_size, seed
        self._size = sum(part.quota for part in parts)
        start = start or Position()
        self._start = start._replace(taken=start.taken * self._size // start.size, size=self._size)
        self._first_steps = math.ceil((self._size - self._start.taken) / batch_size)
        self._steps_per_epoch = math.ceil(self._size / batch_size)
        self._current = (0, parts[0].indexes)

    def last_step(self, epoch: int) -> int:
        return self._start.step + self._first_steps + (epoch - self._start.epoch) * self._steps_per_epoch

    def _before(self, step: int) -> tuple[int, int]:
        done = step - 1 - self._start.step
        if done < self._first_steps:
            return self._start.epoch, self._start.taken + done * self._batch_size
        epochs, steps = divmod(done - self._first_steps, self._steps_per_epoch)
        return self._start.epoch + 1 + epochs, steps * self._batch_size

    def after(self, step: int) -> Position:
        epoch, taken = self._before(step)
        return Position(step, epoch, min(taken + self._batch_size, self._size), self._size)

    def batch(self, step: int) -> Indexes:
        epoch, taken = self._before(step)
        if self._current[0] != epoch:
            self._current = epoch, self.of_epoch(epoch)
        return self._current[1][taken : taken + self._batch_size]

    def of_epoch(self, epoch: int) -> Indexes:
        indexes = self._parts[0].indexes
        if len(self._parts) > 1:
            drawn = [part.of_epoch(epoch, self._seed, number) for number, part in enumerate(self._parts)]
            indexes = np.concatenate(drawn)
        return indexes[_shuffled(len(indexes), self._seed, epoch)]
