"""transformers' layers as stateless templates: modules whose parameters are views of the device's slots.

A layer is always uploaded to the same slot, so it is bound once. The views hold its weights only while the
pipeline says so, and the pipeline's writes do not pass through PyTorch, so they trip no version counter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tidemill._core import HostOptimizer, Pipeline
from tidemill._engine.gradients import GradientSum, block_gradients
from tidemill._engine.hf import families
from tidemill._engine.hf.router import RouterLoss
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.stubs import LayerCall, StubbedModel
from tidemill._engine.linear import AccumulatingLinear, LastProduct


class Templates:
    def __init__(
        self,
        skeleton: Skeleton,
        optimizer: HostOptimizer,
        pipeline: Pipeline,
        *,
        device: torch.device,
        dtype: torch.dtype,
        tuple_length: int,
        router_loss: bool,
        compile: bool,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.model = skeleton.model
        self.layers = skeleton.layers
        self.has_dropout = families.has_dropout(skeleton.config)
        self.outside = StubbedModel(skeleton, tuple_length)
        self.router = RouterLoss(skeleton) if router_loss else None
        self._last_products = [LastProduct() for _ in skeleton.blocks]
        self._forward: Callable[..., Any] = _forward
        if compile:
            # Inductor's own generator would not promise the same dropout in forward and recomputation.
            self._forward = torch.compile(_forward, options={"fallback_random": True})

        none = torch.empty(0, dtype=dtype, device=device)
        slots = [
            torch.from_dlpack(pipeline.gradient(index)).view(dtype)
            if any(weight.trainable for weight in block)
            else none
            for index, block in enumerate(skeleton.blocks)
        ]
        self.gradients = block_gradients(slots)
        for index, block in enumerate(skeleton.blocks):
            if block:
                self._bind(
                    skeleton,
                    optimizer,
                    index,
                    torch.from_dlpack(pipeline.weights(index)).view(dtype),
                    compile,
                )

    def _bind(
        self, skeleton: Skeleton, optimizer: HostOptimizer, block: int, slot: torch.Tensor, compile: bool
    ) -> None:
        totals: dict[str, GradientSum | None] = {}
        for index, weight in enumerate(skeleton.blocks[block]):
            start = optimizer.offset(block, index)
            place = slice(start, start + weight.shape.numel())
            # `.data` gives each view a version counter of its own, and no base for the compiler to guard.
            parameter = nn.Parameter(slot[place].view(weight.shape).data, weight.trainable)
            total = self.gradients[block].attach(parameter, start) if weight.trainable else None
            for name in weight.names:
                skeleton.assign(name, parameter)
                totals[name] = total
        if compile and block > 0:
            return
        for name, total in totals.items():
            owner, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(owner)
            if type(module) is nn.Linear and attribute == "weight":
                module.forward = AccumulatingLinear(module, total, self._last_products[block])  # type: ignore[method-assign]

    def run(
        self, layer: int, hidden: torch.Tensor, call: LayerCall
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The layer's output and its routers' logits."""
        if self.router:
            self.router.take_logits()  # An interrupted step may have left some.
        output = self._forward(self.layers[layer], hidden, call.args, call.kwargs)
        logits = self.router.take_logits() if self.router else []
        return output[0] if isinstance(output, tuple | list) else output, logits

    def recompute(
        self, layer: int, hidden: torch.Tensor, call: LayerCall
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Like `run`, but the output is good only for calling backward."""
        if self._forward is not _forward:
            return self.run(layer, hidden, call)
        return self._last_products[layer + 1].recompute(partial(self.run, layer, hidden, call))


def _forward(layer: nn.Module, hidden: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, hidden, *args, **kwargs)  # The instance's own forward is the stub.
