"""The ranks of one Engine: what they tell each other, and how a failure on one becomes a failure on all.

A collective call is a series of exchanges. A rank that fails sends its error in place of its next message,
and the call ends there on every rank. So any work may fail, as long as the next thing that the others wait
for is an exchange. The pipeline sees to that for its own collectives.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist

from tidemill import _core
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error
from tidemill._engine.interrupts import Interrupts
from tidemill._engine.nccl import NcclTransport
from tidemill._engine.transport import DeviceTransport, HostTransport, Transport

T = TypeVar("T")

_MOST_NAMED = 4
_POLL_SECONDS = 0.02


class OutOfMemoryElsewhere(Error):
    """Other ranks ran out of device memory, and nothing else failed."""


OUT_OF_MEMORY = (torch.OutOfMemoryError, _core.OutOfDeviceMemory, OutOfMemoryElsewhere)


class _Message(NamedTuple):
    call: str
    steps: int
    torn: bool
    connected: bool
    value: Any
    equal: Mapping[str, Any]
    error: str | None
    out_of_memory: bool


class Peers(Ranks):
    """Without a group, or with a group of one, nothing here does anything."""

    def __init__(self, group: Any = None, timeout: float = 0) -> None:
        of_one = isinstance(group, dist.ProcessGroup) and group.size() == 1
        super().__init__(None if of_one else group, timeout)
        self._has_nccl = not self.alone and "cuda:nccl" in dist.get_backend_config(group)
        self.interrupts = Interrupts()
        self.transport: Transport | None = None
        self.optimizer: _core.HostOptimizer | None = None
        # Set by a streaming step, which updates as it goes.
        self.updating = False
        self._busy = threading.Lock()
        self._call, self._calls = "", 0
        # Whether the others expect another message in this call, and whether it has lost contact with them.
        self._expected, self._lost = False, False
        self._all_connected = False

    @classmethod
    def join(cls, group: Any, timeout: float, device: torch.device) -> Self:
        """The only use of `group` itself, which under NCCL takes the current device."""
        with (
            _all_present(group, timeout),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            return cls(group, timeout)

    def open_transport(self, device: torch.device, dtype: torch.dtype) -> None:
        """Follows an exchange."""
        if not self.alone:
            on_gpu = NcclTransport if self._has_nccl else DeviceTransport
            kind = HostTransport if device.type == "cpu" else on_gpu
            self.transport = kind(self.rank, self.size, self.timeout, device, dtype)
            self.connect()

    def connect(self) -> None:
        """Follows an exchange. Makes the transport's connection, unless every rank still has it."""
        if self.transport and not self._all_connected:
            self.transport.connect(dist.PrefixStore(f"data/{self._calls}/", self._saves.store))
            self._all_connected = True

    @contextmanager
    def call(self, name: str, *, hold_interrupts: bool = False) -> Iterator[None]:
        """Around each of the Engine's collective methods. It ends with an exchange, unless one was `last`."""
        if self.alone:
            yield
            return
        if not self._busy.acquire(blocking=False):
            raise Error(
                f"cannot {name} during {self._call}: on many ranks an Engine takes one call at a time"
            )
        try:
            self._call, self._calls, self.updating = name, self._calls + 1, False
            self._expected, self._lost = True, False
            self.begin()
            with self.interrupts.held() if hold_interrupts else nullcontext(), self.attempt():
                yield
                if self._expected:
                    self.each(None, last=True)
        finally:
            self._busy.release()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Tells the others of an error, at once. It raises one of OUT_OF_MEMORY on every rank or on none."""
        try:
            yield
        except BaseException as error:
            if self._expected:
                self._exchange(None, {}, error)
            raise

    def try_again(self) -> None:
        """For every rank, after an attempt has run out of memory."""
        self._expected = not (self.alone or self._lost)

    def renew(self) -> None:
        if not self._busy.locked():
            super().renew()
            self._expected, self._lost = not self.alone, False

    def together(self, action: Callable[[], T]) -> T:
        with self.attempt():
            result = action()
            self.each(None)
        return result

    def spread(self, tensor: torch.Tensor) -> None:
        self.each(None)
        super().spread(tensor)

    def each(self, mine: Any, *, equal: Mapping[str, Any] | None = None, last: bool = False) -> list[Any]:
        """Every rank's value, which JSON can hold. Raises if a rank has failed, or they differ in `equal`."""
        if self.alone:
            return [mine]
        self.interrupts.check()
        messages = self._exchange(mine, equal or {}, None)
        self._expected = not last
        return [message.value for message in messages]

    def confirm(self) -> None:
        """Follows the last exchange of a step that all will commit. The commit makes the state whole again.

        It returns only if every rank has come here. So a rank that fails to commit beside others is torn.
        """
        assert self.optimizer
        with self._losing():
            self.optimizer.tear()
            self._round.any(False)

    def _exchange(self, value: Any, equal: Mapping[str, Any], error: BaseException | None) -> list[_Message]:
        optimizer, transport = self.optimizer, self.transport
        self._expected = False
        mine = _Message(
            self._call,
            optimizer.steps if optimizer else 0,
            bool(optimizer and optimizer.torn and self.updating),
            bool(transport and transport.backend),
            value,
            equal,
            None if error is None else _describe(error),
            isinstance(error, OUT_OF_MEMORY),
        )
        with self._losing():
            if transport:
                transport.check()
            messages = [_Message(*each) for each in super().each(mine)]
        self._all_connected = all(each.connected for each in messages)
        failed = {rank: each for rank, each in enumerate(messages) if each.error}
        if failed and optimizer and any(each.torn for each in messages):
            optimizer.tear()
        if error is not None and not mine.out_of_memory:
            return messages
        if others := {rank: each for rank, each in failed.items() if not each.out_of_memory}:
            raise Error(_some([f"rank {rank}: {each.error}" for rank, each in others.items()]))
        if failed and error is None:
            raise OutOfMemoryElsewhere(f"rank {min(failed)}'s device")
        if not failed:
            _require_alike(messages)
        return messages

    @contextmanager
    def _losing(self) -> Iterator[None]:
        """After a failure here, nothing is known of the others. Closing the connections ends their waits."""
        try:
            yield
        except BaseException:
            self._lost = True
            if self.optimizer and self.updating:
                self.optimizer.tear()
            if self.transport:
                self.transport.close()
                self.transport.failure = None
            self._round.abandon()
            raise


@contextmanager
def _all_present(group: Any, timeout: float) -> Iterator[None]:
    """Waits in the store, since a collective on `group` has the group's timeout and cannot be taken back.

    The body must not end before every rank has entered it. A key that a killed job left only ends this early.
    """
    if not (dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
        yield
        return
    store = dist.distributed_c10d._get_process_group_store(group)
    keys = [f"tidemill/making/{rank}" for rank in range(group.size())]
    deadline = time.monotonic() + timeout
    try:
        try:
            store.set(keys[group.rank()], "1")
            while not store.check(keys):
                late = time.monotonic() > deadline
                if late and (absent := [f"rank {i}" for i, key in enumerate(keys) if not store.check([key])]):
                    raise Error(
                        f"cannot make the Engine: {_some(absent)} did not begin to within {timeout:g} s; "
                        "every rank of the group must make it, and a slow one needs a higher timeout"
                    )
                time.sleep(_POLL_SECONDS)
        except RuntimeError as error:
            raise Error(f"cannot make the Engine: another rank has died: {error}") from None
        yield
    finally:
        with suppress(RuntimeError):  # The store's host may be the one that died.
            store.delete_key(keys[group.rank()])


def _require_alike(messages: list[_Message]) -> None:
    first = messages[0]
    if rank := _first_unlike([each.call for each in messages]):
        raise Error(
            f"rank 0 was asked to {first.call} and rank {rank} to {messages[rank].call}; "
            "every rank must make the same calls in the same order"
        )
    if rank := _first_unlike([each.steps for each in messages]):
        raise Error(
            f"cannot {first.call}: rank 0 is at step {first.steps} and rank {rank} at step "
            f"{messages[rank].steps}; restore the same checkpoint on every rank"
        )
    lines = []
    for key in dict.fromkeys(key for each in messages for key in each.equal):
        values = [str(each.equal.get(key, "absent")) for each in messages]
        if rank := _first_unlike(values):
            lines.append(f"{key} is {_brief(values[0])} on rank 0 and {_brief(values[rank])} on rank {rank}")
    if lines:
        raise Error(f"cannot {first.call}: the ranks must be given the same, but {_some(lines)}")


def _describe(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _first_unlike(values: list[Any]) -> int:
    """The first rank whose value is not rank 0's, or 0."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), 0)


def _brief(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


def _some(lines: list[str]) -> str:
    more = len(lines) - _MOST_NAMED
    return "; ".join(lines[:_MOST_NAMED]) + f"; and {more} more" * (more > 0)
