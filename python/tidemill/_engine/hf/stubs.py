"""Runs the parts of a model's own forward that lie before and after its layers.

The layers are replaced by stubs. So masks, rotary tables, embedding scales, the final norm, soft-capping and
tying all come from transformers' code for the family, and none is written again here.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tidemill._core import Error
from tidemill._engine.attention import Examples
from tidemill._engine.hf import attention, families
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.random_state import RandomState


@dataclass(frozen=True)
class LayerCall:
    """A layer's arguments, apart from the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _ReachedLastLayer(Exception):
    pass


class _Stub:
    """Shared by all layers. It does not refer to the model, so no cycle keeps the device's memory alive."""

    def __init__(self, tuple_length: int) -> None:
        self.tuple_length = tuple_length
        self.handler: Callable[[int, torch.Tensor, LayerCall], torch.Tensor] | None = None

    def __call__(self, layer: int, /, *args: Any, **kwargs: Any) -> Any:
        assert self.handler is not None
        hidden = args[0] if args else kwargs.pop("hidden_states")
        output = self.handler(layer, hidden, LayerCall(args[1:], kwargs))
        return (output, *[None] * (self.tuple_length - 1)) if self.tuple_length else output


class StubbedModel:
    def __init__(self, skeleton: Skeleton, tuple_length: int) -> None:
        """`tuple_length` is 0 if the family's layers return a bare tensor."""
        self._model = skeleton.model
        self._layers = len(skeleton.layers)
        self._takes_ready_mask = families.is_tested(skeleton.config)
        if families.takes_examples(skeleton.config):
            self._model.config._attn_implementation = attention.NAME
        self._stub = _Stub(tuple_length)
        for index, layer in enumerate(skeleton.layers):
            layer.forward = partial(self._stub, index)

    def embed(
        self, inputs: dict[str, torch.Tensor], examples: Examples | None
    ) -> tuple[torch.Tensor, list[LayerCall]]:
        """The first layer's input, and every layer's other arguments."""
        if examples:
            # transformers hands a mask of four dimensions to the layers as it is.
            stand_in = inputs["input_ids"].new_ones((1, 1, 1, 1), dtype=torch.bool)
            inputs = {**inputs, "attention_mask": stand_in}
        seen: list[torch.Tensor] = []
        calls: list[LayerCall] = []

        def record(layer: int, hidden: torch.Tensor, call: LayerCall) -> torch.Tensor:
            if layer != len(calls):
                raise self._refusal("it does not run each layer once, in order")
            if seen and hidden is not seen[0]:
                raise self._refusal("it computes between its layers")
            if any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves((call.args, call.kwargs))):
                raise self._refusal("its layers take a trained input beside the hidden state")
            if examples:
                both = call.args, call.kwargs
                call = LayerCall(*tree_map(lambda leaf: examples if leaf is stand_in else leaf, both))
                if not any(leaf is examples for leaf in tree_leaves((call.args, call.kwargs))):
                    raise self._refusal("it changes the attention mask on its way to the layers")
            seen.append(hidden)
            calls.append(call)
            if len(calls) == self._layers:
                raise _ReachedLastLayer
            return hidden

        with suppress(_ReachedLastLayer):
            self._run(record, inputs)
        if len(calls) < self._layers:
            raise self._refusal("it does not run each layer once, in order")
        return seen[0], calls

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the last layer's output for any tokens, [tokens, width], to [tokens, vocabulary]."""
        random = RandomState(hidden.device)
        # As rows of one token each, for which the masks and positions that nobody will use cost nothing.
        injected = hidden.unsqueeze(1)
        inputs = {"input_ids": torch.zeros(len(hidden), 1, dtype=torch.int64, device=hidden.device)}
        if self._takes_ready_mask:
            # Given none, transformers would wait for the device to learn whether the rows are packed.
            inputs["attention_mask"] = hidden.new_ones((len(hidden), 1, 1, 1), dtype=torch.bool)

        def inject(layer: int, _hidden: torch.Tensor, _call: LayerCall) -> torch.Tensor:
            if layer == 0:
                random.restore()  # Takes back what the embedding's dropout has just drawn.
            return injected

        logits: torch.Tensor = self._run(inject, inputs).logits
        return logits.squeeze(1)

    def _run(
        self, handler: Callable[[int, torch.Tensor, LayerCall], torch.Tensor], inputs: dict[str, torch.Tensor]
    ) -> Any:
        self._stub.handler = handler
        try:
            return self._model(**inputs, use_cache=False)
        finally:
            self._stub.handler = None

    def _refusal(self, reason: str) -> Error:
        return Error(f"cannot train {self._model.config.model_type} a layer at a time: {reason}")
