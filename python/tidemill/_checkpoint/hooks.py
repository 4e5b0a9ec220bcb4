"""The hooks around every optimizer step: the fence before it, and a note of it until it has ended."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tidemill import _tensors
from tidemill._checkpoint import dynamo, pending, steps
from tidemill._checkpoint.aliases import Watcher
from tidemill._state import optimizers, owners

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Whether an optimizer writes through `.data` before it calls its closure.
_writes_data: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()


def _takes_closure(kind: type[Optimizer]) -> bool:
    return list(inspect.signature(kind.step).parameters)[1:2] == ["closure"]


def _is_pytorchs(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _versions(optimizer: Optimizer) -> int:
    return sum(map(_tensors.version, optimizers.parameters(optimizer)))


class _Start:
    """The parameters as a step with a closure finds them. Writes through `.data` are looked for only in an
    optimizer's first such step, and taken to be its habit."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._versions = _versions(optimizer)
        self._watcher = None if optimizer in _writes_data else Watcher(optimizers.parameters(optimizer))

    def has_written(self, optimizer: Optimizer) -> bool:
        if self._watcher:
            _writes_data[optimizer] = bool(self._watcher.stop())
        return _writes_data[optimizer] or self._versions != _versions(optimizer)


@torch._disable_dynamo
def _begin_update(optimizer: Optimizer) -> None:
    # In this order, so that a save on another thread either sees the note or is fenced.
    steps.begin(optimizer)
    pending.fence_all(loop=True)


@torch._disable_dynamo
def _enter_closure(optimizer: Optimizer, starts: list[_Start]) -> None:
    """Forward and backward are no part of the update, unless it has begun, as SAM's has."""
    if starts and not starts.pop().has_written(optimizer):
        steps.end(optimizer)


@torch._disable_dynamo
def _prepare(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    optimizers.stepped.add(optimizer)
    owners.note_step(optimizer)
    closure: Callable[..., Any] | None = (
        args[1] if len(args) > 1 and _takes_closure(type(optimizer)) else kwargs.get("closure")
    )
    if not callable(closure):
        _begin_update(optimizer)
        return None
    starts = []
    # PyTorch's own optimizers write nothing before they call the closure. Others may, and so may a hook.
    if (
        len(_global_optimizer_pre_hooks) > 1
        or optimizer._optimizer_step_pre_hooks
        or not _is_pytorchs(optimizer)
    ):
        if id(optimizer) not in steps.begun:
            starts.append(_Start(optimizer))
        _begin_update(optimizer)

    def fenced(*closure_args: Any, **closure_kwargs: Any) -> Any:
        _enter_closure(optimizer, starts)
        loss = closure(*closure_args, **closure_kwargs)
        _begin_update(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": fenced}
    return (args[0], fenced, *args[2:]), kwargs


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    # A graph that must stay whole is broken only for a fence.
    if torch.compiler.is_compiling() and dynamo.wants_one_graph() and not pending.unsettled:
        return None
    return _prepare(optimizer, args, kwargs)


@torch._disable_dynamo
def _conclude(optimizer: Optimizer) -> None:
    # A subclass's step may call its parent's, which runs the hooks too.
    if steps.depth(optimizer) > 1:
        return
    if torch._C._current_graph_task_id() < 0:
        steps.end(optimizer)
    else:  # Each parameter has an optimizer, which steps when backward gets there.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: steps.end(optimizer))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if steps.begun:
        _conclude(optimizer)


# First, so that every other hook runs behind the fence.
_pre_hooks: Any = _global_optimizer_pre_hooks
_pre_hooks.move_to_end(register_optimizer_step_pre_hook(_before_step).id, last=False)
register_optimizer_step_post_hook(_after_step)
