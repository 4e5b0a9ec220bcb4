"""What one rank may use of a host that it shares with other ranks."""

import os
import socket
from pathlib import Path
from typing import NamedTuple, Self

from tidemill import _core
from tidemill._checkpoint.ranks import Ranks


class Host(NamedTuple):
    ranks: int
    # What is free, and what the ranks hold already.
    memory: int
    # What the largest of them holds.
    resident: int
    # This rank's share.
    cores: int

    @classmethod
    def survey(cls, ranks: Ranks | None = None) -> Self:
        """Collective. All ranks look at the same moment, so none sees what another has taken since."""
        ranks = ranks or Ranks()
        ranks.each(None)
        name, cpus = socket.gethostname(), os.sched_getaffinity(0)
        mine = {"host": name, "free": _core.available_memory(), "held": _resident(), "cpus": sorted(cpus)}
        here = [each for each in ranks.each(mine) if each["host"] == name]
        held = [each["held"] for each in here]
        # Ranks that a launcher has pinned to cores of their own do not compete, but for a container's quota.
        rivals = sum(not cpus.isdisjoint(each["cpus"]) for each in here)
        cores = _core.available_cores()
        cores //= len(here) if cores < len(cpus) else rivals
        return cls(len(here), min(each["free"] for each in here) + sum(held), max(held), max(1, cores))


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
