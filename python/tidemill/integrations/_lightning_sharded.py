"""Restores a sharded model and its optimizers in place, and turns FSDP1's shards into DTensors for a save."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Module
from torch.optim import Optimizer

from tidemill._core import Error
from tidemill._state import objects, optimizer_state, optimizers, shards, tree, wrappers
from tidemill._state.extras import Like


def own_name(name: str) -> str:
    """As in Lightning's checkpoints, without the wrappers for compilation and activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def live_weights(model: Module) -> dict[str, Any]:
    return {own_name(name): each for name, each in objects.state_to_save(model, "state_dict").items()}


def live_optimizer_state(model: Module, optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict()`, with each parameter's name in place of its position."""
    state, names = optimizer.state_dict(), _names(model, optimizer)
    groups = [
        {**each, "params": [names[index] for index in each["params"]]} for each in state["param_groups"]
    ]
    return {
        **state,
        "state": {names[at]: each for at, each in state["state"].items()},
        "param_groups": groups,
    }


def _names(model: Module, optimizer: Optimizer) -> list[str]:
    """One that is not the model's is named by its position."""
    known = {id(each): name for name, each in model.named_parameters()}
    return [
        own_name(known.get(id(each), f"({at})")) for at, each in enumerate(optimizers.parameters(optimizer))
    ]


def as_dtensors(value: Any) -> Any:
    """Each ShardedTensor in these dicts and lists becomes a DTensor on the same memory."""
    if isinstance(value, ShardedTensor):
        # FSDP1 cuts along the first dimension as torch.chunk does, so the last ranks may have nothing.
        local, shape = value.local_shards(), value.size()
        part = local[0].tensor if local else torch.empty(0, *shape[1:], dtype=value.dtype)
        mesh, stride = _mesh(value._process_group), torch.empty(shape, device="meta").stride()
        return DTensor.from_local(part.cpu(), mesh, [Shard(0)], run_check=False, shape=shape, stride=stride)
    if isinstance(value, dict):
        return {key: as_dtensors(each) for key, each in value.items()}
    return list(map(as_dtensors, value)) if type(value) is list else value


@functools.lru_cache(maxsize=1)
def _mesh(group: Any) -> DeviceMesh:
    return DeviceMesh.from_group(group, "cpu")


def _shaped_as(template: Any, value: Any) -> Any:
    """The reverse of `as_dtensors`, for a tensor that is sharded as `template` is."""
    if not (isinstance(template, ShardedTensor) and shards.is_dtensor(value)):
        return value
    metadata = copy.deepcopy(template.metadata())
    metadata.tensor_properties.dtype, metadata.tensor_properties.requires_grad = value.dtype, False
    local = [
        LocalShard(value.to_local().to(each.tensor.device), each.metadata) for each in template.local_shards()
    ]
    return ShardedTensor._init_from_local_shards_and_global_metadata(local, metadata, template._process_group)


class Target:
    """A restore fills `places`, whose keys must be the saved ones, and gives the result to `load`."""

    def __init__(self, places: dict[Any, Any], load: Callable[[dict[Any, Any]], object]) -> None:
        self._places, self.load_state_dict = places, load

    def state_dict(self) -> dict[Any, Any]:
        return self._places

    _restore_target = state_dict


def _weight_places(live: dict[str, Any], saved: tree.Node, strict: bool, path: str) -> dict[str, Any]:
    """A place that is None takes whatever was saved."""
    names = tree.children(saved).keys()
    if strict and (differing := sorted(map(str, names ^ live.keys()))):
        raise tree.Mismatch(
            f"cannot restore {path}: only one of it and the model has {', '.join(differing[:20])}; "
            "set the module's strict_loading to False if that is meant"
        )

    def place(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        # `Like` allows another dtype, and tied weights that were gathered into separate tensors.
        return value if wrappers.is_wrapper(value) else Like(value, value)

    return {name: place(live.get(name)) for name in names}


def _optimizer_places(
    saved: tree.Node, place: Callable[[Any, Any], Any], has_parameter: Callable[[Any], bool], path: str
) -> dict[Any, Any]:
    places: dict[Any, Any] = dict.fromkeys(tree.children(saved))
    entries = tree.children(tree.children(saved).get("state"))
    if strangers := [str(key) for key in entries if not has_parameter(key)]:
        raise tree.Mismatch(
            f"cannot restore {path}: its optimizer has the parameters {', '.join(strangers[:20])}, "
            "and this one does not"
        )
    places["state"] = {
        key: {name: place(key, name) for name in tree.children(each)} for key, each in entries.items()
    }
    return places


def dtensor_weights(model: Module, saved: tree.Node, strict: bool, path: str) -> Target:
    """For a model of DTensors, from whole tensors or from shards."""

    def load(weights: dict[str, Any]) -> None:
        set_model_state_dict(model, weights, options=StateDictOptions(strict=False))

    return Target(_weight_places(live_weights(model), saved, strict, path), load)


def dtensor_optimizer(model: Module, optimizer: Optimizer, saved: tree.Node, path: str) -> Target:
    parameters = optimizers.parameters(optimizer)
    positions = {id(each): at for at, each in enumerate(parameters)}
    # A full checkpoint numbers the parameters in the model's order, which need not be the optimizer's.
    at: dict[Any, int] = {name: index for index, name in enumerate(_names(model, optimizer))}
    at |= {
        index: positions[id(each)] for index, each in enumerate(model.parameters()) if id(each) in positions
    }
    groups = tree.children(tree.children(saved).get("param_groups")).values()
    saved_groups = [
        {at.get(key) for key in tree.children(tree.children(each).get("params")).values()} for each in groups
    ]
    own_groups = [[positions[id(each)] for each in group["params"]] for group in optimizer.param_groups]
    if saved_groups != list(map(set, own_groups)):
        raise tree.Mismatch(
            f"cannot restore {path}: its optimizer has other parameters or groups than this one"
        )

    def place(key: Any, name: Any) -> Like:
        return Like(parameters[at[key]], optimizer.state.get(parameters[at[key]], {}).get(name))

    def load(state: dict[str, Any]) -> None:
        state["state"] = {at[key]: each for key, each in state["state"].items()}
        for group, own in zip(state["param_groups"], own_groups, strict=True):
            group["params"] = own
        optimizer_state.load(optimizer, state)

    return Target(_optimizer_places(saved, place, at.__contains__, path), load)


def fsdp1_weights(model: Module, live: dict[str, Any], saved: tree.Node, strict: bool, path: str) -> Target:
    """`live` is the model's sharded state_dict()."""

    def load(weights: dict[str, Any]) -> None:
        model.load_state_dict(
            {name: _shaped_as(live.get(name), each) for name, each in weights.items()}, strict
        )

    return Target(_weight_places(as_dtensors(live), saved, strict, path), load)


def fsdp1_optimizer(
    model: Module, live: dict[str, Any], optimizer: Optimizer, saved: tree.Node, path: str
) -> Target:
    def load(state: dict[str, Any]) -> None:
        state["state"] = {
            key: {name: _shaped_as(live[key], each) for name, each in entry.items()}
            for key, entry in state["state"].items()
        }
        optimizer.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state))

    def place(key: Any, _: Any) -> Like:
        return Like(as_dtensors(live[key]), None)

    return Target(_optimizer_places(saved, place, live.__contains__, path), load)


def optimizer_nodes(root: tree.Node, count: int, path: str) -> list[tree.Node]:
    if (saved := tree.children(root).get("optimizer_states")) is None:
        raise Error(f"cannot resume from {path}: it has no optimizer state, since save_weights_only was set")
    if len(nodes := list(tree.children(saved).values())) != count:
        raise tree.Mismatch(
            f"cannot resume from {path}: it has {len(nodes)} optimizers, and this run has {count}"
        )
    return nodes
