"""The options of a save or a load."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from tidemill import _core
from tidemill._arguments import thread_count, whole_number, zstd_level
from tidemill._core import Error


def usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise Error(f"cannot load to the device {device!r}: {str(error).splitlines()[0]}") from error


def warn_all(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


@dataclass(frozen=True)
class Encoding:
    codec: str = "auto"
    level: int = 1
    staging_bytes: int | None = None
    threads: int | None = None
    check_on_device: bool = True

    def snapshotter(self) -> _core.Snapshotter:
        if self.staging_bytes is None:
            staging = _core.available_memory() // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        else:
            staging = whole_number("staging_bytes", self.staging_bytes, least=0)
        level, threads = zstd_level(self.level), thread_count(self.threads)
        return _core.Snapshotter(str(self.codec), level, staging, threads, bool(self.check_on_device))
