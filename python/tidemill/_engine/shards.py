"""How the host state is divided among ranks: each parameter by its rows, as `torch.chunk` divides it.

Every rank reserves room for as many rows as the first holds, so a block has the same layout on all of them,
and the room that a rank does not fill stays zero. On the device a block is `size` times as large. There a
parameter is whole, and starts at `size` times its offset on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from tidemill import _core
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import HostTensor

_RANK_FOLDER = "rank-"


@dataclass(frozen=True)
class Shards:
    """One rank's view. A scalar counts as one row, and a packed (quantised) part has a row for each byte."""

    rank: int = 0
    size: int = 1
    # The global ranks, if they are not simply the first `size`.
    members: tuple[int, ...] = ()

    @classmethod
    def of(cls, ranks: Ranks) -> Self:
        return cls(ranks.rank, ranks.size, () if ranks.alone else ranks.members)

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
        return (whole if whole.dim() else whole[None])[rows.start : rows.stop].reshape(self.held(whole.shape))

    def on_device(self, host_offset: int) -> int:
        return self.size * host_offset

    def handle(self, room: HostTensor, whole: Sequence[int]) -> HostTensor:
        """This rank's rows, given all the room that is reserved for them."""
        if self.size == 1:
            return room
        offset = [self.rows(whole).start, *[0] * (len(whole) - 1)] if whole else []
        return room.as_rows(self.held(whole), whole, offset, self.members or range(self.size))

    def folders(self, given: Sequence[str]) -> list[str]:
        """Where this rank offloads. A folder is locked by the one process that uses it."""
        return [str(Path(each, f"{_RANK_FOLDER}{self.rank}")) if self.size > 1 else each for each in given]


ALONE = Shards()


def clear_abandoned(folders: Sequence[str]) -> None:
    """Frees the space that killed runs have left, on however many ranks.

    All ranks must finish this before any makes its own file, which is unlocked for a moment.
    """
    for folder in map(Path, folders):
        for each in (folder, *folder.glob(f"{_RANK_FOLDER}*")):
            _core.clear_abandoned_state_files(str(each))
