"""The fence before every optimizer step."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from tidemill._checkpoint.pending import fence_all
from tidemill._state import optimizers


def _takes_closure(kind: type[Optimizer]) -> bool:
    return list(inspect.signature(kind.step).parameters)[1:2] == ["closure"]


def before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not torch.compiler.is_compiling():
        optimizers.stepped.add(optimizer)
    closure = args[1] if len(args) > 1 and _takes_closure(type(optimizer)) else kwargs.get("closure")
    # PyTorch's own optimizers write nothing before they call the closure, which runs forward and backward.
    if not callable(closure) or not type(optimizer).step.__module__.startswith("torch.optim."):
        fence_all()
    if not callable(closure):
        return None

    def fenced(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        fence_all()
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": fenced}
    return (args[0], fenced, *args[2:]), kwargs
