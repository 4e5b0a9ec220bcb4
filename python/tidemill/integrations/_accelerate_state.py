"""Stand-ins that put the objects of an Accelerator in a state."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from tidemill._core import Error
from tidemill._state import shards
from tidemill._state.extras import Like


class Replicas(Module):
    """Stores nothing. As torch.compile's wrapper does, it shows a save which parameters DDP replicates."""

    def __init__(self, wrapped: Module) -> None:
        super().__init__()
        self._orig_mod = getattr(wrapped, "_orig_mod", wrapped)

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return {}


class Accumulated:
    """The gradients of a model in the middle of accumulation, with those that FSDP2 has not reduced yet."""

    def __init__(self, model: Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        unreduced = [_unreduced(each) for _, each in self._sharded()]
        if any(map(shards.is_dtensor, unreduced)):
            raise Error(
                "cannot save in the middle of gradient accumulation with both FSDP2 and tensor parallelism; "
                "save when accelerator.sync_gradients is true"
            )
        return {"reduced": [each.grad for each in self._parameters()], "unreduced": unreduced}

    def _restore_target(self) -> dict[str, Any]:
        reduced = [Like(each, each.grad) for each in self._parameters()]
        return {"reduced": reduced, "unreduced": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        for parameter, gradient in zip(self._parameters(), state["reduced"], strict=True):
            parameter.grad = gradient
        if not any(each is not None for each in state["unreduced"]):
            return
        if len(sharded := list(self._sharded())) != len(state["unreduced"]):
            raise Error(
                "the state was saved under FSDP2 in the middle of gradient accumulation, so it resumes only "
                "with the same modules sharded"
            )
        for (module, each), gradient in zip(sharded, state["unreduced"], strict=True):
            if gradient is not None:
                _set_unreduced(module, each, gradient.to(each.device))
        self._parameters()

    def clear(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None
        for _, each in self._sharded():
            if hasattr(each, "_unsharded_param"):
                each._unsharded_param.grad = None
            if "unsharded_accumulated_grad" in vars(each):
                each.unsharded_accumulated_grad = None

    def _parameters(self) -> list[torch.nn.Parameter]:
        """After a forward pass, FSDP2 may be showing gathered ones."""
        for module in self._fsdp_modules():
            module.reshard()
        return list(self._model.parameters())

    def _fsdp_modules(self) -> list[Any]:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        return [each for each in self._model.modules() if fsdp and isinstance(each, fsdp.FSDPModule)]

    def _sharded(self) -> Iterator[tuple[Any, Any]]:
        """FSDP2's record of each parameter, with its module. Modules sharded together share theirs."""
        states = {id(each._get_fsdp_state()): each for each in self._fsdp_modules()}
        for module in states.values():
            state = module._get_fsdp_state()
            for group in getattr(state, "_fsdp_param_groups", None) or filter(
                None, [state._fsdp_param_group]
            ):
                yield from ((module, each) for each in group.fsdp_params)


def _unreduced(record: Any) -> Any:
    accumulated = vars(record).get("unsharded_accumulated_grad")
    gathered = getattr(record, "_unsharded_param", None)
    return gathered.grad if accumulated is None and gathered is not None else accumulated


def _set_unreduced(module: Any, record: Any, gradient: torch.Tensor) -> None:
    if "unsharded_accumulated_grad" in vars(record):
        record.unsharded_accumulated_grad = gradient
        return
    # A newer PyTorch accumulates in the gathered parameter, which exists once it has been gathered.
    if not hasattr(record, "_unsharded_param"):
        module.unshard()
        module.reshard()
    record._unsharded_param.grad = gradient
