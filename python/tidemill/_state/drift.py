"""Tells whether the object that a snapshot of `state_dict()` came from has moved on since."""

import random
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tidemill import _tensors
from tidemill._state import optimizers, owners, tree
from tidemill._state.flatten import identity
from tidemill._state.snapshots import Kind, Snapshot, contents, has_state, is_modules

_SAMPLED_ENTRIES = 16


def _same(ours: Any, theirs: Any) -> bool:
    if ours is theirs:
        return True
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_same(item, theirs[key]) for key, item in ours.items())
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        plain = _tensors.is_plain(ours) and _tensors.is_plain(theirs)
        return not plain or torch.equal(ours.cpu(), theirs.cpu())
    if isinstance(ours, np.ndarray):
        return np.array_equal(ours, theirs)
    # What cannot be compared is given the benefit of the doubt.
    return repr(ours) == repr(theirs) if type(ours) in tree.SCALARS else True


def optimizer_of(value: dict[Any, Any]) -> Optimizer | None:
    """The one optimizer that shares its first parameter's state with this snapshot."""
    entry = next(iter(value["state"].values()), None)
    if not isinstance(entry, dict):
        return None
    firsts = [(each, next(iter(each.state.values()), None)) for each in _optimizers()]
    # load_state_dict puts the same tensors into new dicts.
    sharing = [each for each, first in firsts if first is entry] or [
        each
        for each, first in firsts
        if isinstance(first, dict) and any(torch.is_tensor(v) and first.get(k) is v for k, v in entry.items())
    ]
    plain = [each for each in sharing if type(each).state_dict is Optimizer.state_dict]
    return (plain or sharing)[0] if len(plain or sharing) == 1 else None


def is_plain(value: dict[Any, Any], optimizer: Optimizer) -> bool:
    """Whether the snapshot is laid out as `Optimizer.state_dict` left it."""
    return type(optimizer).state_dict is Optimizer.state_dict and all(
        type(index) is int for group in value["param_groups"] for index in group["params"][:1]
    )


def _optimizers() -> list[Optimizer]:
    return [each for each in owners.known(Optimizer) if {"state", "param_groups"} <= vars(each).keys()]


def _entries(state: dict[Any, Any]) -> int:
    """Looking a parameter up in an optimizer's state leaves an empty entry."""
    return sum(isinstance(entry, dict) and bool(entry) for entry in state.values())


def _optimizer_change(value: dict[Any, Any], optimizer: Optimizer) -> str:
    if is_plain(value, optimizer) and len(value["param_groups"]) != len(optimizer.param_groups):
        return "param_groups"
    for saved, group in zip(value["param_groups"], optimizer.param_groups, strict=False):
        for key, item in group.items():
            if key not in ("params", "param_names") and not _same(saved.get(key, item), item):
                return str(key)
    ours, theirs = value["state"], optimizer.state
    if len(ours) != len(theirs) and _entries(ours) != _entries(theirs):
        return "state for each parameter"
    entry, first = next(iter(ours.values()), None), next(iter(theirs.values()), None)
    if entry is not first and isinstance(entry, dict) and isinstance(first, dict):
        return next((str(key) for key, item in first.items() if not _same(entry.get(key, item), item)), "")
    return ""


def _stateless_optimizer_change(value: dict[Any, Any], state: object) -> str | None:
    """It shares nothing with its optimizer, so it is out of date if it fits some and equals none."""
    sizes = [len(group["params"]) for group in value["param_groups"]]
    changes = [
        (each, _optimizer_change(value, each))
        for each in _optimizers()
        if [len(group["params"]) for group in each.param_groups] == sizes
        and all(a.keys() <= b.keys() for a, b in zip(value["param_groups"], each.param_groups, strict=True))
        and type(each).state_dict is Optimizer.state_dict
    ]
    if len({bool(change) for _, change in changes}) > 1:
        weights = _weights_in(state)
        ours = [
            pair for pair in changes if not weights.isdisjoint(_memory(optimizers.parameters(pair[0])[:1]))
        ]
        changes = ours or changes
    return min((change for _, change in changes), default=None)


def _memory(values: Any) -> set[object]:
    return {identity(each) for each in values if _tensors.is_plain(each)}


def _weights_in(state: object) -> set[object]:
    weights = set()
    for each in contents(state):
        if isinstance(each, torch.nn.Module):
            weights |= _memory(each.parameters())
        elif isinstance(each, Snapshot) and each.kind is Kind.MODULE:
            weights |= _memory(each.value.values())
    return weights


def _scheduler_change(value: dict[Any, Any]) -> str | None:
    """Several may share a list: their milestones, or the rates that one has loaded from another."""
    lists = [(key, item) for key, item in value.items() if type(item) is list]
    changes = (
        "" if _same(value["last_epoch"], attributes.get("last_epoch")) else "last_epoch"
        for attributes in map(vars, owners.known(LRScheduler))
        if any(attributes.get(key) is item for key, item in lists)
    )
    return min(changes, default=None)


def _scaler_change(value: dict[Any, Any]) -> str | None:
    states = [each.state_dict() for each in owners.known(torch.amp.GradScaler)]
    return min(
        ("" if _same(value, each) else "scale or growth count" for each in states if each), default=None
    )


def _rng_change(value: dict[Any, Any]) -> str:
    now = {"python": np.array(random.getstate()[1]), "numpy": np.random.get_state(legacy=False)}
    then = {"python": next(iter(value["python"][1:]), None), "numpy": value["numpy"]}
    if value["cuda"] and torch.cuda.is_initialized():
        now["cuda"], then["cuda"] = torch.cuda.get_rng_state_all(), value["cuda"]
    return "" if _same(now, then) and _same(torch.get_rng_state(), value["torch"]) else "random state"


def extra_state_keys(value: dict[Any, Any]) -> list[str]:
    return [key for key in value if isinstance(key, str) and key.endswith("_extra_state")]


def _users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def copied_keys(entries: Iterable[tuple[Any, Any]]) -> list[str]:
    """The tensors in a module's snapshot whose memory no other tensor uses, so no module either."""
    plain = {key: item for key, item in entries if _tensors.is_plain(item)}
    if torch.nn.Parameter in map(type, plain.values()):  # With keep_vars, they are the module's very tensors.
        return []
    alone = _users(torch.empty(1, device="cpu"))
    return [key for key, item in plain.items() if isinstance(key, str) and _users(item) <= alone]


def is_copy(value: object) -> bool:
    """Whether it is a module's snapshot that was copied or loaded. Tied weights share memory even then."""
    if not isinstance(value, dict) or not is_modules(value):
        return False
    sample = list(islice(value.items(), _SAMPLED_ENTRIES))
    return 2 * len(copied_keys(sample)) > len(sample)


def is_among_copies(snapshot: Snapshot) -> bool:
    """As the best state so far is, or a loaded one. No live object is then meant to equal it."""
    models = [each for each in snapshot.beside if isinstance(each, torch.nn.Module) or is_modules(each)]
    return bool(models) and all(map(is_copy, models))


def _holder(root: torch.nn.Module, key: str) -> tuple[Any, str]:
    *path, name = key.split(".")
    module: Any = root
    for part in path:
        module = getattr(module, "_modules", {}).get(part)
    return module, name


def _module_change(value: dict[Any, Any]) -> str | None:
    """A buffer that the module has replaced by another tensor, or extra state that has changed."""
    extra, copies = extra_state_keys(value), copied_keys(value.items())
    if not (extra or copies):
        return ""
    plain = (key for key, item in value.items() if _tensors.is_plain(item))
    witness = min({key for key in plain if isinstance(key, str)}.difference(extra, copies), default=None)
    if witness is None:
        return ""
    for root in owners.known(torch.nn.Module):
        module, name = _holder(root, witness)
        members = {**getattr(module, "_parameters", {}), **getattr(module, "_buffers", {})}
        if identity(value[witness]) in _memory([members.get(name)]):
            return next((key for key in (*copies, *extra) if _entry_differs(root, key, value[key])), "")
    return None


def _entry_differs(root: torch.nn.Module, key: str, saved: object) -> bool:
    module, name = _holder(root, key)
    if module is None or module._state_dict_hooks:  # A hook may give anything.
        return False
    if name == "_extra_state":
        return not _same(saved, module.get_extra_state())
    return name in module._buffers and not _same(saved, module._buffers[name])


def change(snapshot: Snapshot, state: object) -> str | None:
    """What the object has changed since, or "" if nothing. None if no known object gave this snapshot."""
    value = snapshot.value
    match snapshot.kind:
        case Kind.OPTIMIZER if has_state(value):
            owner = optimizer_of(value)
            return None if owner is None else _optimizer_change(value, owner)
        case Kind.OPTIMIZER:
            return _stateless_optimizer_change(value, state)
        case Kind.SCHEDULER:
            return _scheduler_change(value)
        case Kind.SCALER:
            return _scaler_change(value)
        case Kind.RNG:
            return _rng_change(value)
        case Kind.MODULE:
            return _module_change(value)
    return "" if value["step"] == owners.engine_of(value).steps else "step"
