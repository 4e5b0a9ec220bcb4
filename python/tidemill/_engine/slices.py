"""Runs a layer's feed-forward part on a slice of tokens at a time, so that long rows fit the device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_SLICE_TOKENS = 8192


def slice_tokens(tokens: int) -> int:
    """It depends on the micro-batch alone, so that the memory at hand cannot change the order of any sum."""
    return _SLICE_TOKENS if tokens > 2 * _SLICE_TOKENS else tokens


class Slicer:
    def __init__(self) -> None:
        # Whether each slice's activations are dropped, and computed again for its backward pass.
        self.by_slice = False

    def attach(self, feed_forward: nn.Module) -> None:
        feed_forward.__class__ = _sliced(feed_forward.__class__)  # type: ignore[arg-type]
        vars(feed_forward)["slicer"] = self


@cache
def _sliced(kind: type[nn.Module]) -> type[nn.Module]:
    """A class, since `torch.compile` would compile again for each instance that has its own forward."""

    def forward(self: Any, hidden: torch.Tensor) -> Any:
        tokens = hidden.shape[0] * hidden.shape[1]
        if slice_tokens(tokens) == tokens:
            return kind.forward(self, hidden)
        return _in_slices(kind.forward, self, hidden)

    return type(kind.__name__, (kind,), {"forward": forward})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_slices(forward: Callable[..., torch.Tensor], module: Any, hidden: torch.Tensor) -> torch.Tensor:
    parts = hidden.reshape(1, -1, hidden.shape[-1]).split(_SLICE_TOKENS, dim=1)
    if module.slicer.by_slice:
        outputs = [checkpoint(forward, module, part, use_reentrant=False) for part in parts]
    else:
        outputs = [forward(module, part) for part in parts]
    return torch.cat(outputs, dim=1).view_as(hidden)
