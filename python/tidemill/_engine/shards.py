"""How the host state is divided among ranks: each parameter by its rows, as `torch.chunk` divides it.

Every rank reserves room for as many rows as the first holds, so a block has the same layout on all of them,
and the room that a rank does not fill stays zero. On the device a block is `size` times as large. There a
parameter is whole, and starts at `size` times its offset on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Shards:
    """One rank's view. A scalar counts as one row, and a packed (quantised) part has a row for each byte."""

    rank: int = 0
    size: int = 1

    def reserved(self, shape: Sequence[int]) -> list[int]:
        """The shape that every rank makes room for."""
        return [-(-shape[0] // self.size), *shape[1:]] if shape else []

    def rows(self, shape: Sequence[int]) -> range:
        """Those that this rank holds. The last ranks may hold fewer than the others, or none."""
        total = shape[0] if shape else 1
        each = -(-total // self.size)
        return range(min(self.rank * each, total), min((self.rank + 1) * each, total))

    def held(self, shape: Sequence[int]) -> list[int]:
        """The shape of this rank's rows. A scalar keeps its shape on the rank that has it."""
        count = len(self.rows(shape))
        return [count, *shape[1:]] if shape or not count else []

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's rows, as a view."""
        rows = self.rows(whole.shape)
        return torch.atleast_1d(whole)[rows.start : rows.stop].reshape(self.held(whole.shape))

    def on_device(self, host_offset: int) -> int:
        return self.size * host_offset
