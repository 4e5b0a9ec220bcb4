"""How large a model's blocks are, from the config alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedConfig

from tidemill._engine.hf import families, forms
from tidemill._engine.hf.conversion import Pretrained
from tidemill._engine.hf.peft_files import Request
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.hf.stored import Stored
from tidemill._engine.published import PLAIN
from tidemill._engine.shards import Shards


class BlockSize(NamedTuple):
    # With the adapter's.
    parameters: int
    trainable: int
    # How many frozen parameters are held as float32, and the bytes of those that are held as published.
    masters: int
    published_bytes: int
    # The elements of the compute dtype that weights are expanded into on the device.
    expanded: int

    @property
    def frozen(self) -> int:
        return self.parameters - self.trainable

    @classmethod
    def of(cls, block: Sequence[Weight], dtype: torch.dtype, ranks: int = 1) -> Self:
        """What each of that many ranks makes room for. Weights are expanded whole."""

        def share(shape: Sequence[int]) -> int:
            return math.prod(Shards(size=ranks).reserved(shape))

        forms = [w.form for w in block if w.form]
        return cls(
            parameters=sum(share(w.shape) for w in block),
            trainable=sum(share(w.shape) for w in block if w.trainable),
            masters=sum(share(w.shape) for w in block if not w.trainable and not w.form),
            published_bytes=sum(
                share(part.shape) * part.itemsize if form.scheme == PLAIN else share([part.nbytes])
                for form in forms
                for part in form.parts
            ),
            expanded=sum(w.expanded_elements for w in block if w.expands(dtype)),
        )


class ModelSizes:
    def __init__(self, skeleton: Skeleton, dtype: torch.dtype = torch.float32) -> None:
        self.outer, *self.layers = (BlockSize.of(block, dtype) for block in skeleton.blocks)
        self._blocks, self._dtype = skeleton.blocks, dtype
        self._shares = {1: (self.outer, *self.layers)}
        weights = skeleton.weights
        self.adapter = sum(w.shape.numel() for w in weights if w.saved) if skeleton.adapter else 0
        self.saves_frozen = skeleton.saves_frozen
        # The whole gradient of such a weight exists for a moment.
        self.largest_merged = max((w.shape.numel() for w in weights if w.merged_adapter), default=0)
        # Loading and exporting hold one weight at a time, and experts twice while they are rearranged.
        copies = [(w, 2 if len(w.shape) == 3 else 1) for w in weights]
        self.load_bytes = max(n * (w.form.nbytes if w.form else 4 * w.shape.numel()) for w, n in copies)
        self.export_bytes = max(n * 4 * w.shape.numel() for w, n in copies)
        dropped = {target.names[0] for target in skeleton.targets if target.dropout}
        # The elements of a token that one layer's adapters apply dropout to.
        self.dropped_size = max(
            sum(w.shape[1] for w in block if w.name in dropped) for block in skeleton.blocks[1:]
        )
        self.largest_tensor = max(weight.shape.numel() for weight in skeleton.weights)
        in_layers = (weight.shape.numel() for block in skeleton.blocks[1:] for weight in block)
        self.largest_layer_tensor = max(in_layers, default=0)
        config = skeleton.config.get_text_config()
        self.hidden_size: int = config.hidden_size
        self.vocab_size: int = config.vocab_size
        by_token = (w for w in skeleton.blocks[0] if w.shape == (self.vocab_size, self.hidden_size))
        # Of the embeddings and the output head.
        self.frozen_ends = [weight.name for weight in by_token if not weight.trainable]
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * self.hidden_size
        if isinstance(k := getattr(config, "num_experts_per_tok", None), int):
            inner = max(inner, k * (getattr(config, "moe_intermediate_size", inner) + self.hidden_size // 2))
        if config.model_type == "llama4_text":  # It runs every expert on every token.
            routed = (config.num_local_experts + 1) * (config.intermediate_size + self.hidden_size)
            inner = max(config.intermediate_size_mlp, routed)
        # The feed-forward part's width for one token, over all the experts that it visits.
        self.inner_size: int = inner
        self.sliceable = bool(skeleton.feed_forwards)
        heads = getattr(config, "num_attention_heads", 0)
        # Where layers differ in it, as in Gemma 4, reading the attribute raises.
        self.attention_size = max(self.hidden_size, heads * (config.to_dict().get("head_dim") or 0))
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
        kinds = set(getattr(config, "layer_types", None) or ())
        self.mask_kinds = 2 if kinds & {"sliding_attention", "chunked_attention"} else 1
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        self.sliding_window = window if isinstance(window, int) and window > 0 else None

    def shares(self, ranks: int) -> tuple[BlockSize, ...]:
        """One rank's part of each block, the outer one first."""
        if ranks not in self._shares:
            self._shares[ranks] = tuple(BlockSize.of(block, self._dtype, ranks) for block in self._blocks)
        return self._shares[ranks]


def measure(
    config: PreTrainedConfig,
    freeze: Sequence[str] = (),
    *,
    dtype: torch.dtype = torch.float32,
    lora: Any = None,
    files: Sequence[Path] = (),
) -> ModelSizes:
    """`lora` is as the Engine takes it. Without the weight `files`, the config tells what form they have."""
    skeleton = Skeleton(config, freeze=freeze, request=None if lora is None else Request.parse(lora))
    if not all(weight.trainable for weight in skeleton.weights):
        held = Pretrained(skeleton.model, Stored(files, config)).forms if files else forms.guess(skeleton)
        skeleton.hold_as_published(held)
    return ModelSizes(skeleton, dtype)
