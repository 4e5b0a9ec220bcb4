"""The ranks that checkpoint together, on a gloo channel of their own.

The training process group is never used after construction: a collective on it from a background thread
would interleave with training's own, differently on each rank, and deadlock.
"""

import json
import socket
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tidemill._checkpoint.channel import Channel, Round
from tidemill._core import CorruptionError, Error, Gone, Unreadable
from tidemill._state.tree import Mismatch

T = TypeVar("T")

# Of several ranks' failures, the first kind here is raised. Damage counts only if nothing else failed.
_KINDS = (Error, Mismatch, Gone, Unreadable, CorruptionError)


class Ranks:
    def __init__(self, group: Any = None, timeout: float = 0) -> None:
        """Collective over `group`. Without one, this is a process that works alone."""
        self.alone, self.rank, self.size = group is None, 0, 1
        self.on_this_host, self.timeout = 1, timeout
        if self.alone:
            return
        if not dist.is_initialized() or not isinstance(group, dist.ProcessGroup):
            raise Error(
                f"group= takes a process group, such as torch.distributed.group.WORLD; found {group!r}"
            )
        self.rank, self.size = group.rank(), group.size()
        self.members = tuple(dist.get_process_group_ranks(group))
        # A restarted job may meet its predecessor's keys in the same store.
        token = [uuid.uuid4().hex]
        dist.broadcast_object_list(token, group=group, group_src=0)
        shared = dist.distributed_c10d._get_process_group_store(group)
        self._saves, self._stops = (
            Channel(dist.PrefixStore(f"tidemill/{token[0]}/{use}/", shared), self.rank, self.size, timeout)
            for use in ("saves", "stops")
        )
        host = f"host/{socket.gethostname()}"
        self._saves.store.add(host, 1)
        self.begin().any(False)
        self.on_this_host = self._saves.store.add(host, 0)

    def begin(self) -> Round:
        """Starts a collective call, such as a save, whose exchanges come after those of the call before."""
        self._round = self._saves.round()
        return self._round

    def renew(self) -> None:
        """As `begin`, for a call that goes on through `decide` and `together`, and so may be alone."""
        if not self.alone:
            self.begin()

    @property
    def round(self) -> Round:
        """That of the present collective call."""
        return self._round

    def spread(self, tensor: torch.Tensor) -> None:
        """Gives a dense CPU tensor rank 0's values."""
        if not self.alone and tensor.numel():
            self._round.spread(tensor)

    def any(self, mine: bool) -> bool:
        """Whether it is true on any rank. It may be asked while a save is exchanging its own messages."""
        return mine if self.alone else self._stops.round().any(mine)

    def decide(self, action: Callable[[], T]) -> T:
        """Rank 0 acts. Every rank gets the error, or the result, which JSON can hold."""
        result = self.together(action if self.rank == 0 else lambda: None)
        return result if self.alone else self._share(result)  # type: ignore[return-value]

    def each(self, mine: Any) -> list[Any]:
        """Every rank's value, which JSON can hold, in the order of the ranks."""
        if self.alone:
            return [mine]
        return [json.loads(one) for one in self._round.all_gather(json.dumps(mine).encode())]

    def _share(self, value: object) -> Any:
        return json.loads(self._round.broadcast(json.dumps(value).encode()))

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action`. A failure on any rank is raised on all."""
        if self.alone:
            return action()
        failure: Exception | None = None
        try:
            result = action()
        except Exception as error:
            failure = error
        kind = max(i for i, each in enumerate(_KINDS) if i == 0 or isinstance(failure, each))
        mine = failure and [kind, self.rank, str(failure)]
        failures = [json.loads(each) for each in self._round.gather(json.dumps(mine).encode())]
        if worst := self._share(min(filter(None, failures), default=None)):
            kind, rank, message = worst
            raise _KINDS[kind](f"rank {rank}: {message}") from failure
        return result
