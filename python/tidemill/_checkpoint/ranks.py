"""The ranks that checkpoint together, on a gloo channel of their own.

The training process group is never used after construction: a collective on it from a background thread
would interleave with training's own, differently on each rank, and deadlock.
"""

import json
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tidemill._core import CorruptionError, Error

T = TypeVar("T")


class Ranks:
    def __init__(self, group: Any = None, timeout: float = 0) -> None:
        """Collective over `group`. Without one, this is a process that works alone."""
        self.alone, self.rank, self.size = group is None, 0, 1
        if self.alone:
            return
        if not dist.is_initialized() or not isinstance(group, dist.ProcessGroup):
            raise Error(
                f"group= takes a process group, such as torch.distributed.group.WORLD; found {group!r}"
            )
        self.rank, self.size = group.rank(), group.size()
        self.members = tuple(dist.get_process_group_ranks(group))
        self._timeout = timeout
        # A restarted job may meet its predecessor's keys in the same store.
        token = [uuid.uuid4().hex]
        dist.broadcast_object_list(token, group=group, group_src=0)
        store = dist.PrefixStore(
            f"tidemill/{token[0]}/", dist.distributed_c10d._get_process_group_store(group)
        )
        try:
            self._channel: Any = dist.ProcessGroupGloo(
                store, self.rank, self.size, timedelta(seconds=timeout)
            )
        except RuntimeError as error:
            raise self._lost(error) from error

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message on rank 0; nothing on the others."""
        sizes = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        sizes[self.rank] = len(message)
        self._run(lambda: self._channel.allreduce([sizes]))
        mine = _padded(message, int(sizes.max()))
        received = [torch.empty_like(mine) for _ in range(self.size if self.rank == 0 else 0)]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._run(lambda: self._channel.gather([received] if received else [], [mine], options))
        return [each[:size].numpy().tobytes() for each, size in zip(received, sizes.tolist(), strict=False)]

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's message."""
        size = torch.tensor([len(message)], device="cpu")
        self._run(lambda: self._channel.broadcast(size, 0))
        payload = _padded(message if self.rank == 0 else b"", int(size))
        self._run(lambda: self._channel.broadcast(payload, 0))
        return payload[: int(size)].numpy().tobytes()

    def decide(self, action: Callable[[], T]) -> T:
        """Rank 0 acts. Every rank gets the error, or the result, which JSON can hold."""
        result = self.together(action if self.rank == 0 else lambda: None)
        return result if self.alone else self._share(result)  # type: ignore[return-value]

    def _share(self, value: object) -> Any:
        return json.loads(self.broadcast(json.dumps(value).encode()))

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action`. A failure on any rank is raised on all, as damage only if nothing else failed."""
        if self.alone:
            return action()
        failure: Exception | None = None
        try:
            result = action()
        except Exception as error:
            failure = error
        mine = failure and [isinstance(failure, CorruptionError), self.rank, str(failure)]
        failures = [json.loads(each) for each in self.gather(json.dumps(mine).encode())]
        if worst := self._share(min(filter(None, failures), default=None)):
            damage, rank, message = worst
            raise (CorruptionError if damage else Error)(f"rank {rank}: {message}") from failure
        return result

    def _run(self, start: Callable[[], Any]) -> None:
        try:
            start().wait()
        except RuntimeError as error:
            raise self._lost(error) from error

    def _lost(self, error: RuntimeError) -> Error:
        return Error(f"another rank has died, or did not take part within {self._timeout:g} s: {error}")


def _padded(message: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(message.ljust(size + 1, b"\0")), dtype=torch.uint8)
