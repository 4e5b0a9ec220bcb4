"""How large a model's blocks are, from the config alone."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig

from tidemill._engine.hf import families
from tidemill._engine.hf.skeleton import Skeleton


class BlockSize(NamedTuple):
    parameters: int
    trainable: int


class ModelSizes:
    def __init__(self, skeleton: Skeleton) -> None:
        self.outer, *self.layers = (
            BlockSize(sum(w.shape.numel() for w in block), sum(w.shape.numel() for w in block if w.trainable))
            for block in skeleton.blocks
        )
        self.largest_tensor = max(weight.shape.numel() for weight in skeleton.weights)
        in_layers = (weight.shape.numel() for block in skeleton.blocks[1:] for weight in block)
        self.largest_layer_tensor = max(in_layers, default=0)
        config = skeleton.config.get_text_config()
        self.hidden_size: int = config.hidden_size
        self.vocab_size: int = config.vocab_size
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * self.hidden_size
        if isinstance(k := getattr(config, "num_experts_per_tok", None), int):
            inner = max(inner, k * (getattr(config, "moe_intermediate_size", inner) + self.hidden_size // 2))
        # The feed-forward part's width for one token, over all the experts that it visits.
        self.inner_size: int = inner
        self.sliceable = bool(skeleton.feed_forwards)
        heads = getattr(config, "num_attention_heads", 0)
        self.attention_size = max(self.hidden_size, heads * (getattr(config, "head_dim", None) or 0))
        # The elements of a token that one layer normalises. A narrower norm applies to each head.
        self.normed_size = max(
            sum(
                self.hidden_size if weight.shape.numel() >= self.hidden_size else self.attention_size
                for weight in block
                if len(weight.shape) == 1 and weight.name.endswith(".weight")
            )
            for block in skeleton.blocks[1:]
        )
        # The float32 elements that a recurrent layer, such as Qwen3-Next's, saves for a token.
        recurrent_heads = getattr(config, "linear_num_value_heads", 0)
        self.recurrent_size = recurrent_heads * (16 * getattr(config, "linear_value_head_dim", 0) + 128)
        self.takes_examples = families.takes_examples(skeleton.config)
        # The heads whose scores are held in full, which is none unless attention is eager.
        eager = skeleton.model.config.get_text_config()._attn_implementation == "eager"
        self.eager_heads = getattr(config, "num_attention_heads", 0) if eager else 0
        # The kinds of attention layer. Each has a mask of its own.
        self.mask_kinds = 2 if "sliding_attention" in (getattr(config, "layer_types", None) or ()) else 1
        window = getattr(config, "sliding_window", None)
        self.sliding_window = window if isinstance(window, int) and window > 0 else None


def measure(config: PreTrainedConfig, freeze: Sequence[str] = ()) -> ModelSizes:
    return ModelSizes(Skeleton(config, freeze=freeze))
