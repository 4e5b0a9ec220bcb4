"""Signals that ask training to stop, noted instead of acted on, so that it can stop between two steps."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch.utils.data._utils import signal_handling

from tidemill import _core
from tidemill._checkpoint.dynamo import untraced
from tidemill._core import Error

_ECHO_SECONDS = 0.5


class StopSignals:
    """Collects signals in `received` until `close`. A second Ctrl-C kills, which is safe at any moment."""

    def __init__(self, numbers: Iterable[int], announce: Callable[[int], None] | None = None) -> None:
        self.received: list[int] = []
        self._announce, self._first = announce, 0.0
        self._process = os.getpid()
        self._handlers: list[_Handler] = []
        for number in dict.fromkeys(_checked(numbers)):
            self._handlers.append(_Handler(self, number))

    def close(self) -> None:
        handlers, self._handlers = self._handlers, []
        for handler in handlers:
            handler.remove()

    def _note(self, number: int) -> None:
        if not self.received:
            self._first = time.monotonic()
            if self._announce:
                self._announce(number)
        # Wrappers such as `timeout` pass on a Ctrl-C that this process has just had from the terminal.
        elif number == signal.SIGINT and time.monotonic() - self._first > _ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.received.append(number)


class _Handler:
    """One of a chain, if several StopSignals want the same signal. It stands aside once its own is closed or
    dropped, and in a forked child."""

    def __init__(self, owner: StopSignals, number: int) -> None:
        self._owner, self._number = weakref.ref(owner), number
        self._before: Any = signal.getsignal(number)
        signal.signal(number, self)

    def _listener(self) -> StopSignals | None:
        owner = self._owner()
        return owner if owner and self in owner._handlers and owner._process == os.getpid() else None

    def _is_the_parents(self) -> bool:
        owner = self._owner()
        if owner and self in owner._handlers and owner._process == os.getppid():
            return True
        return isinstance(self._before, _Handler) and self._before._is_the_parents()

    def _chain(self) -> tuple[list[StopSignals], Any]:
        """Those who listen, and the handler from before the first of them."""
        listeners, before = (
            self._before._chain() if isinstance(self._before, _Handler) else ([], self._before)
        )
        return [*listeners, *filter(None, [self._listener()])], before

    @untraced
    def __call__(self, number: int, frame: FrameType | None) -> None:
        listeners, before = self._chain()
        for listener in listeners:
            listener._note(number)
        if listeners:
            return
        if callable(before):
            before(number, frame)
        else:
            signal.signal(number, before or signal.SIG_DFL)
            signal.raise_signal(number)

    def remove(self) -> None:
        current = signal.getsignal(self._number)
        if isinstance(current, _Handler) and threading.current_thread() is threading.main_thread():
            listeners, before = current._chain()
            if not listeners:  # None is a handler from outside Python, which cannot be put back.
                signal.signal(self._number, before or signal.SIG_DFL)


def _spare_data_workers() -> None:
    """Runs in a forked child. A scheduler signals every process of a job, and a DataLoader raises as soon as
    one of its workers dies, which is before the loop can save. Only such a worker calls what is replaced."""
    handlers = map(signal.getsignal, signal.valid_signals())
    numbers = [each._number for each in handlers if isinstance(each, _Handler) and each._is_the_parents()]
    if not numbers:
        return
    module: Any = signal_handling
    set_handlers = module._set_worker_signal_handlers

    def set_ours_too() -> None:
        set_handlers()
        for number in numbers:
            signal.signal(number, lambda *_: None)  # Programs that the worker runs would inherit SIG_IGN.
        if signal.SIGTERM in numbers:
            _core.heed_termination_from_parent_only()

    module._set_worker_signal_handlers = set_ours_too


os.register_at_fork(after_in_child=_spare_data_workers)


def _checked(numbers: Any) -> list[int]:
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    listed = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    if not all(isinstance(each, int) and each in catchable for each in listed):
        raise Error(
            f"stop_signals takes signals that can be caught, such as [signal.SIGTERM]; found {numbers!r}"
        )
    if listed and threading.current_thread() is not threading.main_thread():
        raise Error("only the main thread can handle stop_signals; make the Checkpointer there")
    return listed
