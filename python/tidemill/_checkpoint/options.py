"""The options of a save."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tidemill import _core
from tidemill._arguments import thread_count, whole_number, zstd_level


def warn_all(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def checked_options(given: Mapping[str, Any] | None, *own: str) -> dict[str, Any]:
    """A copy of an integration's `checkpoint_options`: those that say how to write, and its `own`."""
    known = sorted(("check_on_device", "codec", "lazy", "level", "staging_bytes", "threads", "timeout", *own))
    options = dict(given or {})
    if unknown := sorted(options.keys() - known):
        raise _core.Error(f"checkpoint_options has no {unknown[0]!r}; it has {', '.join(known)}")
    return options


@dataclass(frozen=True)
class Encoding:
    codec: str = "auto"
    level: int = 1
    staging_bytes: int | None = None
    threads: int | None = None
    check_on_device: bool = True

    def __post_init__(self) -> None:
        self.snapshotter()  # Refuses bad options now.

    def snapshotter(self, ranks_on_host: int = 1) -> _core.Snapshotter:
        if self.staging_bytes is None:
            staging = _core.default_staging_bytes(ranks_on_host)
        else:
            staging = whole_number("staging_bytes", self.staging_bytes, least=0)
        level, threads = zstd_level(self.level), thread_count(self.threads)
        return _core.Snapshotter(str(self.codec), level, staging, threads, bool(self.check_on_device))
