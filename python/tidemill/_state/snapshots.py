"""Recognises the result of a `state_dict()` call in a state.

Such a snapshot shares its tensors with the object, but holds copies of the plain values. So it goes out of
date while training goes on, and what a restore puts in it does not all reach the object.
"""

import dataclasses
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tidemill._core import HostTensor
from tidemill._state import owners, tree
from tidemill._state.extras import Replicated
from tidemill._state.flatten import Loadable, is_stateful

_LEAVES = frozenset({*tree.SCALARS, torch.Tensor, torch.nn.Parameter, HostTensor, bytes, np.ndarray})
# Every snapshot but a module's has one of these keys.
_MARKS = frozenset({"param_groups", "last_epoch", "_growth_tracker", "numpy", "exp_avg"})


class Kind(Enum):
    ENGINE = "an Engine"
    OPTIMIZER = "an optimizer"
    SCHEDULER = "a scheduler"
    SCALER = "a GradScaler"
    RNG = "an RngState"
    MODULE = "a module"


@dataclass(slots=True)
class Snapshot:
    path: str
    kind: Kind
    value: dict[Any, Any]
    beside: Collection[object]  # All that its container holds.

    @property
    def name(self) -> str:
        return repr(self.path) if self.path else "the state"


def is_optimizers(value: dict[Any, Any]) -> bool:
    return (
        isinstance(groups := value.get("param_groups"), list)
        and isinstance(value.get("state"), dict)
        and all(isinstance(each, dict) and isinstance(each.get("params"), list) for each in groups)
    )


def has_state(value: dict[Any, Any]) -> bool:
    """Whether an optimizer's snapshot holds anything for any parameter."""
    return any(isinstance(entry, dict) and entry for entry in value["state"].values())


def is_modules(value: object) -> bool:
    return isinstance(value, dict) and "_metadata" in getattr(value, "__dict__", ())


def _kind(value: dict[Any, Any]) -> Kind | None:
    if is_modules(value):
        return Kind.MODULE
    if is_optimizers(value):
        return Kind.OPTIMIZER
    if "last_epoch" in value and ("base_lrs" in value or "_last_lr" in value or "min_lrs" in value):
        return Kind.SCHEDULER
    if "_growth_tracker" in value and "scale" in value:
        return Kind.SCALER
    if "python" in value and isinstance(value.get("numpy"), dict) and "torch" in value and "cuda" in value:
        return Kind.RNG if isinstance(value["python"], tuple) and torch.is_tensor(value["torch"]) else None
    return Kind.ENGINE if "step" in value and "exp_avg" in value and owners.engine_of(value) else None


def contents(state: object) -> list[Snapshot | Any]:
    """The snapshots and the objects in the caller's containers. It looks inside neither."""
    found: list[Snapshot | Any] = []
    _visit(state, (), [state], found, set())
    return found


def _visit(
    value: Any, keys: tuple[object, ...], beside: Collection[object], found: list[Any], seen: set[int]
) -> None:
    # A state may hold thousands of plain dicts and lists, and this is part of a save's stall.
    if type(value) is not list and (type(value) is not dict or not value.keys().isdisjoint(_MARKS)):
        if is_stateful(value):
            return found.append(value)
        if isinstance(value, dict) and (kind := _kind(value)):
            return found.append(Snapshot("/".join(map(str, keys)), kind, value, beside))
        if isinstance(value, Replicated) and id(value.value) not in seen:
            seen.add(id(value.value))
            return _visit(value.value, keys, beside, found, seen)
        if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            value = getattr(value, "__dict__", ())
        if not isinstance(value, dict | list | tuple):
            return None
    items = value.values() if isinstance(value, dict) else value
    if not _LEAVES.issuperset(map(type, items)) and len(keys) <= tree.MAX_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _LEAVES and id(item) not in seen:
                seen.add(id(item))
                _visit(item, (*keys, key), items, found, seen)
    return None


def find(state: object) -> list[Snapshot]:
    if isinstance(state, Loadable):  # A framework has just made it.
        return []
    return [each for each in contents(state) if isinstance(each, Snapshot)]


def holds_optimizers(value: object) -> bool:
    return any(each.kind is Kind.OPTIMIZER for each in find(value))
