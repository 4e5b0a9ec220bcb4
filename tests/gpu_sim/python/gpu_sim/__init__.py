"""The simulated GPU's counters and settings, for tests. tests/gpu_sim/README.md lists both."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypedDict, Unpack

from gpu_sim.library import is_active, library

__all__ = ["Settings", "configured", "counts", "environment", "is_active", "reset"]


class Settings(TypedDict, total=False):
    gpu: str
    multiprocessors: int
    devices: int
    memory_bytes: int
    driver_version: int
    driver_pin_limit: int
    runtime_pin_limit: int
    eager: bool
    corrupt_kernel: str
    failing_kernel: str


def counts() -> Counter[str]:
    """Every figure of this process since the last `reset`. One that is missing reads as zero."""
    lines = map(str.split, library().gpu_sim_report().decode().splitlines())
    return Counter({name: int(value) for name, value in lines})


def reset() -> None:
    """Zeroes the totals. Levels such as `pinned_bytes` stay, and their peaks start again from them."""
    library().gpu_sim_reset()


def environment(**settings: Unpack[Settings]) -> dict[str, str]:
    """The environment variables that give a child process these settings."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(
            f"no setting is called {min(unknown)}; there are {', '.join(Settings.__annotations__)}"
        )
    return {
        f"GPU_SIM_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
        for name, value in settings.items()
    }


@contextlib.contextmanager
def configured(**settings: Unpack[Settings]) -> Iterator[None]:
    """Changes settings inside a `with` block, for this process and for those that it starts there.

    PyTorch and tidemill remember what they have learnt about a GPU, so test another model, driver or number
    of devices in a new process.
    """
    variables = environment(**settings)
    before = {name: os.environ.get(name) for name in variables}
    _apply(variables)
    try:
        yield
    finally:
        _apply(before)


def _apply(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    library().gpu_sim_read_settings()
