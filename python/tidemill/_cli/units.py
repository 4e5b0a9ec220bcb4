"""Sizes, counts and durations as people write them. The parsers raise ValueError with what they expected."""

import math
import re

_SIZES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_DURATIONS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z]*)")


def _parse(text: str, units: dict[str, int], example: str) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {example}, found {text!r}")
    value = float(match[1]) * units[match[2]]
    if value >= 2**62:
        raise ValueError(f"{text} is too large")
    return value


def parse_size(text: str) -> int:
    return round(_parse(text, _SIZES, "a size such as 512MiB, 80GB or 1.5TiB"))


def parse_speed(text: str) -> float:
    """Bytes a second. The unit is required, because a bare 5 is never meant as five bytes."""
    units = {unit: factor for unit, factor in _SIZES.items() if unit}
    speed = _parse(text.strip().removesuffix("/s"), units, "a speed such as 5GiB/s")
    if speed == 0:
        raise ValueError("a speed must be above zero")
    return speed


def parse_count(text: str) -> int:
    return round(_parse(text, _COUNTS, "a count such as 135M or 70B"))


def parse_duration(text: str) -> float:
    seconds = _parse(text, _DURATIONS, "a time such as 90s, 30m or 2h")
    if seconds == 0:
        raise ValueError("a time must be above zero")
    return seconds


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def format_size(size: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(int(math.log2(max(size, 1))) // 10, len(units) - 1)
    return f"{_three_digits(size / 1024**power)} {units[power]}"


def format_speed(speed: float) -> str:
    return f"{format_size(speed)}/s"


def format_written(size: float) -> str:
    """In decimal units, as a drive's endurance is rated."""
    return f"{_three_digits(size / 1e12)} TB" if size >= 1e11 else f"{_three_digits(size / 1e9)} GB"


def format_count(count: float) -> str:
    units = ("", "K", "M", "B", "T")
    power = min(int(math.log10(max(count, 1))) // 3, len(units) - 1)
    return _three_digits(count / 1000**power) + units[power]


def format_duration(seconds: float) -> str:
    for unit, length, up_to in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172800)):
        if seconds < up_to:
            return f"{_three_digits(seconds / length)} {unit}" if seconds else "0 s"
    return f"{_three_digits(seconds / 86400)} days"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
