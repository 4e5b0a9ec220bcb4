"""Checks on the arguments that users give."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from tidemill._core import Error

AcceptedChanges: TypeAlias = bool | str | Iterable[str]

_LARGEST = 2**63 - 1


def whole_number(name: str, value: Any, *, least: int, most: int = _LARGEST) -> int:
    """Also takes numpy integers, and floats such as 2e9 that are whole."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
        bounds = f"of at least {least}" if most == _LARGEST else f"from {least} to {most}"
        raise Error(f"{name} must be a whole number {bounds}, not {value!r}")
    return number


def zstd_level(level: Any) -> int:
    return whole_number("level", level, least=-(2**17), most=22)


def thread_count(threads: Any) -> int:
    """0, for None, leaves the choice to the core."""
    return 0 if threads is None else whole_number("threads", threads, least=1, most=4096)


def accepted_changes(value: Any) -> bool | tuple[str, ...]:
    """`accept_changes=`, as all, none, or the names of settings."""
    if isinstance(value, bool):
        return value
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise Error(f"accept_changes must be True, False or the names of settings, not {value!r}")
    return names
