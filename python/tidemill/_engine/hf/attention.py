"""Hands attention over packed examples to tidemill, through transformers' interface for attention."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tidemill._engine.attention import Examples, attend
from tidemill._engine.fusion import without_base

NAME = "tidemill"


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Examples | torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Examples come in the mask's place, and all in one row."""
    if not isinstance(attention_mask, Examples):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    output = attend(
        query,
        key,
        value,
        attention_mask,
        window=kwargs.get("sliding_window"),
        scale=kwargs.get("scaling"),
        dropout=kwargs.get("dropout", 0.0),
    )
    return without_base(output.contiguous().unsqueeze(0)), None


# Left out of compiled graphs, which would otherwise be good for only one set of lengths.
AttentionInterface.register(NAME, torch.compiler.disable(_attention))
AttentionMaskInterface.register(NAME, sdpa_mask)
