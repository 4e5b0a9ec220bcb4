"""Saves in flight: handles, the fence before every optimizer step, failures, and the process's exit."""

import atexit
import inspect
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tidemill import _core, _gpu
from tidemill._checkpoint.options import Encoding
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.request import Prepared
from tidemill._core import Error
from tidemill._state import optimizers


@dataclass(frozen=True)
class SaveStats:
    """One save on this rank. The last two fields are 0 until it is durable."""

    raw_bytes: int
    stall_seconds: float
    stored_bytes: int
    durable_seconds: float

    @property
    def ratio(self) -> float:
        return self.raw_bytes / self.stored_bytes if self.stored_bytes else 0.0


class SaveHandle:
    def __init__(self, save: _core.Save, place: str, what: str, setup_seconds: float) -> None:
        self._save = save
        self._place = place
        self._what = what
        self._setup_seconds = setup_seconds
        self._reported = False

    def done(self) -> bool:
        """Whether the save has ended, well or not."""
        return self._save.wait_for(0)

    def wait(self) -> str:
        """Returns the path once it is durable, or raises the reason why it will not be."""
        self._join()
        if failure := self._failure():
            self._reported = True
            raise failure
        return self._save.result()

    @property
    def stats(self) -> SaveStats:
        stats = self._save.stats()
        durable = stats.durable_seconds and stats.durable_seconds + self._setup_seconds
        return SaveStats(
            stats.raw_bytes, stats.stall_seconds + self._setup_seconds, stats.stored_bytes, durable
        )

    def _join(self) -> None:
        while not self._save.wait_for(0.1):  # Short waits let Ctrl-C through.
            pass

    def _failure(self) -> Error | None:
        try:
            self._save.result()
        except Exception as error:
            kind = _core.Discarded if isinstance(error, _core.Discarded) else Error
            return kind(f"{self._what} was not saved: {error}")
        return None


class Saver:
    """A queue of background saves. `_unsettled` keeps it alive until every outcome has been seen."""

    def __init__(self, encoding: Encoding, *, lazy: bool = True, ranks: Ranks | None = None) -> None:
        encoding.snapshotter()  # Refuses bad options now.
        self._encoding = encoding
        self._snapshotter: _core.Snapshotter | None = None
        self._lazy = lazy
        self._ranks = ranks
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
        if self._ranks is None:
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
            prepared = Prepared(state, self._ranks, lazy=self._lazy)
            setup_seconds = time.perf_counter() - start
            prepared.start(self._engine(), sink(), started, eager=not self._lazy)
        except Exception as error:
            if self._ranks is not None and not started:
                failed = self._engine().save_failure(str(error), sink())
                self._track(SaveHandle(failed, place, what, 0))._reported = True
            raise
        finally:
            if started:
                handle = self._track(SaveHandle(started[0], place, what, setup_seconds))
        main = threading.main_thread()
        if threading.current_thread() is main and not main.is_alive():
            # This is an exit handler, and ours may have run already.
            _settle_at_exit()
        return handle

    def _track(self, handle: SaveHandle) -> SaveHandle:
        self._pending.append(handle)
        _forget_settled()
        _unsettled.add(self)
        _guard_exit()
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
            failure = handle._failure()
            if isinstance(failure, _core.Discarded):
                self._lazy, self._discarded = False, failure
                warnings.warn(
                    f"{failure}. Later saves copy the whole state before they return.", stacklevel=4
                )
            elif failure is None:
                self._discarded = None
            elif not handle._reported:
                raise failure
        _gpu.warn(self._snapshotter.take_warnings() if self._snapshotter else ())
        if not self._pending and self._discarded is None:
            _unsettled.discard(self)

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
            if (
                place is None
                or f"{place}/".startswith(f"{handle._place}/")
                or handle._place.startswith(f"{place}/")
            ):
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
            _unsettled.discard(self)

    def fence(self) -> None:
        for handle in () if self.forked else tuple(self._pending):
            handle._save.fence()


_unsettled: set[Saver] = set()
_guarded: set[int] = set()


def _forget_settled() -> None:
    """Lets a Checkpointer that was dropped without `close` give up its staging memory."""
    _unsettled.difference_update([saver for saver in tuple(_unsettled) if saver.settled()])


def fence_all() -> None:
    if _unsettled:
        _fence_each()


@torch._disable_dynamo  # torch.compile(optimizer.step) traces through the hook.
def _fence_each() -> None:
    _forget_settled()
    for saver in tuple(_unsettled):
        saver.fence()


def join_all(place: str | None = None) -> None:
    """Lets a read see every save that this process has begun."""
    for saver in tuple(_unsettled):
        saver.join(place)


def _takes_closure(kind: type[Optimizer]) -> bool:
    return list(inspect.signature(kind.step).parameters)[1:2] == ["closure"]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not torch.compiler.is_compiling():
        optimizers.stepped.add(optimizer)
    closure = args[1] if len(args) > 1 and _takes_closure(type(optimizer)) else kwargs.get("closure")
    # PyTorch's own optimizers write nothing before they call the closure, which runs forward and backward.
    if not callable(closure) or not type(optimizer).step.__module__.startswith("torch.optim."):
        fence_all()
    if not callable(closure):
        return None

    def fenced(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        fence_all()
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": fenced}
    return (args[0], fenced, *args[2:]), kwargs


def _settle_all() -> bool:
    """Closes every queue, and tells whether all was well."""
    well = True
    for saver in tuple(_unsettled):
        try:
            saver.close()
        except Exception as error:
            print(f"tidemill: {error}", file=sys.stderr, flush=True)
            well = False
        except BaseException:
            # Python must not shut down under the threads that are still saving.
            print("tidemill: interrupted before a checkpoint was saved", file=sys.stderr, flush=True)
            _exit_now()
    return well


def _settle_at_exit() -> None:
    # An exception in an exit handler would leave the exit status at 0.
    if not _settle_all() and not _core.fail_at_exit():
        _exit_now()


def _exit_now() -> NoReturn:
    sys.stdout.flush()
    os._exit(1)


def _guard_exit() -> None:
    if os.getpid() in _guarded:
        return
    _guarded.add(os.getpid())
    atexit.register(_settle_at_exit)
    if threading.main_thread().is_alive():
        # Runs before concurrent.futures shuts down, which the clients of object stores rely on.
        threading._register_atexit(join_all)  # type: ignore[attr-defined]
    if multiprocessing.parent_process() is not None:
        # A child of multiprocessing may leave by os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, lambda: _settle_all() or _exit_now(), exitpriority=100)


register_optimizer_step_pre_hook(_before_step)
