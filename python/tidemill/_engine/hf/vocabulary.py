"""Growing a model's embeddings and output head for tokens that were added to its tokenizer."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

_ROWS_AT_ONCE = 1024


def size(config: PreTrainedConfig) -> int:
    return int(config.get_text_config().vocab_size)


def resized(config: PreTrainedConfig, rows: int) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    if vars(config).get("vocab_size") == size(config):  # Some multimodal configs repeat it.
        config.vocab_size = rows
    config.get_text_config().vocab_size = rows
    return config


def rows_needed(config: PreTrainedConfig, tokenizer: Any) -> int:
    """Only added tokens count: a larger base vocabulary means that the tokenizer is another model's."""
    rows = size(config)
    beyond = {token for token in tokenizer.get_vocab().values() if token >= rows}
    return max(beyond) + 1 if beyond and beyond <= tokenizer.added_tokens_decoder.keys() else rows


def grown(values: torch.Tensor, rows: int) -> torch.Tensor:
    """New rows are the mean of the old, so a new token starts with a logit that is the mean of theirs."""
    total = sum(part.double().sum(0) for part in values.split(_ROWS_AT_ONCE))
    mean = torch.as_tensor(total / len(values)).to(values.dtype)
    return torch.cat([values, mean.expand(rows - len(values), *mean.shape)])


def fit(values: torch.Tensor, shape: Sequence[int], old_rows: int) -> torch.Tensor:
    """Grows a pretrained tensor that has a row for each of `old_rows` tokens, if `shape` has more."""
    if values.shape[:1] == (old_rows,) and len(shape) == values.dim() and shape[0] > old_rows:
        return grown(values.float() if values.is_floating_point() else values, shape[0])
    return values
