"""Things to put in a state beside the model and the optimizer."""

import random
import sys
import warnings
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from tidemill._core import Error

T = TypeVar("T")


class RngState:
    """The global random generators of Python, numpy, PyTorch and its GPUs.

    Example:
        state = {"model": model, "optimizer": optimizer, "rng": tidemill.RngState()}
    """

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        # Asking an uninitialised CUDA would initialise it, which takes seconds and breaks later forks.
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return {
            "python": (version, np.array(words, dtype=np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": cuda,
            **({"xpu": torch.xpu.get_rng_state_all()} if torch.xpu.is_initialized() else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"].cpu())
        _set_generators(torch.cuda, state["cuda"])
        _set_generators(torch.xpu, state.get("xpu", []))


def _set_generators(kind: Any, saved: list[torch.Tensor]) -> None:
    """`kind` is torch.cuda or torch.xpu."""
    if not saved:
        return
    if len(saved) != kind.device_count():
        warnings.warn(
            f"the random state of {len(saved)} GPUs was saved and {kind.device_count()} are here, "
            "so random draws may differ from the saved run's",
            stacklevel=3,
        )
    for index, value in enumerate(saved[: kind.device_count()]):
        # Otherwise the state is only queued, and a seed that was queued earlier is applied after it.
        kind.init()
        kind.set_rng_state(value.cpu(), index)


@dataclass(frozen=True)
class Like:
    """Stands in a restore target for a tensor, or None, that is shaped and placed like `template`."""

    template: torch.Tensor
    current: object
    dtype: torch.dtype | None = None


class Gradients:
    """The `.grad` of each parameter of `model`, for a checkpoint in the middle of gradient accumulation.

    Saving or restoring it raises `Error` while FSDP2 holds gradients that are not reduced.

    Example:
        state = {"model": model, "optimizer": optimizer, "grads": tidemill.Gradients(model)}
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, torch.Tensor | None]:
        self._reshard()
        return {name: parameter.grad for name, parameter in self._model.named_parameters()}

    def load_state_dict(self, state: dict[str, torch.Tensor | None]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.grad = state[name]

    def _reshard(self) -> None:
        """FSDP2 may be showing gathered parameters, whose gradients are not the sharded ones."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        modules: list[Any] = [
            each for each in self._model.modules() if fsdp and isinstance(each, fsdp.FSDPModule)
        ]
        for module in modules:
            state = module._get_fsdp_state()
            for group in getattr(state, "_fsdp_param_groups", None) or filter(
                None, [state._fsdp_param_group]
            ):
                held = [getattr(group, "_partial_reduce_output", None)]
                for each in group.fsdp_params:
                    gathered = getattr(each, "_unsharded_param", None)
                    held += [each.unsharded_accumulated_grad, None if gathered is None else gathered.grad]
                if any(gradient is not None for gradient in held):
                    raise Error(
                        "FSDP2 holds gradients that are not reduced yet; sync them before a checkpoint"
                    )
            module.reshard()

    def _restore_target(self) -> dict[str, Like]:
        self._reshard()
        return {
            name: Like(parameter, parameter.grad, getattr(parameter, "grad_dtype", parameter.dtype))
            for name, parameter in self._model.named_parameters()
        }


@dataclass
class Replicated(Generic[T]):
    """Marks `value` as the same on every rank. It is stored once, and a save fails if the ranks differ.

    Example:
        state = {"model": model, "ema": tidemill.Replicated(ema)}
    """

    value: T
