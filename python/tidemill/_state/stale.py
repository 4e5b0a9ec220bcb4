"""What a save and a restore do about the snapshots of `state_dict()` in a state."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from tidemill._state import drift, objects, optimizer_state, owners, snapshots
from tidemill._state.extras import RngState
from tidemill._state.snapshots import Kind, Snapshot

_WITHOUT_WEIGHTS = (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler, RngState)


class Saving:
    """Remembers enough from one save to the next to keep the check off their stalls."""

    def __init__(self, calls: int) -> None:
        """`calls` lead from the user's code to `up_to_date`, and warnings point past them."""
        self._stacklevel = calls + 3
        self._searched: set[str] = set()  # The paths that a search of the heap has not cleared.
        self._modules: dict[str, weakref.ref[Any]] = {}

    @contextmanager
    def up_to_date(self, state: object) -> Iterator[None]:
        """Meanwhile, snapshots that are surely old hold their objects' present values. Others warn."""
        originals: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        try:
            for snapshot, change in self._changes(state):
                if (present := _present(snapshot)) is not None:
                    originals.append((snapshot.value, {key: snapshot.value[key] for key in present}))
                    snapshot.value.update(present)
                else:
                    warnings.warn(
                        f"{snapshot.name} is an out-of-date state_dict() of {snapshot.kind.value}: its "
                        f"{change} is not the live one, and is saved as it stands. Put the object itself in "
                        "the state, or call state_dict() again for each save",
                        stacklevel=self._stacklevel,
                    )
            yield
        finally:
            for value, original in originals:
                value.update(original)

    def _changes(self, state: object) -> list[tuple[Snapshot, str]]:
        changes, searched = [], False
        for snapshot in filter(self._may_be_old, snapshots.find(state)):
            if snapshot.kind is Kind.MODULE:
                objects.warn_of_partitions(snapshot.value, snapshot.name, self._stacklevel + 1)
            change = drift.change(snapshot, state)
            # What was compared may be a twin, and the real object one that is not known yet.
            if change is None or (change and not _names_its_object(snapshot)):
                if drift.is_among_copies(snapshot):
                    continue
                if snapshot.path not in self._searched:
                    if not searched:
                        owners.search()
                    searched = True
                    self._searched.add(snapshot.path)
                    change = drift.change(snapshot, state)
            if change == "":
                self._searched.discard(snapshot.path)
            if change or snapshot.kind is Kind.ENGINE:
                changes.append((snapshot, change or ""))
        return changes

    def _may_be_old(self, snapshot: Snapshot) -> bool:
        """A module's is checked tensor by tensor, so not if the program makes a new one for each save."""
        if snapshot.kind is not Kind.MODULE:
            return True
        last, self._modules[snapshot.path] = self._modules.get(snapshot.path), weakref.ref(snapshot.value)
        return last is None or last() is snapshot.value


def _present(snapshot: Snapshot) -> dict[str, Any] | None:
    if snapshot.kind is Kind.ENGINE:  # Asking for the whole also refuses an Engine that stopped half way.
        return {"step": owners.engine_of(snapshot.value).state_dict()["optimizer"]["step"]}
    owner = _plain_owner(snapshot)
    # A snapshot taken since the last step may differ because the caller has edited it.
    present = None if owner is None else owners.renewed(owner)
    return present and {key: present[key] for key in ("state", "param_groups")}


def _plain_owner(snapshot: Snapshot) -> torch.optim.Optimizer | None:
    owner = drift.optimizer_of(snapshot.value) if snapshot.kind is Kind.OPTIMIZER else None
    return owner if owner is not None and drift.is_plain(snapshot.value, owner) else None


class Restoring:
    """Made before the state is overwritten. An Engine's snapshots are the Restorer's own business."""

    def __init__(self, state: object) -> None:
        contents = snapshots.contents(state)
        found = [each for each in contents if isinstance(each, Snapshot) and each.kind is not Kind.ENGINE]
        self._known = {id(each.value) for each in found}
        if any(map(_has_live_weights, contents)):  # Copies beside them are plain values, such as an EMA.
            found = [each for each in found if not _is_copy(each)]
        if any(drift.optimizer_of(each.value) is None for each in found if _is_stepped(each)):
            owners.search()
        self._optimizers: list[tuple[torch.optim.Optimizer, Snapshot]] = []
        self._unreached: list[str] = []
        self._warnings: list[str] = []
        for each in found:
            if (owner := _plain_owner(each)) is not None:
                self._optimizers.append((owner, each))
            elif each.kind is not Kind.MODULE:
                self._unreached.append(f"{each.name} ({each.kind.value}'s)")
            elif key := _copied_key(each.value):
                self._unreached.append(f"{each.name} (a module's, for its {key})")
            else:
                self._warnings += objects.overwritten_by_deepspeed(each.value.values(), each.path)

    def note_object(self, live: dict[Any, Any], path: str, kind: str) -> None:
        """The checkpoint has an object of class `kind` where the state has this dict."""
        if path and id(live) not in self._known and not all(map(torch.is_tensor, live.values())):
            self._unreached.append(f"{path!r} (saved from a {kind!r})")

    def finish(self) -> list[str]:
        """Hands restored snapshots to the optimizers that they surely came from, and returns any warning."""
        for optimizer, snapshot in self._optimizers:
            optimizer_state.load(optimizer, dict(snapshot.value))
        if not self._unreached:
            return self._warnings
        return [
            *self._warnings,
            f"restore filled a state_dict(), but not the object that it came from, for "
            f"{', '.join(self._unreached[:20])}. Put the object itself in the state, or pass the dict to its "
            "load_state_dict now",
        ]


def _is_stepped(snapshot: Snapshot) -> bool:
    return snapshot.kind is Kind.OPTIMIZER and snapshots.has_state(snapshot.value)


def _names_its_object(snapshot: Snapshot) -> bool:
    """Whether it shares memory that only its own object has."""
    return snapshot.kind in (Kind.ENGINE, Kind.MODULE) or _is_stepped(snapshot)


def _is_copy(snapshot: Snapshot) -> bool:
    if snapshot.kind is Kind.MODULE:
        return drift.is_copy(snapshot.value)
    return drift.is_among_copies(snapshot) and _plain_owner(snapshot) is None


def _has_live_weights(found: object) -> bool:
    if isinstance(found, Snapshot):
        return found.kind is Kind.MODULE and not drift.is_copy(found.value)
    return not isinstance(found, _WITHOUT_WEIGHTS)


def _copied_key(value: dict[Any, Any]) -> str | None:
    """An entry of a module's snapshot that is not the module's own memory."""
    plain = [str(key) for key, item in value.items() if not torch.is_tensor(item)]
    return next(iter(drift.extra_state_keys(value) or plain or drift.copied_keys(value.items())), None)
