"""A gloo connection between the ranks that is made again after a failure.

Every rank begins the same rounds in the same order. A timeout ends a gloo connection for good, so a round
that fails drops it, and the next round connects under its own number.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist

from tidemill._core import Error

_LONGEST_PAUSE_SECONDS = 0.25
_SHORT_BYTES = 512


class Channel:
    """One thread at a time may exchange messages on it."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self.gloo: Any = None
        # Gloo's own thread may be late to let go of an exchange. If it were the last to, it would need the
        # GIL to free the tensors, and asking for that while Python exits aborts the process.
        self.last: Any = None
        self._rounds = 0

    def round(self) -> "Round":
        self._rounds += 1
        return Round(self, f"{self._rounds}/")


class Round:
    """The exchanges of one collective call."""

    def __init__(self, channel: Channel, key: str) -> None:
        self._channel, self._key = channel, key
        self.rank = channel.rank

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message on rank 0; nothing on the others."""
        sizes = torch.zeros(self._channel.size, dtype=torch.int64, device="cpu")
        sizes[self.rank] = len(message)
        self._run(lambda gloo: gloo.allreduce([sizes]))
        mine = _padded(message, int(sizes.max()))
        received = [torch.empty_like(mine) for _ in range(self._channel.size if self.rank == 0 else 0)]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._run(lambda gloo: gloo.gather([received] if received else [], [mine], options))
        return [each[:size].numpy().tobytes() for each, size in zip(received, sizes.tolist(), strict=False)]

    def all_gather(self, message: bytes) -> list[bytes]:
        """Every rank's message. Short ones take a single exchange."""
        framed = len(message).to_bytes(8, "little") + message
        found = self._all_gather(framed[:_SHORT_BYTES], _SHORT_BYTES)
        ends = [8 + int.from_bytes(each[:8], "little") for each in found]
        if max(ends) > _SHORT_BYTES:
            found = self._all_gather(framed, max(ends))
        return [each[8:end] for each, end in zip(found, ends, strict=True)]

    def _all_gather(self, message: bytes, size: int) -> list[bytes]:
        mine = _padded(message, size)
        received = [torch.empty_like(mine) for _ in range(self._channel.size)]
        self._run(lambda gloo: gloo.allgather([received], [mine]))
        return [each.numpy().tobytes() for each in received]

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's message."""
        size = torch.tensor([len(message)], device="cpu")
        self._run(lambda gloo: gloo.broadcast(size, 0))
        payload = _padded(message if self.rank == 0 else b"", int(size))
        self._run(lambda gloo: gloo.broadcast(payload, 0))
        return payload[: int(size)].numpy().tobytes()

    def collect(self, pieces: Sequence[torch.Tensor]) -> None:
        """Rank 0 gives a dense tensor for each rank, into which the others' one tensor each is received."""
        for rank, piece in enumerate(pieces):
            if piece.numel() and self.rank:
                self._run(methodcaller("send", [piece], 0, 0))
            elif piece.numel() and rank:
                self._run(methodcaller("recv", [piece], rank, 0))

    def spread(self, tensor: torch.Tensor) -> None:
        """Gives a dense tensor rank 0's values."""
        self._run(lambda gloo: gloo.broadcast(tensor.view(-1).view(torch.uint8), 0))

    def any(self, mine: bool) -> bool:
        """Whether it is true on any rank."""
        count = torch.tensor([int(mine)], device="cpu")
        self._run(lambda gloo: gloo.allreduce([count]))
        return bool(count)

    def _run(self, start: Callable[[Any], Any]) -> None:
        channel = self._channel
        try:
            if channel.gloo is None:
                channel.gloo = self._connect()
            channel.last = start(channel.gloo)
            channel.last.wait()
        except RuntimeError as error:
            self.abandon()
            raise Error(
                f"another rank has died, or did not take part within {channel.timeout:g} s: {error}"
            ) from None

    def _connect(self) -> Any:
        """Polls, since a blocking wait would hold up the store for training too."""
        channel = self._channel
        deadline, pause = time.monotonic() + channel.timeout, 0.001
        arrived = channel.store.add(self._key, 1)
        while arrived < channel.size:
            if arrived < 0:
                raise RuntimeError("a rank gave up waiting")
            if time.monotonic() > deadline:
                raise RuntimeError(f"only {arrived} of {channel.size} ranks came")
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            arrived = channel.store.add(self._key, 0)
        store = dist.PrefixStore(self._key, channel.store)
        return dist.ProcessGroupGloo(store, self.rank, channel.size, gloo_options(channel.timeout))

    def abandon(self) -> None:
        """Ends the others' waits. A rank that comes late will not wait, and is in time for the next round."""
        self._channel.gloo = None
        self._channel.last = None  # It would hold the connection open.
        with suppress(RuntimeError):  # The store's host may be the one that died.
            self._channel.store.add(self._key, -(1 << 32))


def gloo_options(timeout: float) -> Any:
    """Gloo's own choice of network interfaces, but one thread in place of two for each.

    A single thread lets go of each exchange before it begins the next, so only the last needs to be held.
    """
    options: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=timeout)).options
    options._threads = 1
    return options


def _padded(message: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message.ljust(size + 1, b"\0")), dtype=torch.uint8)
