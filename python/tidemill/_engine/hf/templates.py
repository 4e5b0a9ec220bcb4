"""transformers' layers as stateless templates: modules whose parameters are views of the device's slots.

The views hold a layer's weights only while the pipeline says so, and the pipeline's writes do not pass
through PyTorch, so they trip no version counter.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from tidemill._core import Pipeline
from tidemill._engine import lora
from tidemill._engine.attention import Plans
from tidemill._engine.expansion import Expansion
from tidemill._engine.fusion import Function, Fused, direction, uncompiled, without_base
from tidemill._engine.gradients import block_gradients
from tidemill._engine.hf import families
from tidemill._engine.hf.router import RouterLoss
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.hf.stubs import LayerCall, StubbedModel
from tidemill._engine.linear import AccumulatingLinear, LastProduct
from tidemill._engine.loss import cross_entropy
from tidemill._engine.random_state import RandomState
from tidemill._engine.slices import Slicer
from tidemill._engine.state import HostState

# A layer's output, and its routers' logits.
Outputs = tuple[torch.Tensor, list[torch.Tensor]]
# These loop over experts or over chunks of tokens, which the compiler would unroll anew for each batch.
_NEVER_COMPILED = ("experts", "linear_attn")


class Templates:
    def __init__(
        self,
        skeleton: Skeleton,
        state: HostState,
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
        self.has_dropout = families.has_dropout(skeleton.config) or any(
            each.dropout for each in skeleton.targets
        )
        self._dropout = True
        self.outside = StubbedModel(skeleton, tuple_length)
        self.router = RouterLoss(skeleton) if router_loss else None
        self.plans = Plans()
        self.slicer = Slicer()
        for module in skeleton.feed_forwards:
            self.slicer.attach(module)
        self._pipeline = pipeline
        self.expansion = Expansion(skeleton, state, pipeline, device, dtype)
        self._last_products = [LastProduct() for _ in skeleton.blocks]
        self._fused_layer = Fused("the layers", _forward, device, dtype) if compile else None
        self._fused_loss = Fused("the loss", cross_entropy, device, dtype) if compile else None
        for name, module in self.model.named_modules() if compile else ():
            if name.rpartition(".")[2] in _NEVER_COMPILED:
                module.__class__ = uncompiled(module.__class__)

        none = torch.empty(0, dtype=dtype, device=device)
        self.trains = [any(weight.trainable for weight in block) for block in skeleton.blocks]
        slots = [
            torch.from_dlpack(pipeline.gradient(index)).view(dtype) if trains else none
            for index, trains in enumerate(self.trains)
        ]
        self.gradients = block_gradients(slots)
        self._parameters = [self._bind(skeleton, state, block) for block in range(len(skeleton.blocks))]
        for target in skeleton.targets:
            lora.activate(self.model, target)
        self.resident: Sequence[int] | None = ()

    def _bind(self, skeleton: Skeleton, state: HostState, block: int) -> list[tuple[nn.Parameter, Weight]]:
        bound = []
        for weight in skeleton.blocks[block]:
            parameter = nn.Parameter(self.expansion.view(block, weight), weight.trainable)
            bound.append((parameter, weight))
            start = state.offsets[weight.name][0]
            total = self.gradients[block].attach(parameter, start) if weight.trainable else None
            for name in weight.names:
                skeleton.assign(name, parameter)
                owner, _, attribute = name.rpartition(".")
                module = self.model.get_submodule(owner)
                if type(module) is nn.Linear and attribute == "weight" and not weight.merged_adapter:
                    AccumulatingLinear.convert(module, total, self._last_products[block])
        return bound

    def turn_dropout_off(self) -> None:
        """Steps then run the modules in evaluation mode, which also stops a router's jitter."""
        self._dropout = self.has_dropout = False

    def set_mode(self, *, training: bool) -> None:
        if self.model.training != (mode := training and self._dropout):
            self.model.train(mode)

    def keep_weights(self, layers: Sequence[int]) -> None:
        """Makes these layers resident on the device, and no others."""
        if layers == self.resident:
            return
        self.resident = None  # If this is interrupted, the next call binds everything again.
        self._pipeline.keep_weights(set(layers))
        for block, parameters in enumerate(self._parameters):
            for parameter, weight in parameters:
                parameter.data = self.expansion.view(block, weight)
        self.resident = layers

    @property
    def fused(self) -> bool:
        """Whether training runs the layers through `torch.compile`. Evaluation never does."""
        return bool(self._fused_layer and self._fused_layer.trusted)

    def run(self, layer: int, hidden: torch.Tensor, call: LayerCall) -> Outputs:
        """For the forward pass, during which the block's gradient is free to be overwritten."""
        run = partial(self._run, layer, hidden, call)
        if self._fused_layer and torch.is_grad_enabled():
            return self._fused_layer.run(run, partial(self._trial, layer, hidden, call))
        return run(_forward)

    def recompute(self, layer: int, hidden: torch.Tensor, call: LayerCall) -> Outputs:
        """Like `run`, but the output is good only for calling backward."""
        last, run = self._last_products[layer + 1], partial(self._run, layer, hidden, call)
        if self.fused and not last.observed:
            random = RandomState(self.device)
            last.recompute(partial(run, _forward))
            random.restore()
        return last.recompute(partial(run, self._fused_layer.function if self._fused_layer else _forward))

    def loss(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The sum of the cross-entropies, from the last layer's output for these tokens."""
        logits, targets = without_base(self.outside.logits(hidden)), without_base(targets)
        if not (self._fused_loss and torch.is_grad_enabled()):
            return cross_entropy(logits, targets)

        def trial(function: Function) -> list[torch.Tensor]:
            leaf = logits.detach().requires_grad_()
            loss = function(leaf, targets)
            return [loss, *torch.autograd.grad(loss, leaf)]

        loss: torch.Tensor = self._fused_loss.run(lambda function: function(logits, targets), trial)
        return loss

    def _run(self, layer: int, hidden: torch.Tensor, call: LayerCall, function: Function) -> Outputs:
        if self.router:
            self.router.take_logits()  # An interrupted step may have left some.
        output = function(self.layers[layer], hidden, call.args, call.kwargs)
        logits = self.router.take_logits() if self.router else []
        return output[0] if isinstance(output, tuple | list) else output, logits

    def _trial(
        self, layer: int, hidden: torch.Tensor, call: LayerCall, function: Function
    ) -> list[torch.Tensor]:
        self.gradients[layer + 1].begin()
        leaf = hidden.data.requires_grad_()
        output, logits = self._run(layer, leaf, call, function)
        torch.autograd.backward([output, *logits], [direction(each) for each in (output, *logits)])
        assert leaf.grad is not None
        return [output, leaf.grad, *self.gradients[layer + 1].sums()]


def _forward(layer: nn.Module, hidden: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, hidden, *args, **kwargs)  # The instance's own forward is the stub.
