"""Restoring an optimizer, which may be fresh and so have no state to compare with or read into."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from tidemill._state import optimizers, tree
from tidemill._state.extras import Like
from tidemill._state.tree import Node, Object, children


def compare(optimizer: Optimizer, wrapper: Object | None, state: Node) -> list[str]:
    """How the optimizer differs from the saved one. `wrapper` is None if a bare state_dict was saved."""
    inner = optimizers.innermost(optimizer)
    if wrapper and wrapper.kind != type(inner).__name__:
        return [f"{type(inner).__name__} here, {wrapper.kind} in the checkpoint"]
    if groups := [children(group) for group in children(children(state).get("param_groups")).values()]:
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
        if list(parameter.shape) != shape
    ]


def target(optimizer: Optimizer, state: Node) -> dict[str, Any]:
    """Where the saved state goes: into the optimizer's own tensors, or else beside each parameter."""
    inner = optimizers.innermost(optimizer)
    saved = children(children(state).get("state"))
    slots = {}
    for index, parameter in enumerate(optimizers.parameters(inner)):
        current = inner.state.get(parameter, {})
        slots[index] = {
            key: Like(parameter, current.get(key))
            for key in children(saved.get(index))
            if not isinstance(key, tree.Value)
        }
    return {"state": slots}


@dataclass
class _Shielded:
    value: Any


def load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """load_state_dict without casting moments to the parameter's dtype, or garbling strings."""
    inner = optimizers.innermost(optimizer)
    parameters = dict(enumerate(optimizers.parameters(inner)))
    saved = {index: entry for index, entry in state.get("state", {}).items() if index in parameters}

    def shield(parameter: torch.Tensor, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _Shielded(value) if value.dim() > 0 and value.dtype != parameter.dtype else value
        return _Shielded(value) if isinstance(value, Iterable) else value

    # A subclass's own loading must see the real values, at the cost of a converted copy for a moment.
    if saved and type(inner).load_state_dict is Optimizer.load_state_dict:
        shielded = {i: {k: shield(parameters[i], v) for k, v in entry.items()} for i, entry in saved.items()}
        state = {**state, "state": {**state["state"], **shielded}}
    before = [dict(group) for group in inner.param_groups]
    # A newer PyTorch warns of its casts unless they are asked for. They are undone below.
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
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
        loaded = inner.state.get(parameters[index], {})
        for key, value in entry.items():
            now = loaded.get(key)
            if isinstance(now, _Shielded):
                loaded[key] = value
            elif (
                key != "step" and torch.is_tensor(now) and torch.is_tensor(value) and now.dtype != value.dtype
            ):
                loaded[key] = value.to(now.device)
