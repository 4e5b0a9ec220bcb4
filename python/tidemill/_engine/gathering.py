"""Puts the ranks' rows together again, a tensor at a time, in host memory.

Each function is part of a collective call, which tells the other ranks of any failure.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from tidemill._checkpoint.ranks import Ranks
from tidemill._engine.adapter import Read
from tidemill._engine.weights import HostWeights, Leaf, read
from tidemill._tensors import torch_dtype

# Rank 0 sends one of these, or the name of the weight that it wants.
_BUSY, _DONE = True, False


def write_on_first_rank(
    state: HostWeights, ranks: Ranks, write: Callable[[Read, Callable[[], object]], None]
) -> None:
    """Rank 0 calls `write` with a function that gives whole weights, and one that reports other progress.

    A call of either starts the others' timeout again. A failure anywhere is raised on all.
    """

    def values(name: str) -> torch.Tensor:
        ranks.each(name)
        return state.assemble(name, [_whole(state, ranks, part) for part in state.parts(name)])

    if ranks.size == 1:
        return write(state.values, lambda: None)
    if ranks.rank == 0:
        write(values, lambda: ranks.each(_BUSY))
        ranks.each(_DONE)
        return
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
