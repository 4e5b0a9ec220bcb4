"""How the ranks divide a step."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple


class Share(NamedTuple):
    """One rank's part of a step. Every rank divides the step in the same way, so none has to be told."""

    rank: int = 0
    ranks: int = 1
    # The router loss is of a micro-batch, so with it the ranks divide those that one process would make.
    whole_micro_batches: bool = False

    def of(self, work: Sequence[int]) -> list[int]:
        """The places of its items. Each, from the largest down, goes to the rank with the least so far."""
        loads, mine = [(0, rank) for rank in range(self.ranks)], []
        for place in sorted(range(len(work)), key=lambda place: -work[place]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + work[place], rank))
            mine += [place] * (rank == self.rank)
        return sorted(mine)

    def most(self, examples: int, rows: int) -> int:
        """No rank's part is more work than this many of the longest examples. A micro-batch has `rows`."""
        item = rows if self.whole_micro_batches else 1
        return min(examples, item * math.ceil(examples / (item * self.ranks)))
