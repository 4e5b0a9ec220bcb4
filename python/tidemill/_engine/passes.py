"""The computation of one step or evaluation, as the C++ pipeline calls it (`Layers` in engine/pipeline.h).

Nothing here reads a value from the device, so the host runs ahead of it, unless transformers' code reads one.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from tidemill._core import Error, Pipeline
from tidemill._engine.attention import Examples, cudnn
from tidemill._engine.batches import MicroBatch
from tidemill._engine.head import Head, upload
from tidemill._engine.hf.stubs import LayerCall
from tidemill._engine.hf.templates import Outputs, Templates
from tidemill._engine.memory import loss_chunk_tokens
from tidemill._engine.objectives import Computed, Objective
from tidemill._engine.random_state import RandomState
from tidemill._engine.sizes import ModelSizes


class Passes:
    def __init__(
        self,
        templates: Templates,
        pipeline: Pipeline,
        sizes: ModelSizes,
        batches: Sequence[MicroBatch],
        objective: Objective,
        *,
        training: bool = True,
        kept_layers: int = 0,
        label_tokens: int | None = None,
    ) -> None:
        """`label_tokens` is what the mean is over, if that is more than these batches' labels."""
        self._templates = templates
        self._pipeline = pipeline
        self._width = sizes.hidden_size
        self._chunk = loss_chunk_tokens(sizes.vocab_size, templates.device.type)
        self._batches = batches
        self._objective = objective
        self._training = training
        self._first_kept = len(templates.layers) - kept_layers
        self._label_tokens = label_tokens or sum(batch.label_tokens for batch in batches)
        self.padded_tokens = sum(batch.targets.numel() for batch in batches)
        self.input_bytes = self.padded_tokens * self._width * templates.dtype.itemsize
        # Once `loss` has run.
        self.computed = Computed()

        # By micro-batch, and then by layer.
        self._calls: list[list[LayerCall]] = []
        self._router_logits: list[list[list[torch.Tensor]]] = [[] for _ in batches]
        # By micro-batch.
        self._embedded: list[torch.Tensor] = []
        self._may_plan: list[bool] = []
        self._hidden_gradients: list[torch.Tensor] = []
        # By layer.
        self._random: list[RandomState] = []
        # By layer and micro-batch: the input and the outputs of a graph that waits for its backward pass.
        self._kept: dict[tuple[int, int], tuple[torch.Tensor, Outputs]] = {}

    def close(self) -> None:
        """An error's traceback holds this object, perhaps while the caller tries a smaller step."""
        for held in (self._calls, self._router_logits, self._embedded, self._hidden_gradients, self._kept):
            held.clear()

    def embed(self) -> bool:
        self._templates.expansion.expand(0)
        for batch, first_input in zip(self._batches, self._split(self._input(0)), strict=True):
            inputs = {key: self._upload(value) for key, value in batch.inputs.items()}
            examples = None
            if batch.lengths:
                starts = torch.tensor([0, *accumulate(batch.lengths)], dtype=torch.int32, device="cpu")
                examples = Examples(batch.lengths, self._upload(starts))
            shapes = examples.runs if examples else [(batch.targets.shape[0], batch.targets.shape[1])]
            self._may_plan.append(len(shapes) == 1 and self._templates.plans.admit(*shapes[0]))
            with torch.set_grad_enabled(self._training):
                hidden, calls = self._templates.outside.embed(inputs, examples)
            self._store(first_input, hidden)
            self._calls.append(calls)
            if hidden.requires_grad:
                self._embedded.append(hidden)
        return bool(self._embedded)

    @torch.no_grad()
    def forward(self, layer: int) -> None:
        self._templates.expansion.expand(layer + 1)
        self._random.append(RandomState(self._templates.device))
        outputs = self._split(self._input(layer + 1))
        for index, hidden in enumerate(self._split(self._input(layer))):
            output, logits = self._run(layer, index, hidden.data)
            self._store(outputs[index], output)
            self._router_logits[index].append(logits if self._training else [])

    def loss(self) -> None:
        hidden, gradient = self._input(len(self._templates.layers)), None
        if self._training:
            gradient = torch.zeros_like(hidden)
            self._hidden_gradients = self._split(gradient)
            self._templates.gradients[0].begin()
        head = Head(self._templates, self._batches, hidden, gradient, chunk_tokens=self._chunk)
        self.computed = self._objective(head, self._label_tokens)
        if self._training:
            self._add_router_loss()

    def backward(self, layer: int) -> None:
        self._templates.expansion.expand(layer + 1)
        self._templates.gradients[layer + 1].begin()
        resume = RandomState(self._templates.device)
        try:
            self._random[layer].restore()
            for index, hidden in enumerate(self._split(self._input(layer))):
                self._differentiate(layer, index, hidden)
        finally:
            resume.restore()
        self._templates.gradients[layer + 1].end()

    def embed_backward(self) -> None:
        for hidden, gradient in zip(self._embedded, self._hidden_gradients, strict=False):
            hidden.backward(gradient)
        self._templates.gradients[0].end()

    def _run(self, layer: int, index: int, hidden: torch.Tensor) -> Outputs:
        templates = self._templates
        keep = layer >= self._first_kept and (bool(self._embedded) or any(templates.trains[1 : layer + 2]))
        # A compiled layer has other kernels without requires_grad. So has SDPA, and they draw different
        # dropout masks. In both cases this pass must look just like the recomputation, and drop its graph.
        tracked = self._training and (keep or templates.has_dropout or templates.fused)
        with torch.set_grad_enabled(tracked), cudnn(self._may_plan[index]):
            output, logits = templates.run(layer, hidden.requires_grad_(tracked), self._calls[index][layer])
        if keep:
            self._kept[layer, index] = hidden, (output, logits)
        return output.detach(), [tensor.detach() for tensor in logits]

    def _add_router_loss(self) -> None:
        """Leaves in each saved router logit's `.grad` what its layer's backward must be fed."""
        router = self._templates.router
        for batch, layers in zip(self._batches, self._router_logits, strict=True):
            logits = [tensor.requires_grad_() for layer in layers for tensor in layer]
            if router and logits:
                # Given no mask, transformers would call bincount, which waits for the device.
                mask = self._upload(torch.ones_like(batch.targets) if batch.mask is None else batch.mask)
                loss = router(logits, mask) * (batch.label_tokens / self._label_tokens)
                self.computed = self.computed._replace(loss=self.computed.loss + loss.detach())
                loss.backward()

    def _differentiate(self, layer: int, index: int, hidden: torch.Tensor) -> None:
        if (layer, index) in self._kept:
            hidden, (output, logits) = self._kept.pop((layer, index))
        else:
            hidden = hidden.data.requires_grad_()
            with cudnn(self._may_plan[index]):
                output, logits = self._templates.recompute(layer, hidden, self._calls[index][layer])
        gradient = self._hidden_gradients[index]
        router_gradients = [saved.grad for saved in self._router_logits[index].pop()]
        torch.autograd.backward([output, *logits], [gradient, *router_gradients])
        assert hidden.grad is not None
        gradient.copy_(hidden.grad)

    def _input(self, layer: int) -> torch.Tensor:
        return (
            torch.from_dlpack(self._pipeline.input(layer)).view(self._templates.dtype).view(-1, self._width)
        )

    def _split(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        parts = tokens.split([batch.targets.numel() for batch in self._batches])
        return [part.view(*batch.targets.shape, -1) for part, batch in zip(parts, self._batches, strict=True)]

    def _store(self, place: torch.Tensor, hidden: torch.Tensor) -> None:
        if hidden.shape != place.shape or hidden.dtype != place.dtype:
            raise Error(
                f"cannot train {self._templates.model.config.model_type} a layer at a time: its hidden state "
                f"is {hidden.dtype}{list(hidden.shape)}, where {place.dtype}{list(place.shape)} was expected"
            )
        place.copy_(hidden.detach())

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return upload(tensor, self._templates.device)


class IdlePasses(Passes):
    """For a rank without labels, whose gradient is zero."""

    def embed(self) -> bool:
        return False

    def forward(self, layer: int) -> None:
        pass

    def loss(self) -> None:
        pass

    def backward(self, layer: int) -> None:
        self._clear(layer + 1)

    def embed_backward(self) -> None:
        self._clear(0)

    def _clear(self, block: int) -> None:
        if self._templates.trains[block]:
            torch.from_dlpack(self._pipeline.gradient(block)).zero_()


class CheckedPasses:
    """Calls `check` before each of the passes' methods."""

    def __init__(self, passes: Passes, check: Callable[[], None]) -> None:
        self._passes, self._check = passes, check

    def __getattr__(self, name: str) -> Any:
        self._check()
        return getattr(self._passes, name)
