"""Gives a state the keys that DCP's get_state_dict would, since those are what dcp.load will ask for."""

import warnings
from collections.abc import Mapping
from typing import Any

from tidemill._convert import deferred
from tidemill._convert.deferred import Deferred, Values
from tidemill._state import parameter_names, tree


def rename(state: Any, parameters: Mapping[int, list[Values | None]]) -> None:
    """`parameters` has those of each optimizer that recorded them, by the id of its state."""
    dicts = [(path, value) for path, value in deferred.walk(state) if isinstance(value, dict)]
    known: dict[Values | None, str] = {}
    for path, module in dicts:
        if hasattr(module, "_metadata") and all(type(key) is str for key in module):
            _drop_prefixes(module, path)
            tensors = [(key, each) for key, each in module.items() if isinstance(each, Deferred)]
            known = {each.values: key for key, each in reversed(tensors)} | known
    for path, optimizer in dicts:
        positions = deferred.parameter_keys(optimizer)
        if positions and type(positions[0]) is int and isinstance(optimizer.get("state"), dict):
            _by_name(optimizer, [known.get(each) for each in parameters.get(id(optimizer), ())], path)


def _drop_prefixes(module: dict[str, Any], path: str) -> None:
    bare = {tree.bare(key): each for key, each in module.items()}
    # One layer may be called `module`, whereas DDP's prefix is on every key.
    if not all(tree.uncompiled(key).startswith("module.") for key in module):
        bare = {tree.uncompiled(key): each for key, each in module.items()}
    if bare.keys() != module.keys() and len(bare) == len(module):
        module.clear()
        module.update(bare)
        warnings.warn(
            f"the keys of {path or 'the state'} lose the prefixes of DDP and torch.compile, as in "
            "get_state_dict; --keep-keys keeps them",
            stacklevel=1,
        )


def _by_name(optimizer: dict[Any, Any], names: list[str | None], path: str) -> None:
    renamed: dict[Any, str] = {}
    for group in optimizer["param_groups"]:
        found = parameter_names.of_group(group["params"], group.get("param_names") or (), names)
        renamed |= zip(group["params"], found or (), strict=False)
    if len(set(renamed.values())) < len(deferred.parameter_keys(optimizer)):
        return warnings.warn(
            f"nothing tells the names of the parameters of {path or 'the optimizer'}, so its state stays by "
            "position; give dcp.load its state_dict(), and not what get_state_dict makes of it",
            stacklevel=1,
        )
    optimizer["state"] = {renamed.get(key, key): each for key, each in optimizer["state"].items()}
    for group in optimizer["param_groups"]:
        group["params"] = [renamed[key] for key in group["params"]]
    return None
