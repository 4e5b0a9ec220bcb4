"""Which checkpoints a Checkpointer keeps and in what form, and the background work that rewrites them."""

import atexit
import os
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tidemill import _core
from tidemill._arguments import thread_count, whole_number, zstd_level
from tidemill._checkpoint.options import Encoding
from tidemill._core import Error
from tidemill._state import thinning


@dataclass(frozen=True)
class Keeping:
    """A count of 0 turns its policy off, so with `keep` at 0 all stay."""

    keep: int
    every: int
    best: int
    highest: bool
    weights: int
    differences: bool

    @staticmethod
    def checked(
        keep: Any, every: Any, keep_best: Any, best: Any, weights: Any, differences: Any
    ) -> "Keeping":
        def count(name: str, value: Any, least: int) -> int:
            return 0 if value is None else whole_number(name, value, least=least)

        if not isinstance(best, str) or best not in ("min", "max"):
            raise Error(f'best must be "min" or "max", not {best!r}')
        if not isinstance(differences, bool):
            raise Error(f"differences must be True or False, not {differences!r}")
        keeping = Keeping(
            count("keep", keep, 1),
            count("keep_every", every, 1),
            count("keep_best", keep_best, 0),
            best == "max",
            count("keep_weights", weights, 0),
            differences,
        )
        if keeping.weights and not keeping.keep:
            raise Error("keep_weights thins the checkpoints that `keep` would delete, so give keep too")
        return keeping

    def retention(self) -> _core.Retention:
        return _core.Retention(
            self.keep, self.every, keep_best=self.best, highest=self.highest, keep_weights=self.weights
        )


def checked_metric(metric: Any) -> float | None:
    """Also takes a tensor or an array that holds one number."""
    if metric is None:
        return None
    try:
        if isinstance(metric, str | bytes | bool):
            raise TypeError
        return float(metric.item() if hasattr(metric, "item") else metric)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Error(f"metric must be one real number, not {metric!r:.80}") from None


class Upkeep:
    """Rewrites older checkpoints between saves. What it has not done when it stops, a later save takes up."""

    def __init__(
        self, folder: _core.Folder, keeping: Keeping, encoding: Encoding, rank: int, timeout: float
    ) -> None:
        # With three checkpoints, the one difference is pruned before its base becomes another.
        chains_grow = not keeping.keep or bool(keeping.every) or keeping.keep + keeping.weights > 3
        self.rewriter = _core.Rewriter(
            folder,
            keeping.differences,
            chains_grow,
            thinning.droppable if keeping.weights else None,
            str(encoding.codec),
            zstd_level(encoding.level),
            thread_count(encoding.threads),
            rank,
            timeout,
        )
        self._process = os.getpid()
        _alive.add(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if os.getpid() != self._process:
            yield
            return
        with closing(self.rewriter.pause()):
            yield

    def is_idle_within(self, seconds: float) -> bool:
        return os.getpid() != self._process or self.rewriter.wait_for(seconds)

    def stop(self) -> None:
        if os.getpid() == self._process:
            self.rewriter.stop()


_alive: weakref.WeakSet[Upkeep] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Python must not shut down under a thread that calls it."""
    for upkeep in tuple(_alive):
        upkeep.stop()
