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
        # Estimates of the elements that a layer saves for each token's backward pass.
        heads = getattr(config, "num_attention_heads", 0) * (getattr(config, "head_dim", None) or 0)
        attention = 4 * max(self.hidden_size, heads)
        self.saved_width = 10 * self.hidden_size + attention + 4 * inner
        self.fused_saved_width = 5 * self.hidden_size + attention + 3 * inner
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
