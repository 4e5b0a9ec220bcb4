"""Objects whose `state_dict()` is not their whole state, or is not up to date, refused or named."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tidemill import _tensors
from tidemill._core import Error
from tidemill._state import optimizers, owners, shards

_MAKE_STATE = frozenset({"state_dict", "_save_to_state_dict", "get_extra_state"})
# By name, so that nothing is imported. Older releases of DeepSpeed give their optimizers no common base.
_DEEPSPEED = {
    *("DeepSpeedEngine", "DeepSpeedOptimizer", "ZeROOptimizer", "DeepSpeedZeroOptimizer"),
    *("DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer", "FP16_Optimizer", "FP16_UnfusedOptimizer"),
    "DeepSpeedOptimizerWrapper",
}
_DEEPSPEED_CURE = "use the engine's save_checkpoint and load_checkpoint, with tidemill.integrations.deepspeed"

_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@lru_cache(maxsize=1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(each.__name__ for each in kind.__mro__)


def _is_deepspeeds(value: Any) -> bool:
    kind: type = type(value)
    return not _DEEPSPEED.isdisjoint(_class_names(kind))


def _is_zero(value: Any) -> bool:
    kind: type = type(value)
    return "ZeroRedundancyOptimizer" in _class_names(kind)


def is_optimizer(value: object) -> bool:
    """A subclass that skips Optimizer.__init__ may have no parameters, and is then like any other object."""
    return isinstance(value, Optimizer) and hasattr(optimizers.innermost(value), "param_groups")


def refusal(value: Any) -> str | None:
    """Why the object can be neither saved nor restored, if so."""
    is_module = isinstance(value, Module)
    for each in value.modules() if is_module and "deepspeed" in sys.modules else [value]:
        if _is_deepspeeds(each):
            return (
                f"DeepSpeed's {type(each).__name__} is not supported, since its state_dict() lacks what "
                f"training needs to go on; {_DEEPSPEED_CURE}. For the weights alone, put engine.module in "
                "the state"
            )
    if is_module and (kind := _legacy_sharding(value)):
        return (
            f"FSDP1's {kind} gives ShardedTensors, which are not supported; use FULL_STATE_DICT, or FSDP2's "
            "fully_shard"
        )
    if is_module and hasattr(next(value.parameters(), None), "ds_shape"):
        for name, parameter in value.named_parameters():
            if parameter.shape != getattr(parameter, "ds_shape", parameter.shape):
                return (
                    f"DeepSpeed's ZeRO stage 3 has partitioned {name}, so it is empty here; "
                    f"{_DEEPSPEED_CURE}, or do this inside deepspeed.zero.GatheredParameters"
                )
    return None


def _legacy_sharding(module: Module) -> str | None:
    """Over a device mesh, FSDP1 gives DTensors instead."""
    settings = vars(module)
    kind = getattr(settings.get("_state_dict_type"), "name", None)
    as_dtensors = getattr(settings.get("_state_dict_config"), "_use_dtensor", False)
    return kind if kind == "LOCAL_STATE_DICT" or (kind == "SHARDED_STATE_DICT" and not as_dtensors) else None


def state_to_save(value: Any, path: str) -> Any:
    reason = refusal(value)
    inner = optimizers.innermost(value) if isinstance(value, Optimizer) else value
    if _is_zero(inner) and not owners.is_consolidated(inner):
        reason = (
            "a ZeroRedundancyOptimizer has its state on all ranks, and this one has not gathered it since "
            "its last step; call consolidate_state_dict(to=0) on every rank, then save on rank 0 alone, "
            "without group="
        )
    if reason:
        raise Error(f"cannot save {path or 'the state'}: {reason}")
    if not (isinstance(value, Module) and _is_sharded_and_stock(value)):
        return value.state_dict()
    # Detaching DTensors would be a quarter of the save's stall, and they are stored the same without it.
    state = value.state_dict(keep_vars=True)
    for key, item in state.items():
        if not shards.is_dtensor(item) or type(item._local_tensor) is not torch.Tensor:
            state[key] = item.detach()
    return state


def _is_sharded_and_stock(root: Module) -> bool:
    """Whether it has DTensors, and only PyTorch's own code would see the parameters in its state_dict()."""
    if not shards.is_dtensor(next(root.parameters(), None)):
        return False
    modules = [root]
    for module in modules:
        if module._state_dict_hooks or not _MAKE_STATE.isdisjoint(vars(module)):
            return False
        modules += (each for each in module._modules.values() if each is not None)
    kinds = set(map(type, modules))
    return all(getattr(kind, name) is getattr(Module, name) for kind in kinds for name in _MAKE_STATE)


def warn_of_partitions(weights: dict[Any, Any], name: str, stacklevel: int) -> None:
    """Of a module's bare state_dict(), whose tensors have lost DeepSpeed's marks."""
    for key, item in weights.items() if "deepspeed" in sys.modules else ():
        if type(item) is torch.Tensor and item.shape == (0,) and str(key).endswith("weight"):
            return warnings.warn(
                f"{key} in {name} is empty, as DeepSpeed's ZeRO stage 3 leaves a weight that it has "
                f"partitioned; {_DEEPSPEED_CURE}",
                stacklevel=stacklevel + 1,
            )
    return None


def parameter_shapes(parameters: list[torch.Tensor], path: str) -> list[torch.Size]:
    try:
        return [each.shape for each in parameters]
    except RuntimeError:
        reason = "it has parameters of a lazy module; run one forward pass first"
        raise Error(f"cannot save {path or 'the state'}: {reason}") from None


def overwritten_by_deepspeed(weights: Iterable[object], path: str) -> list[str]:
    """A warning if a DeepSpeed engine's optimizer may keep master copies of these restored weights."""
    if "deepspeed" not in sys.modules:
        return []
    owners.search()
    engines = [each for each in owners.known(Module) if _is_deepspeeds(vars(each).get("optimizer"))]
    theirs = _addresses(each for engine in filter(_is_deepspeeds, engines) for each in engine.parameters())
    if not theirs or theirs.isdisjoint(_addresses(weights)):
        return []
    return [
        f"the weights of {path or 'the state'} were restored, but DeepSpeed's next step will overwrite them "
        f"from its copies. Restore before deepspeed.initialize, or {_DEEPSPEED_CURE}"
    ]


def _addresses(values: Iterable[Any]) -> set[int]:
    return {each.data_ptr() for each in values if _tensors.is_plain(each)} - {0}


def unclaimed_state(optimizer: Optimizer, path: str) -> list[str]:
    """A warning if loading has left state under a number, as in a Lookahead that saves parameters' ids."""
    if not any(type(key) is int for _, each in nested(optimizer) for key in vars(each).get("state", ())):
        return []
    return [
        f"{type(optimizer).__name__}.load_state_dict found no parameter for some of the state of "
        f"{path or 'the optimizer'}, which is lost; make its state_dict() number parameters by position"
    ]


def nested(optimizer: Optimizer) -> Iterator[tuple[str, Optimizer]]:
    """The optimizer, and those that it wraps or contains, each with the attributes that lead to it."""
    found: list[tuple[str, Optimizer]] = [("", optimizer)]
    for path, each in found:  # It grows.
        yield path, each
        for name, item in vars(each).items():
            held: Any = {"": item}
            if isinstance(item, list | tuple) and item and isinstance(item[0], Optimizer):
                held = {f"[{index}]": one for index, one in enumerate(item)}
            elif type(item) is dict and isinstance(next(iter(item.values()), None), Optimizer):
                held = {f"[{key!r}]": one for key, one in item.items()}
            for suffix, one in held.items():
                if isinstance(one, Optimizer) and all(one is not other for _, other in found):
                    found.append((f"{path}.{name}{suffix}", one))


def warn_of_unsaved_state(
    optimizer: Optimizer, path: str, given: int, is_saved: Callable[[torch.Tensor], bool]
) -> None:
    """A wrapper's state_dict() may leave out its own state, or that of an optimizer in it, as SAM's does.

    It gave `given` tensors, which may be copies. Each wrapper is checked once, when it has stepped.
    """
    if optimizer in _checked or not (held := _state_tensors(optimizer)):
        return
    _checked.add(optimizer)
    if given >= len({id(tensor) for tensors in held.values() for tensor in tensors}):
        return
    for attribute, tensors in held.items():
        if tensors and not any(map(is_saved, tensors)):
            name = type(optimizer).__name__
            cure = f"add its {attribute} to the state" if attribute else "extend its state_dict to hold that"
            warnings.warn(
                f"the state_dict() of {path or 'the optimizer'} leaves out {name}{attribute}.state, "
                f"so a resumed run will differ; {cure}",
                stacklevel=2,
            )


def _state_tensors(optimizer: Optimizer) -> dict[str, list[torch.Tensor]]:
    """Of each optimizer in a wrapper. Nothing if they all share one state."""
    states = {
        id(state): (path, state) for path, each in nested(optimizer) if (state := vars(each).get("state"))
    }
    own = getattr(optimizer, "state", None)
    if states.keys() <= {id(own)} or _is_zero(optimizer):
        return {}
    return {
        path: [
            item
            for entry in state.values()
            if isinstance(entry, dict)
            for item in entry.values()
            if isinstance(item, torch.Tensor)
        ]
        for path, state in states.values()
    }
