"""The output matrix over the labelled tokens, a chunk at a time, so that all logits never exist at once."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from tidemill._engine.batches import IGNORED, MicroBatch
from tidemill._engine.hf.templates import Templates


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device.type != "cpu" or device.type == "cpu":
        return tensor.to(device)
    # If the system refuses, the copy waits for the GPU. The pipeline has warned, or pinned what matters.
    with suppress(RuntimeError):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


class Head:
    """`hidden` is the last layer's output, [tokens, width], and `gradient` is its gradient when training."""

    def __init__(
        self,
        templates: Templates,
        batches: Sequence[MicroBatch],
        hidden: torch.Tensor,
        gradient: torch.Tensor | None,
        *,
        chunk_tokens: int,
    ) -> None:
        self.templates, self.batches, self.device = templates, batches, templates.device
        self.training = gradient is not None
        self._hidden, self._gradient = hidden, gradient
        targets = torch.cat([batch.targets.flatten() for batch in batches])
        labelled = (targets != IGNORED).nonzero().flatten()
        # On the host, for the labelled tokens only.
        self.targets = targets[labelled]
        self.chunks = -(-len(labelled) // chunk_tokens)
        self._rows = self.split(labelled)

    def split(self, by_label: torch.Tensor) -> Sequence[torch.Tensor]:
        """Each chunk's part, on the device, of a tensor that has a row for each labelled token."""
        return upload(by_label, self.device).tensor_split(self.chunks)

    def input(self, chunk: int) -> torch.Tensor:
        return self._hidden.index_select(0, self._rows[chunk]).requires_grad_(torch.is_grad_enabled())

    def keep_gradient(self, chunk: int, leaf: torch.Tensor) -> None:
        """`leaf` is the chunk's `input`, after its backward pass."""
        assert self._gradient is not None and leaf.grad is not None
        self._gradient.index_copy_(0, self._rows[chunk], leaf.grad)
