"""NCCL as the transport. Its waits are on the GPU, where only aborting the communicator ends them."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tidemill._engine.transport import DeviceTransport

_POLL_SECONDS = 0.05
# PyTorch reads it when a group is made. Its default ends the process, and its other choices abort the
# communicator without telling us, which would leave rubbish in the buffers.
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# With it, the host would wait inside each collective, before our watchdog knows of that one.
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
# PyTorch's own watchdog must never be the first to time out.
_NEVER = timedelta(days=10)


class Watchdog:
    """Aborts `backend` if it reports an error, or if collectives wait and none ends for `timeout` seconds."""

    def __init__(self, backend: Any, timeout: float) -> None:
        self._backend, self._timeout = backend, timeout
        self._waiting: deque[Callable[[], bool]] = deque()
        self._stopped = threading.Event()
        self._aborting = threading.Lock()
        self._failure: str | None = None
        threading.Thread(target=self._watch, name="tidemill-nccl-watchdog", daemon=True).start()

    def expect(self, has_ended: Callable[[], bool]) -> None:
        self._waiting.append(has_ended)

    def failure(self) -> str | None:
        """It is known before any collective ends because of it."""
        if (
            not (self._failure or self._stopped.is_set())
            and (kind := self._backend.get_error().name) != "SUCCESS"
        ):
            self._failure = f"NCCL reported {kind}"
        return self._failure

    def abort(self) -> None:
        with self._aborting:
            if not self._stopped.is_set():
                self._stopped.set()
                self._backend.abort()

    def _watch(self) -> None:
        progress = time.monotonic()
        try:
            while not self._stopped.wait(_POLL_SECONDS) and not self.failure():
                while self._waiting and self._waiting[0]():
                    self._waiting.popleft()
                    progress = time.monotonic()
                if not self._waiting:
                    progress = time.monotonic()
                elif time.monotonic() - progress > self._timeout:
                    self._failure = "a collective did not end"
        except RuntimeError as error:
            self._failure = str(error)
        self.abort()


class NcclTransport(DeviceTransport):
    _watchdog: Watchdog | None = None

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.abort()
        self._watchdog = None
        super().close()

    def check(self) -> None:
        self.failure = self.failure or (self._watchdog.failure() if self._watchdog else None)
        super().check()

    def _connect(self, store: dist.Store) -> None:
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout, options.group_name = _NEVER, "tidemill"
        # Later releases have another class under this name, which connects when it is given its device.
        kind: Any = dist.ProcessGroupNCCL
        device = [self.device] if kind is getattr(dist, "ProcessGroupNCCL2", None) else []
        with torch.cuda.device(self.device):
            with _environment(_ERROR_HANDLING, "0"), _environment(_BLOCKING_WAIT, "0"):
                self.backend = kind(store, self.rank, self.size, options, *device)
            self._watchdog = Watchdog(self.backend, self.timeout)
            weakref.finalize(self, self._watchdog.abort)
            # NCCL connects, and takes its memory, at the first collective of each kind.
            each, one = (torch.zeros(count, device=self.device) for count in (self.size, 1))
            self.backend._allgather_base(each, one).wait()
            self.backend._reduce_scatter_base(one, each, dist.ReduceScatterOptions()).wait()
            self._watch().synchronize()

    @contextmanager
    def _on(self, stream: int) -> Iterator[None]:
        with super()._on(stream):
            try:
                yield
            finally:
                self._watch()

    def _watch(self) -> torch.cuda.Event:
        """Watches what has been queued on the current stream."""
        assert self._watchdog
        event = torch.cuda.current_stream().record_event()
        self._watchdog.expect(partial(_has_passed, event, self.device))
        return event  # type: ignore[no-any-return]


def _has_passed(event: torch.cuda.Event, device: torch.device) -> bool:
    with torch.cuda.device(device):  # Or the watchdog's thread would take memory on the first GPU.
        return bool(event.query())


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
