"""Finds out, with no checkpoint at risk, whether the loop writes to its tensors between a save and the fence.

Until tensors are cleared, a save copies them at once, and they are watched as if it had not. The fence may
never come, so a trial holds only their ids: even a weak reference would make `swap_tensors` refuse them.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from tidemill import _core, _tensors
from tidemill._checkpoint.aliases import Watcher
from tidemill._checkpoint.request import Prepared
from tidemill._state import optimizers, shards
from tidemill._state.flatten import Leaf


@dataclass
class _Trial:
    clears: set[str]
    # By each tensor's id: its name, version and digest.
    before: dict[int, tuple[str, int, int]]
    watcher: Watcher
    in_state: list[weakref.ref[Optimizer]]
    yet_to_step: weakref.WeakSet[Optimizer]


class Probation:
    def __init__(self) -> None:
        self._cleared: set[str] = set()
        self._trial: _Trial | None = None

    def cleared(self, names: Iterable[str]) -> bool:
        return self._cleared.issuperset(names)

    def begin(self, names: dict[int, str], in_state: list[Optimizer], core: _core.Snapshotter) -> None:
        """Watches the optimizers' tensors whose storages have `names`."""
        leaves = [
            Leaf(names[address], tensor)
            for tensor in optimizers.owned(in_state)
            if _is_whole(tensor) and (address := shards.local(tensor).untyped_storage().data_ptr()) in names
        ]
        digests = zip(leaves, _digests(leaves, core), strict=True)
        before = {
            id(leaf.value): (leaf.name, _tensors.version(leaf.value), digest) for leaf, digest in digests
        }
        watcher = Watcher(leaf.value for leaf in leaves)
        self._trial = _Trial(
            set(names.values()),
            before,
            watcher,
            # Once an optimizer is gone, the aliases must not keep its model's memory.
            [weakref.ref(each, lambda _: watcher.stop()) for each in in_state],
            weakref.WeakSet(each for each in in_state if each not in optimizers.stepped),
        )

    def abandon(self) -> None:
        trial, self._trial = self._trial, None
        if trial is not None:
            trial.watcher.stop()

    def conclude(self, core: _core.Snapshotter) -> str | None:
        """At the fence. Gives the name of a tensor that was written to since the save."""
        trial, self._trial = self._trial, None
        if trial is None:
            return None
        through_data = trial.watcher.stop()
        in_state = [each for reference in trial.in_state if (each := reference()) is not None]
        tensors = {id(each): each for each in optimizers.owned(in_state)}
        if len(in_state) < len(trial.in_state) or not tensors.keys() >= trial.before.keys():
            return None
        for key, (name, version, _) in trial.before.items():
            if (
                key in through_data
                or not _is_whole(tensors[key])
                or _tensors.version(tensors[key]) != version
            ):
                return name
        leaves = [Leaf(name, tensors[key]) for key, (name, _, _) in trial.before.items()]
        for (name, _, digest), now in zip(trial.before.values(), _digests(leaves, core), strict=True):
            if digest != now:
                return name
        # A save from before the loop shows nothing of what follows a save inside it.
        if trial.yet_to_step.isdisjoint(optimizers.stepped):
            self._cleared |= trial.clears
        return None


def _is_whole(tensor: torch.Tensor) -> bool:
    part = shards.local(tensor)
    return _tensors.is_plain(part) and _tensors.readable(part) and part.untyped_storage().nbytes() > 0


def _digests(leaves: list[Leaf], core: _core.Snapshotter) -> list[int]:
    prepared = Prepared("", leaves, blocking=True)
    return core.digests(prepared.request)
