"""How large a model's blocks are and what a step needs on the device, from the config alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine.hf.skeleton import Skeleton

# Eager attention's backward holds about four float32 copies of each score.
_SCORE_BYTES = 16


@dataclass(frozen=True)
class BlockSize:
    parameters: int
    trainable: int


@dataclass(frozen=True)
class ModelSizes:
    outer: BlockSize
    layers: tuple[BlockSize, ...]
    largest_tensor: int
    hidden_size: int
    vocab_size: int
    # An estimate of the elements that one layer holds for each token during its backward pass.
    layer_width: int
    # The heads whose scores are held in full, which is none unless attention is eager.
    eager_heads: int
    # The kinds of attention layer. Each has a mask of its own.
    mask_kinds: int
    sliding_window: int | None


def measure(config: PreTrainedConfig, freeze: Sequence[str] = ()) -> ModelSizes:
    return sizes_of(Skeleton(config, freeze=freeze))


def sizes_of(skeleton: Skeleton) -> ModelSizes:
    outer, *layers = (
        BlockSize(sum(w.shape.numel() for w in block), sum(w.shape.numel() for w in block if w.trainable))
        for block in skeleton.blocks
    )
    config = skeleton.config.get_text_config()
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    if isinstance(experts := getattr(config, "num_experts_per_tok", None), int):
        inner = max(inner, experts * (getattr(config, "moe_intermediate_size", inner) + hidden // 2))
    largest = max(weight.shape.numel() for weight in skeleton.weights)
    eager = skeleton.model.config.get_text_config()._attn_implementation == "eager"
    window = getattr(config, "sliding_window", None)
    return ModelSizes(
        outer,
        tuple(layers),
        largest,
        hidden,
        config.vocab_size,
        layer_width=16 * hidden + 6 * inner,
        eager_heads=getattr(config, "num_attention_heads", 0) if eager else 0,
        mask_kinds=2 if "sliding_attention" in (getattr(config, "layer_types", None) or ()) else 1,
        sliding_window=window if isinstance(window, int) and window > 0 else None,
    )


def loss_chunk_tokens(vocab_size: int, device_type: str) -> int:
    """Enough tokens for an efficient product with the output matrix, and no more."""
    logits = 2**28 if device_type == "cuda" else 2**24
    return max(1, logits // vocab_size // 256) * 256


def working_bytes(
    sizes: ModelSizes,
    element_bytes: int,
    device_type: str,
    tokens: int,
    micro_batch_tokens: int,
    *,
    seq_len: int,
    masked: bool,
) -> int:
    """An estimate of what PyTorch allocates in a step, beside the Engine's own buffers.

    `seq_len` is the longest row, and `masked` says whether packing or padding needs a mask.
    """
    # In bytes for each pair of a query and a key: kept for the whole step, and held while one layer runs.
    if sizes.eager_heads:
        kept, held = element_bytes * sizes.mask_kinds, _SCORE_BYTES * sizes.eager_heads
    elif masked or (sizes.sliding_window is not None and seq_len >= sizes.sliding_window):
        kept, held = sizes.mask_kinds, element_bytes  # SDPA turns a mask of booleans into floats.
    else:
        kept, held = 0, 0
    masks = kept * seq_len * tokens
    layer = (element_bytes * sizes.layer_width + held * seq_len) * micro_batch_tokens
    loss = 12 * sizes.vocab_size * min(tokens, loss_chunk_tokens(sizes.vocab_size, device_type))
    return element_bytes * (2 * sizes.hidden_size * tokens + sizes.largest_tensor) + masks + max(layer, loss)


def slot_bytes(sizes: ModelSizes, element_bytes: int) -> int:
    """The device's buffers for weights and gradients, which do not grow with depth."""
    parameters = max(layer.parameters for layer in sizes.layers)
    trainable = max(layer.trainable for layer in sizes.layers)
    slots = sizes.outer.parameters + 2 * parameters + sizes.outer.trainable + 2 * trainable
    float32_sums = 4 * (sizes.outer.trainable + trainable) if element_bytes < 4 else 0
    return element_bytes * slots + float32_sums


def spilled_layers(sizes: ModelSizes, element_bytes: int, tokens: int, working: int, cap: int) -> int:
    """The fewest layer inputs that must wait on the host. `working` is an estimate, so it never refuses."""
    layers = len(sizes.layers)
    input_bytes = element_bytes * sizes.hidden_size * tokens
    slots = slot_bytes(sizes, element_bytes)
    fewest = min(3, layers + 1)
    if slots + fewest * input_bytes > cap:
        raise Error(
            f"a step of {tokens:,} tokens needs {slots + fewest * input_bytes:,} bytes of device memory for "
            f"weights, gradients and layer inputs, and {cap:,} are allowed: raise device_memory, or use "
            "fewer tokens a step"
        )
    return layers + 1 - min(layers + 1, max(fewest, (cap - slots - working) // input_bytes))
