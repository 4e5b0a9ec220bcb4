"""A queue of background saves, and what becomes of their failures."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_pre_hook

from tidemill import _core, _gpu
from tidemill._checkpoint import hooks, pending, sharing
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.request import Prepared
from tidemill._core import Error
from tidemill._state import optimizers
from tidemill._state.flatten import Flattened

register_optimizer_step_pre_hook(hooks.before_step)


class Saver:
    def __init__(self, encoding: Encoding, lazy: bool, ranks: Ranks, *, extended: bool = False) -> None:
        """`extended` is as for `Flattened`."""
        self._encoding, self._lazy, self._ranks, self._extended = encoding, lazy, ranks, extended
        self._snapshotter: _core.Snapshotter | None = None
        self._process = os.getpid()
        self._pending: list[SaveHandle] = []
        self._discarded: Error | None = None

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def save(self, state: object, sink: Callable[[], _core.Sink], place: str, what: str) -> SaveHandle:
        if self.forked:
            raise Error(f"cannot save {what} from a forked process; make a new Checkpointer in it")
        start = time.perf_counter()
        for earlier in self._pending[: 1 - _core.Snapshotter.MOST_PENDING]:
            earlier._join()
        if self._ranks.alone:
            self.collect()
            return self._start(state, sink, place, what, start)
        # Ranks learn of a failure at different moments, so raising one must not skip this save.
        ended = [handle for handle in self._pending if handle.done()]
        if any(isinstance(handle._failure(), _core.Discarded) for handle in ended):
            self._lazy = False
        handle = self._start(state, sink, place, what, start)
        self.collect(len(ended))
        return handle

    def _start(
        self, state: object, sink: Callable[[], _core.Sink], place: str, what: str, start: float
    ) -> SaveHandle:
        started: list[_core.Save] = []
        try:
            flat = Flattened(state, self._ranks.size, extended=self._extended)
            if self._ranks.size > 1:
                sharing.share_out(flat, self._ranks)
            owned = optimizers.owned_storages(flat.optimizers) if self._lazy else None
            prepared = Prepared(flat.text, flat.leaves, owned=owned)
            setup_seconds = time.perf_counter() - start
            prepared.start(self._engine(), sink(), started, eager=not self._lazy)
        except Exception as error:
            if not self._ranks.alone and not started:
                failed = self._engine().save_failure(str(error), sink())
                self._track(SaveHandle(failed, place, what, 0))._reported = True
            raise
        finally:
            if started:
                handle = self._track(SaveHandle(started[0], place, what, setup_seconds))
        main = threading.main_thread()
        if threading.current_thread() is main and not main.is_alive():
            # This is an exit handler, and ours may have run already.
            pending.settle_at_exit()
        return handle

    def _track(self, handle: SaveHandle) -> SaveHandle:
        self._pending.append(handle)
        pending.track(self)
        return handle

    def _engine(self) -> _core.Snapshotter:
        # Made at the first save, when the model is in memory and what is left can be measured.
        if self._snapshotter is None:
            self._snapshotter = self._encoding.snapshotter()
        return self._snapshotter

    def collect(self, most: int = sys.maxsize) -> None:
        """Looks at the saves that have ended, and raises the first failure that nobody has seen."""
        for handle in self._pending[:most]:
            if not handle.done():
                break
            self._pending.remove(handle)
            warn_all(handle._save.take_warnings())
            failure = handle._failure()
            if isinstance(failure, _core.Discarded):
                self._lazy, self._discarded = False, failure
                warnings.warn(
                    f"{failure}. Later saves copy the whole state before they return.", stacklevel=5
                )
            elif failure is None:
                self._discarded = None
            elif not handle._reported:
                raise failure
        _gpu.warn(self._snapshotter.take_warnings() if self._snapshotter else ())
        if not self._pending and self._discarded is None:
            pending.unsettled.discard(self)

    def settled(self) -> bool:
        """Whether nothing is left to fence, to wait for, or to report at exit."""
        if self.forked:
            return True
        handles = tuple(self._pending)
        return self._discarded is None and all(
            handle.done() and (handle._reported or handle._failure() is None) for handle in handles
        )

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
        self.join()
        try:
            self.collect()
            if self._discarded is not None:
                raise self._discarded
        finally:
            self._pending.clear()
            self._snapshotter = self._discarded = None
            pending.unsettled.discard(self)

    def fence(self) -> None:
        for handle in () if self.forked else tuple(self._pending):
            handle._save.fence()
