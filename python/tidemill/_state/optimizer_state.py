"""Restoring an optimizer, which may be fresh and so have no state to compare with or read into."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tidemill._state import objects, optimizers, owners, shards, tree
from tidemill._state.extras import Like
from tidemill._state.tree import Node, Object, children


def compare(optimizer: Optimizer, wrapper: Object | None, state: Node) -> list[str]:
    """How the optimizer differs from the saved one. `wrapper` is None if a bare state_dict was saved."""
    inner = optimizers.innermost(optimizer)
    if wrapper and wrapper.kind != type(inner).__name__:
        return [f"{type(inner).__name__} here, {wrapper.kind} in the checkpoint"]
    if _has_own_layout(optimizer, state):
        if not wrapper and children(state).keys().isdisjoint(optimizer.state_dict()):
            return [f"a {type(optimizer).__name__} here, but not in the checkpoint"]
        if wrapper and len(wrapper.shapes) != (count := len(optimizers.parameters(inner))):
            return [f"{count} parameters here, {len(wrapper.shapes)} in the checkpoint"]
    elif groups := [children(group) for group in children(children(state).get("param_groups")).values()]:
        saved = [len(children(group.get("params"))) for group in groups]
        here = [len(group["params"]) for group in inner.param_groups]
        if saved != here:
            return [f"groups of {here} parameters here, {saved} in the checkpoint"]
        for group, saved_group in zip(inner.param_groups, groups, strict=True):
            names = [tree.bare(str(name)) for name in children(saved_group.get("param_names")).values()]
            if names and names != [tree.bare(name) for name in group.get("param_names", names)]:
                return ["its parameters have other names, or another order, than in the checkpoint"]
    elif not wrapper:
        return ["an optimizer here, but not in the checkpoint"]
    shapes = wrapper.shapes if wrapper else []
    return [
        f"parameter {index} has shape {list(parameter.shape)} here, {shape} in the checkpoint"
        for index, (parameter, shape) in enumerate(zip(optimizers.parameters(inner), shapes, strict=False))
        if not is_lazy(parameter) and list(parameter.shape) != shape
    ]


def _overrides_layout(optimizer: Optimizer) -> bool:
    return type(optimizer).state_dict is not Optimizer.state_dict or any(
        hook is not owners.note_asked for hook in optimizer._optimizer_state_dict_post_hooks.values()
    )


def _has_own_layout(optimizer: Optimizer, state: Node) -> bool:
    """Whether the saved state is anything but PyTorch's: groups, and a state for each position in them."""
    listed = saved_keys(state)
    usual = "state" in children(state) and listed and all(type(index) is int for index in listed)
    return not usual and _overrides_layout(optimizer)


def saved_keys(state: Node) -> list[Node]:
    """What the saved groups call their parameters: positions, or names after DCP's get_state_dict."""
    groups = children(children(state).get("param_groups")).values()
    return [key for group in groups for key in children(children(group).get("params")).values()]


def _by_key(optimizer: Optimizer, keys: list[Any]) -> dict[Any, torch.Tensor]:
    parameters = optimizers.parameters(optimizer)
    named = len(keys) == len(parameters) and all(type(key) is str for key in keys)
    return dict(zip(keys, parameters, strict=True) if named else enumerate(parameters))


def target(optimizer: Optimizer, state: Node) -> Any:
    """Where the saved state goes: into the optimizer's own tensors, or else beside each parameter."""
    if _has_own_layout(optimizer, state):
        return optimizer.state_dict()
    inner = optimizers.innermost(optimizer)
    saved = children(children(state).get("state"))
    slots = {}
    for index, parameter in _by_key(inner, saved_keys(state)).items():
        current = inner.state.get(parameter) or {}
        slots[index] = {
            key: _slot(parameter, current.get(key))
            for key in children(saved.get(index))
            if not isinstance(key, tree.Value)
        }
    added = children(state).keys() - {"state", "param_groups"}
    if added and _overrides_layout(optimizer) and any(map(shards.is_dtensor, optimizers.parameters(inner))):
        return {key: item for key, item in optimizer.state_dict().items() if key in added} | {"state": slots}
    return {"state": slots}


def _slot(parameter: torch.Tensor, current: object) -> object:
    """Only the live tensors say how those in a list or a dict are sharded."""
    nested = isinstance(current, dict | list | tuple) and shards.is_dtensor(parameter)
    return current if nested else Like(parameter, current)


@dataclass
class _Shielded:
    value: Any


@contextmanager
def _groups_shared(optimizer: Optimizer) -> Iterator[None]:
    """Keeps the list of groups that a wrapper shares with its optimizer, and that load_state_dict replaces.

    A scheduler would otherwise go on setting the rate of only one of the two.
    """
    before = [(each, vars(each).get("param_groups")) for _, each in objects.nested(optimizer)]
    yield
    for each, groups in before:
        if isinstance(groups, list) and (loaded := each.param_groups) is not groups:
            groups[:] = loaded
            each.param_groups = groups


def load(optimizer: Optimizer, state: Any) -> None:
    """load_state_dict without casting moments to the parameter's dtype, or garbling strings."""
    inner = optimizers.innermost(optimizer)
    groups = state.get("param_groups") if isinstance(state, dict) else None
    listed = (
        [each.get("params", ()) for each in groups if isinstance(each, dict)] if type(groups) is list else []
    )
    parameters = _by_key(inner, [key for keys in listed for key in keys])
    entries = state.get("state") if isinstance(state, dict) else None
    saved = {
        index: entry
        for index, entry in (entries.items() if isinstance(entries, dict) else ())
        if index in parameters and isinstance(entry, dict)
    }

    def shield(parameter: torch.Tensor, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _Shielded(value) if value.dim() > 0 and value.dtype != parameter.dtype else value
        return _Shielded(value) if isinstance(value, Iterable) else value

    # A subclass's own loading must see the real values, at the cost of a converted copy for a moment.
    if saved and len(state) == 2 and type(inner).load_state_dict is Optimizer.load_state_dict:
        shielded = {i: {k: shield(parameters[i], v) for k, v in entry.items()} for i, entry in saved.items()}
        state = {**state, "state": {**state["state"], **shielded}}
    before = [dict(group) for group in inner.param_groups]
    # A newer PyTorch warns of its casts unless they are asked for. They are undone below.
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False), _groups_shared(optimizer):
        optimizer.load_state_dict(state)

    # A rate that is a tensor keeps its device and address, which a captured graph relies on.
    for old, group in zip(before, inner.param_groups, strict=False):
        for key, tensor in old.items():
            if (
                torch.is_tensor(tensor)
                and torch.is_tensor(group.get(key))
                and tensor.shape == group[key].shape
            ):
                tensor.detach().copy_(group[key])
                group[key] = tensor

    for index, entry in saved.items():
        if (loaded := inner.state.get(parameters[index])) is None:
            # A ZeroRedundancyOptimizer leaves None for the other ranks' parameters.
            inner.state.pop(parameters[index], None)
            continue
        for key, value in entry.items():
            now = loaded.get(key)
            if isinstance(now, _Shielded):
                loaded[key] = value
            elif (
                key != "step" and torch.is_tensor(now) and torch.is_tensor(value) and now.dtype != value.dtype
            ):
                loaded[key] = value.to(now.device)
