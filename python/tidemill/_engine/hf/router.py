"""The load-balancing loss of a mixture of experts, which depends on every layer's router at once."""

import sys
from functools import partial
from typing import Any

import torch

from tidemill._core import Error
from tidemill._engine.hf.skeleton import Skeleton


def wants_router_loss(skeleton: Skeleton, choice: bool | None) -> bool:
    available = _recorder(skeleton) is not None and _loss_function(skeleton) is not None
    if choice and not available:
        raise Error(f"router_loss=True, but transformers has no router loss for {skeleton.config.model_type}")
    if choice is None:
        choice = getattr(skeleton.config.get_text_config(), "output_router_logits", False)
    return bool(choice) and available


class RouterLoss:
    def __init__(self, skeleton: Skeleton) -> None:
        model = skeleton.model
        # A multimodal class reads these from its config.
        self._settings = model if hasattr(model, "router_aux_loss_coef") else model.config.get_text_config()
        self._function = _loss_function(skeleton)
        self._captured: list[torch.Tensor] = []
        recorder = _recorder(skeleton)
        kind = getattr(recorder, "target_class", recorder)
        part = (getattr(recorder, "layer_name", None) or "").strip(".")
        for name, module in model.named_modules():
            if isinstance(module, kind) and (not part or f".{part}." in name + "."):
                module.register_forward_hook(partial(_capture, self._captured, getattr(recorder, "index", 1)))

    def take_logits(self) -> list[torch.Tensor]:
        """Those of the routers that have run since the last call."""
        logits = self._captured.copy()
        self._captured.clear()
        return logits

    def __call__(self, logits: list[torch.Tensor], mask: torch.Tensor | None) -> torch.Tensor:
        settings = self._settings
        balance = self._function(tuple(logits), settings.num_experts, settings.num_experts_per_tok, mask)
        loss: torch.Tensor = settings.router_aux_loss_coef * balance
        return loss


def _capture(into: list[torch.Tensor], index: int, _module: Any, _args: Any, output: Any) -> None:
    into.append(output[index] if isinstance(output, tuple) else output)


def _recorder(skeleton: Skeleton) -> Any:
    return (skeleton.model.get_decoder()._can_record_outputs or {}).get("router_logits")


def _loss_function(skeleton: Skeleton) -> Any:
    return getattr(sys.modules[type(skeleton.model).__module__], "load_balancing_loss_func", None)
