"""Whether a launcher has started this command several times over. It reads only the environment."""

import os
from typing import NamedTuple

from tidemill._cli.flags import UsageError

# How torchrun, Slurm's srun, Open MPI and MPICH say how many processes they started.
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# Their copies would all write one output.
_WRITERS = ("pack", "unpack", "export", "convert")


class Launch(NamedTuple):
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def _count(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _by_torchrun() -> bool:
    """Schedulers set RANK and WORLD_SIZE too, in jobs whose other processes may never come."""
    return "TORCHELASTIC_RUN_ID" in os.environ and _count("WORLD_SIZE") > 1


def of_train() -> Launch:
    if _by_torchrun():
        return Launch(_count("WORLD_SIZE"), _count("LOCAL_RANK"), _count("LOCAL_WORLD_SIZE") or 1)
    for name in _RANK_COUNTS:
        if (ranks := _count(name)) > 1:
            raise UsageError(
                f"without torchrun, tidemill train is one process, but was started as one of {ranks} ranks "
                f"({name}={ranks}); start it without a launcher, or once on each host as "
                "`torchrun ... -m tidemill train`"
            )
    return Launch()


def refuse_copies(command: str) -> None:
    """torchrun gives each rank a session of its own. A command that one rank's script runs is not a copy."""
    if command in _WRITERS and _by_torchrun() and os.getsid(0) == os.getpid():
        raise UsageError(
            f"tidemill {command} is one process, but torchrun has started it {_count('WORLD_SIZE')} times; "
            "run it without torchrun"
        )
