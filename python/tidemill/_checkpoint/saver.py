"""A queue of background saves, and what becomes of their failures. Any thread may use it."""

import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable

from tidemill import _core, _gpu
from tidemill._checkpoint import hooks, pending, sharing, steps  # noqa: F401 (hooks installs itself)
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.probation import Probation
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.request import Prepared
from tidemill._core import Error
from tidemill._state import optimizers, stale, tree
from tidemill._state.flatten import Flattened


class Saver:
    def __init__(self, encoding: Encoding, lazy: bool, ranks: Ranks) -> None:
        self._encoding, self._lazy, self._ranks = encoding, lazy, ranks
        self._process = os.getpid()
        # Guards what follows. A signal handler may take it again.
        self.lock = threading.RLock()
        self._snapshots = stale.Saving(calls=4)
        self._snapshotter: _core.Snapshotter | None = None
        self._probation = Probation()
        self._on_trial: SaveHandle | None = None
        self._pending: list[SaveHandle] = []
        self.newest: SaveHandle | None = None  # Also when `save` has raised an earlier one's failure.
        self._starting = 0
        self._discarded: Error | None = None

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def refuse_forked(self, what: str) -> None:
        if self.forked:
            raise Error(f"cannot save {what} from a forked process; make a new Checkpointer in it")

    def save(
        self, state: object, sink: Callable[[], _core.Sink], place: str, what: str, *, lazy: bool = True
    ) -> SaveHandle:
        """Starts this save before it raises an earlier one's failure."""
        self.refuse_forked(what)
        start = time.perf_counter()
        with self.lock:
            for earlier in self._pending[: 1 - _core.Snapshotter.MOST_PENDING]:
                earlier._join()
            ended = [handle for handle in self._pending if handle.done()]
            if any(isinstance(handle._failure(), _core.Discarded) for handle in ended):
                self._lazy = False
            self._starting += 1
            try:
                pending.track(self)  # From here on, a step on another thread waits at its fence.
                handle = self._start(state, sink, place, what, start, lazy and self._lazy)
            finally:
                self._starting -= 1
            main = threading.main_thread()
            if threading.current_thread() is main and not main.is_alive():
                # This is an exit handler, and ours may have run already.
                pending.settle_at_exit()
            self.collect(len(ended))
        return handle

    @tree.collector_paused()
    def _start(
        self, state: object, sink: Callable[[], _core.Sink], place: str, what: str, start: float, lazy: bool
    ) -> SaveHandle:
        started: list[_core.Save] = []
        try:
            stepping = steps.unfinished()
            with self._snapshots.up_to_date(state):
                flat = Flattened(state, self._ranks.size)
            # What is left of the step has no fence before it.
            lazy &= not steps.includes(flat, stepping, what)
            if self._ranks.size > 1:
                sharing.share_out(flat, self._ranks)
            owned = optimizers.storages(optimizers.owned(flat.optimizers)) if lazy else None
            prepared = Prepared(flat.text, flat.leaves, owned=owned)
            if on_trial := not self._probation.cleared(prepared.lazy.values()):
                prepared.request.make_eager()
            setup_seconds = time.perf_counter() - start
            prepared.start(self._engine(), sink(), started, eager=not lazy)
        except Exception as error:
            if not self._ranks.alone and not started:
                failed = self._engine().save_failure(str(error), sink())
                self._track(SaveHandle(failed, place, what, 0, False))._reported = True
            raise
        finally:
            if started:
                handle = self._track(
                    SaveHandle(started[0], place, what, setup_seconds, lazy and not on_trial)
                )
        if on_trial and self._on_trial is None:
            start = time.perf_counter()
            self._probation.begin(prepared.lazy, flat.optimizers, self._engine())
            self._on_trial, handle._probation_seconds = handle, time.perf_counter() - start
            pending.on_probation.add(self)
        return handle

    def _track(self, handle: SaveHandle) -> SaveHandle:
        self._pending.append(handle)
        self.newest = handle
        pending.track(self)
        return handle

    def _engine(self) -> _core.Snapshotter:
        # Made at the first save, when the model is in memory and what is left can be measured.
        if self._snapshotter is None:
            self._snapshotter = self._encoding.snapshotter(self._ranks.on_this_host)
        return self._snapshotter

    def collect(self, most: int = sys.maxsize) -> None:
        """Looks at the saves that have ended, and raises the first failure that nobody has seen."""
        with self.lock:
            for handle in self._pending[:most]:
                if not handle.done():
                    break
                self._pending = [each for each in self._pending if each is not handle]
                self._report(handle)
            _gpu.warn(self._snapshotter.take_warnings() if self._snapshotter else ())
            if not self._pending and not self._starting and self._discarded is None:
                pending.unsettled.discard(self)

    def _report(self, handle: SaveHandle) -> None:
        warn_all(handle._save.take_warnings())
        failure = handle._failure()
        if isinstance(failure, _core.Discarded):
            self._lazy, self._discarded = False, failure
            warnings.warn(f"{failure}. Later saves copy the whole state before they return.", stacklevel=5)
        elif failure is None:
            self._discarded = None
        elif not handle._reported:
            raise failure

    def forget_if_settled(self) -> None:
        """Leaves `pending.unsettled` if nothing is left to fence, to wait for, or to report at exit."""
        if self.forked:
            pending.unsettled.discard(self)
        elif self.lock.acquire(blocking=False):
            try:
                seen = (each.done() and (each._reported or not each._failure()) for each in self._pending)
                if not self._starting and self._discarded is None and all(seen):
                    pending.unsettled.discard(self)
            finally:
                self.lock.release()

    def join(self, place: str | None = None) -> None:
        """Waits for the saves (to `place`, or inside it), and leaves their failures for `collect`."""
        for handle in () if self.forked else tuple(self._pending):
            shorter, longer = sorted((f"{place}/", f"{handle._place}/"), key=len)
            if place is None or longer.startswith(shorter):
                handle._join()

    def wait(self) -> None:
        if not self.forked:
            self.join()
            self.collect()

    def close(self) -> None:
        """Waits, frees the staging pool, and raises if the last state given to `save` is not stored."""
        if self.forked:
            return
        with self.lock:
            self.join()
            try:
                self.collect()
                if self._discarded is not None:
                    raise self._discarded
            finally:
                self._end_trial(loop=False)
                self._pending = []
                self._snapshotter = self._discarded = self.newest = None
                pending.unsettled.discard(self)

    def fence(self, loop: bool) -> None:
        if self.forked:
            return
        with self.lock:
            for handle in self._pending:
                handle._save.fence()
            self._end_trial(loop)

    def _end_trial(self, loop: bool) -> None:
        """Only the loop's own fence shows what the loop does."""
        handle, self._on_trial = self._on_trial, None
        pending.on_probation.discard(self)
        if handle is None or not loop:
            return self._probation.abandon()
        start = time.perf_counter()
        if written := self._probation.conclude(self._engine()):
            self._lazy = False
            logging.getLogger("tidemill").warning(
                "tidemill: %r was written to between a save and the next optimizer step. No checkpoint is "
                "affected, but each save now copies the whole state before it returns. To keep saves lazy, "
                "call fence() before that write.",
                written,
            )
        handle._probation_seconds += time.perf_counter() - start
