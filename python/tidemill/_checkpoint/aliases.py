"""Notices writes through `.data`, even those that change nothing or are undone again.

Each use of `.data` makes an alias with a version counter of its own, so such a write leaves no trace on the
parameter. While anyone watches, the parameter's class has a `data` that remembers the aliases it gives out.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from tidemill import _tensors

_DATA: Any = torch._C.TensorBase.__dict__["data"]
# One expression may take several aliases before it writes through the first.
_MOST_REMEMBERED = 8

_lock = threading.RLock()
_watchers: list[weakref.ref["Watcher"]] = []
_patched: set[Any] = set()


class Watcher:
    """Watches until it is stopped or dropped. It keeps a tensor's memory alive only if `.data` was used."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        # torch.Tensor itself stays as it is: subclasses recognise its attributes by identity.
        kinds = {id(each): type(each) for each in tensors if type(each) is not torch.Tensor}
        self._aliases: dict[int, deque[torch.Tensor]] = {key: deque() for key in kinds}
        self._written: set[int] = set()
        reference = weakref.ref(self)
        self._leave = weakref.finalize(self, _leave, reference)
        with _lock:
            _watchers.append(reference)
            for kind in set(kinds.values()):
                if kind.data is _DATA:
                    _patched.add(kind)
                    kind.data = _WATCHED  # type: ignore[assignment]

    def stop(self) -> set[int]:
        """The ids of the tensors that were written to."""
        self._leave()
        for key in self._aliases:
            self._forget(key, keep=0)
        return self._written

    def _forget(self, key: int, keep: int) -> None:
        aliases = self._aliases[key]
        while len(aliases) > keep:
            if _tensors.version(aliases.popleft()):
                self._written.add(key)


def _leave(reference: weakref.ref[Watcher]) -> None:
    with _lock:
        _watchers[:] = [each for each in _watchers if each is not reference]
        while _patched and not _watchers:
            del _patched.pop().data


def _watching(tensor: torch.Tensor) -> list[Watcher]:
    return [watcher for each in tuple(_watchers) if (watcher := each()) and id(tensor) in watcher._aliases]


@torch._disable_dynamo
def _get(tensor: torch.Tensor) -> torch.Tensor:
    alias: torch.Tensor = _DATA.__get__(tensor)
    with _lock:
        for watcher in _watching(tensor):
            watcher._aliases[id(tensor)].append(alias)
            watcher._forget(id(tensor), keep=_MOST_REMEMBERED)
    return alias


@torch._disable_dynamo
def _set(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with _lock:
        for watcher in _watching(tensor):
            watcher._forget(id(tensor), keep=0)
    _DATA.__set__(tensor, value)


_WATCHED = property(_get, _set)
