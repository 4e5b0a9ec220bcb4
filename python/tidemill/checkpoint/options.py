"""Checks on the options that users give."""

import operator
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tidemill import _core
from tidemill._core import Error


def whole_number(name: str, value: Any, *, least: int, most: int = 2**63 - 1) -> int:
    """Also takes numpy integers, and floats such as 2e9 that are whole."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
        bounds = f"at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
        raise Error(f"{name} must be a whole number, {bounds}; found {value!r}")
    return number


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
        threads = 0 if self.threads is None else whole_number("threads", self.threads, least=1, most=1024)
        level = whole_number("level", self.level, least=-(2**17), most=22)
        return _core.Snapshotter(str(self.codec), level, staging, threads, bool(self.check_on_device))
