"""Puts the ranks' rows together again, a tensor at a time, in host memory.

Each function is part of a collective call, which tells the other ranks of any failure.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

import torch

from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error
from tidemill._engine.adapter import Read
from tidemill._engine.weights import HostWeights, Leaf, read
from tidemill._tensors import torch_dtype

# Rank 0 sends one of these, or the name of the weight that it wants.
_BUSY, _DONE = True, False
_SIGNS_OF_LIFE_PER_TIMEOUT = 4


def write_on_first_rank(state: HostWeights, ranks: Ranks, write: Callable[[Read], None]) -> None:
    """Rank 0 calls `write` with a function that gives whole weights. A failure anywhere is raised on all.

    The others wait for as long as rank 0 lives, so a slow disk does not use up their timeout.
    """
    if ranks.size == 1:
        return write(state.values)
    if ranks.rank == 0:
        return _Leader(state, ranks).run(write)
    while (message := ranks.each(None)[0]) is not _DONE:
        for part in () if message is _BUSY else state.parts(message):
            _whole(state, ranks, part)


def share_inexact(state: HostWeights, ranks: Ranks) -> None:
    """Before computing: gives every rank all of each weight that some rank holds inexactly."""
    if ranks.size == 1 or not state.may_be_inexact or not any(ranks.each(state.gathered is None)):
        return
    gathered = {}
    for name in sorted(set().union(*ranks.each(list(state.inexact)))):
        (part,) = state.parts(name)
        gathered[name] = _whole(state, ranks, part, everywhere=True)
    state.gathered = gathered


def _whole(state: HostWeights, ranks: Ranks, part: Leaf, *, everywhere: bool = False) -> torch.Tensor:
    """Only rank 0 gets it, unless it is wanted `everywhere`."""
    if isinstance(part, torch.Tensor):
        return part

    shape = part.whole_shape if everywhere or ranks.rank == 0 else [0]
    whole = torch.empty(shape, dtype=torch_dtype(part.dtype), device="cpu")
    pieces = [read(part)]
    if ranks.rank == 0:
        state.shards.take(whole).copy_(pieces[0])
        pieces = [replace(state.shards, rank=rank).take(whole) for rank in range(ranks.size)]
    ranks.each(None)  # A failure so far reaches the others here, before they wait for rows.
    ranks.round.collect(pieces)
    if everywhere:
        ranks.spread(whole)
    return whole


class _Leader:
    def __init__(self, state: HostWeights, ranks: Ranks) -> None:
        self._state, self._ranks = state, ranks
        self._ended = threading.Event()
        # Guards the connection and what follows.
        self._lock = threading.Lock()
        # What a sign of life was answered with.
        self._failure: Error | None = None

    def run(self, write: Callable[[Read], None]) -> None:
        signs = threading.Thread(target=self._give_signs_of_life, name="tidemill-export")
        signs.start()
        try:
            write(self._read)
        finally:
            self._ended.set()
            signs.join()
        self._tell(_DONE)

    def _read(self, name: str) -> torch.Tensor:
        with self._lock:
            try:
                self._tell(name)
                wholes = [_whole(self._state, self._ranks, part) for part in self._state.parts(name)]
            except BaseException:
                self._ended.set()  # The others no longer wait for a sign of life.
                raise
        return self._state.assemble(name, wholes)

    def _give_signs_of_life(self) -> None:
        while not self._ended.wait(self._ranks.timeout / _SIGNS_OF_LIFE_PER_TIMEOUT):
            with self._lock:
                if self._ended.is_set():
                    return
                try:
                    self._tell(_BUSY)
                except Error as error:
                    self._failure = error
                    return

    def _tell(self, message: str | bool) -> None:
        if self._failure:
            raise self._failure
        self._ranks.each(message)
