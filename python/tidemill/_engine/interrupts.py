"""Holds Ctrl-C back to where it leaves the ranks in step: between two layers, or before an exchange."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self) -> None:
        self._pending = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """A second Ctrl-C is raised at once. A handler of the caller's own is left alone."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self.check()

    def check(self) -> None:
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    def _note(self, _number: int, _frame: object) -> None:
        self.check()
        self._pending = True
