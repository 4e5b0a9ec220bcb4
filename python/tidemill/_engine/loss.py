"""From a chunk's logits to its cross-entropy, or to chosen tokens' log-probabilities, in float32."""

from typing import Any

import torch
from torch.nn import functional


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return functional.cross_entropy(logits.float(), targets, reduction="sum")
    loss: torch.Tensor = _InPlace.apply(logits.float(), targets)
    return loss


class _InPlace(torch.autograd.Function):
    """Turns the log-probabilities into the gradient, where autograd would fill two more such tensors."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logarithms = logits.log_softmax(-1)
        context.save_for_backward(logarithms, targets)
        return functional.nll_loss(logarithms, targets, reduction="sum")

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor, None]:
        logarithms, targets = context.saved_tensors
        gradient, chosen = logarithms.exp_(), targets[:, None]
        return gradient.scatter_(1, chosen, gradient.gather(1, chosen) - 1).mul_(scale), None


def log_probs_of(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """From [tokens, vocabulary] and [tokens, k] to [tokens, k]. A row of `ids` may repeat one."""
    values: torch.Tensor = _Chosen.apply(logits.float(), ids)
    return values


class _Chosen(torch.autograd.Function):
    """Like `_InPlace`, it needs no more memory for its gradient."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logarithms = logits.log_softmax(-1)
        context.save_for_backward(logarithms, ids)
        return logarithms.gather(1, ids)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        logarithms, ids = context.saved_tensors
        return logarithms.exp_().mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, ids, gradient), None
