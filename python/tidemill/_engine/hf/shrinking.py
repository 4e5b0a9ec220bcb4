"""Makes a config narrow enough to train on the CPU in seconds.

It stays as deep, since what a layer does often depends on its index. Settings are known only by their names,
so a narrow config may not run. The caller then tries the next one.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 64
_WIDTH = 32
_FEED_FORWARD = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "dff", "intermediate_size_mlp")
_OTHER_WIDTHS = (*_FEED_FORWARD, "_rank", "dim_ff", "linear_key_head_dim", "linear_value_head_dim")
# A state space layer pads each row to a whole chunk, and its time grows with the chunk's square.
_CHUNKS = ("chunk_size", "mamba_chunk_size")
# Where one of these equals the hidden size, the family may need it to.
_LIKE_HIDDEN_SIZE = ("_hidden_size", "embedding_size", "embedding_dim", "lru_width")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# Of recurrent layers, indexers and vision towers. What precedes `num` or `n` says whose they are.
_HEAD_COUNT = re.compile(r"(\w*?)_?(?:num|n)_\w*heads(?:_per_layer)?")
_MAIN_HEADS = ("num_attention_heads", "num_key_value_heads", "num_kv_heads")
_STATE_HEADS = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
_STATE_HEAD_SIZES = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")

Settings = dict[str, Any]


def narrow_copies(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """The smallest first. The last changes only the settings that most families share."""
    for thorough in (True, False):
        small = copy.deepcopy(config)
        _narrow(small, thorough)
        yield small


def _narrow(config: PreTrainedConfig, thorough: bool) -> None:
    settings = dict(vars(config))
    _narrow_attention(config, settings)
    groups = settings.get("n_group") or 1
    for key, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            _narrow(value, thorough)
        elif key == "pad_token_id" and value is not None:
            config.pad_token_id = 0
        elif not isinstance(value, int) or value <= 0:
            continue
        elif key == "word_embed_proj_dim" and value == settings.get("hidden_size"):
            setattr(config, key, config.hidden_size)
        elif key.startswith("vocab_size"):
            setattr(config, key, min(value, VOCABULARY))
        elif key.endswith(_FEED_FORWARD):
            setattr(config, key, min(value, _WIDTH))
        elif key in _EXPERT_COUNTS:
            setattr(config, key, min(value, 16 * groups if groups == 1 else 4 * groups))
    if thorough:
        _narrow_other_heads(config, settings)
        _narrow_other_widths(config, settings)


def _narrow_attention(config: PreTrainedConfig, settings: Settings) -> None:
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or heads <= 2:
        return
    # Heads keep their size, which rotary settings refer to.
    config.hidden_size = 2 * (config.hidden_size // heads)
    if settings.get("head_dim"):  # Then any width will do, and experts' kernels need rows of 16 bytes.
        config.hidden_size += -config.hidden_size % 4
    config.num_attention_heads = 2
    for key in _MAIN_HEADS[1:]:
        if isinstance(settings.get(key), int):
            setattr(config, key, 2 if settings[key] == heads else 1)


def _counts(value: object) -> list[int]:
    """A setting may be one number, or one for each layer. Empty if it is neither."""
    values: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    return values if all(type(each) is int and each > 0 for each in values) else []


def _put(config: PreTrainedConfig, key: str, values: list[int]) -> None:
    setattr(config, key, values[0] if isinstance(vars(config)[key], int) else values)


def _narrow_other_heads(config: PreTrainedConfig, settings: Settings) -> None:
    """Counts that belong together, such as those of keys and of values, keep their ratio."""
    if not hasattr(config, "num_attention_heads") and settings.get("hidden_size", 0) > 8 * _WIDTH:
        config.hidden_size = 8 * _WIDTH
    together = defaultdict(list)
    for key, value in settings.items():
        if (match := _HEAD_COUNT.fullmatch(key)) and key not in _MAIN_HEADS and _counts(value):
            together[match[1]].append(key)
    for keys in together.values():
        common = math.gcd(*(count for key in keys for count in _counts(settings[key])))
        divisor = common if common % 2 else common // 2
        for key in keys:
            _put(config, key, [count // divisor for count in _counts(settings[key])])

    # The heads of a state space layer must add up to a multiple of the hidden size.
    heads, size = (
        next((key for key in keys if _counts(settings.get(key))), None)
        for keys in (_STATE_HEADS, _STATE_HEAD_SIZES)
    )
    factor = settings.get("mamba_expand") or settings.get("expand")
    if heads and size and factor and settings[heads] * settings[size] == factor * settings["hidden_size"]:
        setattr(config, size, math.gcd(settings[size], factor * config.hidden_size))
        setattr(config, heads, factor * config.hidden_size // getattr(config, size))
    if heads and size and settings.get("mamba_d_ssm"):  # Falcon-H1 names their sum instead.
        config.mamba_d_ssm = getattr(config, heads) * getattr(config, size)
    for key in ("n_groups", "mamba_n_groups", "mamba_ngroups", "o_groups"):
        if _counts(settings.get(key)):
            setattr(config, key, math.gcd(settings[key], getattr(config, heads) if heads else 2))


def _narrow_other_widths(config: PreTrainedConfig, settings: Settings) -> None:
    for key, value in settings.items():
        if key.endswith(_OTHER_WIDTHS) and _counts(value):
            _put(config, key, [min(width, _WIDTH) for width in _counts(value)])
        elif key in _CHUNKS and _counts(value):
            setattr(config, key, min(value, 8))
        elif key.endswith(_LIKE_HIDDEN_SIZE) and value == settings.get("hidden_size", -1):
            setattr(config, key, config.hidden_size)
