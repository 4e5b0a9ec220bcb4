"""Moves weights and gradients between the ranks' devices (`Collectives` in engine/sharing.h).

The connection is the Engine's own, so its order does not depend on what the caller does with `group`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tidemill import _core
from tidemill._checkpoint.channel import gloo_options
from tidemill._core import Error

# A parameter's offset and size in a share, in bytes.
Pieces = Sequence[tuple[int, int]]


class Part(NamedTuple):
    """A parameter, or some of one, as bytes: this rank's share, and a row for each rank's."""

    share: torch.Tensor
    whole: torch.Tensor


class Transport:
    """One thread at a time may use it."""

    def __init__(
        self, rank: int, size: int, timeout: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.rank, self.size, self.timeout, self.device, self.dtype = rank, size, timeout, device, dtype
        self.backend: Any = None
        # Why the connection ended, until the next is made.
        self.failure: str | None = None
        self._scratch = torch.empty(0, device=device)

    def reserve(self, scratch_bytes: int) -> None:
        """For float32 terms from every rank, and their sum."""
        width = max(1, scratch_bytes // (4 * self.size))
        self._scratch = torch.empty(self.size + 1, width, dtype=torch.float32, device=self.device)

    def connect(self, store: dist.Store) -> None:
        """Collective. It blocks, so every rank must be known to be on its way here."""
        self.close()
        self.failure = None
        with self._using():
            self._connect(store)

    def close(self) -> None:
        """The other ranks' collectives then fail too."""
        self.backend = None

    def check(self) -> None:
        if self.failure:
            raise Error(
                f"another rank has died, or did not take part within {self.timeout:g} s, or the "
                f"connection failed: {self.failure}"
            )

    def gather(self, share: Any, whole: Any, pieces: Pieces, stream: int) -> None:
        with self._using(), self._on(stream):
            self._gather(self._parts(share, whole, pieces))

    def reduce(self, share: Any, whole: Any, pieces: Pieces, stream: int) -> None:
        with self._using(), self._on(stream):
            room = self._scratch.shape[1] * self.dtype.itemsize
            for bucket in _buckets(self._parts(share, whole, pieces), room):
                self._reduce(bucket)

    def _parts(self, share: Any, whole: Any, pieces: Pieces) -> list[Part]:
        mine, everyones, ranks = torch.from_dlpack(share), torch.from_dlpack(whole), self.size
        return [
            Part(
                mine[start : start + count],
                everyones[ranks * start : ranks * (start + count)].view(ranks, -1),
            )
            for start, count in pieces
        ]

    @contextmanager
    def _using(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except BaseException as error:
            # The ranks no longer agree on which collective comes next.
            self.failure = self.failure or str(error) or type(error).__name__
            self.close()
            if not isinstance(error, RuntimeError):
                raise
        self.check()

    @contextmanager
    def _on(self, _stream: int) -> Iterator[None]:
        yield

    def _connect(self, store: dist.Store) -> None:
        self.backend = dist.ProcessGroupGloo(store, self.rank, self.size, gloo_options(self.timeout))

    def _gather(self, parts: list[Part]) -> None:
        raise NotImplementedError

    def _reduce(self, bucket: list[Part]) -> None:
        raise NotImplementedError


class HostTransport(Transport):
    """Gloo's own all-gather copies through a new buffer, and its reduce-scatter is an all-reduce of a clone.

    Messages between pairs go straight to their places. Nothing here computes with PyTorch, which would start
    a second team of threads beside the layers' own.
    """

    def _gather(self, parts: list[Part]) -> None:
        for share, whole in parts:
            whole[self.rank].numpy()[:] = share.numpy()
        self._swap([([share] * self.size, whole.unbind()) for share, whole in parts])

    def _reduce(self, bucket: list[Part]) -> None:
        sizes = [len(part.share) for part in bucket]
        places = self._scratch.view(torch.uint8)[: self.size, : sum(sizes)].split(sizes, dim=1)
        pairs = [(part.whole.unbind(), place.unbind()) for part, place in zip(bucket, places, strict=True)]
        self._swap(pairs)
        for part, (sent, received) in zip(bucket, pairs, strict=True):
            terms = [*received[: self.rank], sent[self.rank], *received[self.rank + 1 :]]
            _core.sum_terms(
                part.share.numpy(), [term.numpy() for term in terms], self.dtype == torch.bfloat16
            )

    def _swap(self, pairs: Sequence[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]) -> None:
        """Each pair has, for every rank, what to send to it and where to put what it sends."""
        works = []
        try:
            for distance in range(1, self.size):
                source, target = (self.rank - distance) % self.size, (self.rank + distance) % self.size
                for tag, (sent, received) in enumerate(pairs):
                    works.append(self.backend.recv([received[source]], source, tag))
                    works.append(self.backend.send([sent[target]], target, tag))
            while works:
                works.pop().wait()
        finally:
            works.clear()  # From an error's traceback, they would hold the connection open.


class DeviceTransport(Transport):
    """For GPUs. With gloo the host waits for each collective; `NcclTransport` only queues them."""

    @contextmanager
    def _on(self, stream: int) -> Iterator[None]:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device)):
            yield

    def _gather(self, parts: list[Part]) -> None:
        # One for each parameter, since one for the block would need a second copy of it, to rearrange.
        for share, whole in parts:
            self.backend._allgather_base(whole.view(-1), share).wait()

    def _reduce(self, bucket: list[Part]) -> None:
        counts = [len(part.share) // self.dtype.itemsize for part in bucket]
        scratch = self._scratch.view(-1)[: (self.size + 1) * sum(counts)].view(self.size + 1, -1)
        terms, total = scratch[:-1], scratch[-1]
        for part, place in zip(bucket, terms.split(counts, dim=1), strict=True):
            place.copy_(part.whole.view(self.dtype))
        self.backend._reduce_scatter_base(total, terms.view(-1), dist.ReduceScatterOptions()).wait()
        for part, values in zip(bucket, total.split(counts), strict=True):
            part.share.view(self.dtype).copy_(values)


def _buckets(parts: list[Part], room: int) -> Iterator[list[Part]]:
    """Cuts and groups the parts, so that the shares in each group have at most `room` bytes."""
    bucket: list[Part] = []
    left = room
    for share, whole in parts:
        start = 0
        while start < len(share):
            end = min(len(share), start + left)
            bucket.append(Part(share[start:end], whole[:, start:end]))
            start, left = end, left - (end - start)
            if not left:
                yield bucket
                bucket, left = [], room
    if bucket:
        yield bucket
