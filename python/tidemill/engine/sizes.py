"""How large a model's blocks are and what a step needs on the device, from the config alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill.engine.skeleton import Skeleton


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
    return ModelSizes(outer, tuple(layers), largest, hidden, config.vocab_size, 16 * hidden + 6 * inner)


def loss_chunk_tokens(vocab_size: int, device_type: str) -> int:
    """Enough tokens for an efficient product with the output matrix, and no more."""
    logits = 2**28 if device_type == "cuda" else 2**24
    return max(1, logits // vocab_size // 256) * 256


def working_bytes(
    sizes: ModelSizes, element_bytes: int, device_type: str, tokens: int, micro_batch_tokens: int
) -> int:
    """An estimate of what PyTorch allocates in a step, beside the Engine's own buffers."""
    layer = element_bytes * sizes.layer_width * micro_batch_tokens
    loss = 12 * sizes.vocab_size * min(tokens, loss_chunk_tokens(sizes.vocab_size, device_type))
    return element_bytes * (2 * sizes.hidden_size * tokens + sizes.largest_tensor) + max(layer, loss)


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
