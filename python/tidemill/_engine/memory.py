"""The memory that training needs, in bytes. The Engine spills by it, and `tidemill plan` reports it."""

from typing import NamedTuple

from tidemill._core import Error
from tidemill._engine.sizes import ModelSizes

# The default for `device_memory`, as a share of what the GPU has free.
DEVICE_SHARE = 0.9
# Eager attention's backward holds about four float32 copies of each score.
_SCORE_BYTES = 16


def loss_chunk_tokens(vocab_size: int, device_type: str) -> int:
    """Enough tokens for an efficient product with the output matrix, and no more."""
    logits = 2**28 if device_type == "cuda" else 2**24
    return max(1, logits // vocab_size // 256) * 256


class MemoryModel:
    def __init__(self, sizes: ModelSizes, element_bytes: int, device_type: str) -> None:
        self.sizes, self.element_bytes, self.device_type = sizes, element_bytes, device_type
        # The outer block has buffers of its own on the device, and the layers take turns in two more.
        weights = sizes.outer.parameters + 2 * max(layer.parameters for layer in sizes.layers)
        trainable = max(layer.trainable for layer in sizes.layers)
        self.gradients_in_flight = sizes.outer.trainable + 2 * trainable
        float32_sums = 4 * (sizes.outer.trainable + trainable) if element_bytes < 4 else 0
        self.slot_bytes = element_bytes * (weights + self.gradients_in_flight) + float32_sums

    def input_bytes(self, tokens: int) -> int:
        """One layer's input. A step keeps one for each layer, and the last layer's output."""
        return self.element_bytes * self.sizes.hidden_size * tokens

    def working_bytes(self, tokens: int, micro_batch_tokens: int, *, seq_len: int, masked: bool) -> int:
        """An estimate of what PyTorch allocates in a step, beside the Engine's own buffers.

        `seq_len` is the longest row, and `masked` says whether packing or padding needs a mask.
        """
        sizes, element = self.sizes, self.element_bytes
        # For each pair of a query and a key: kept for the whole step, and held while one layer runs.
        kept, held = 0, 0
        if sizes.eager_heads:
            kept, held = element * sizes.mask_kinds, _SCORE_BYTES * sizes.eager_heads
        elif masked or (sizes.sliding_window is not None and seq_len >= sizes.sliding_window):
            kept, held = sizes.mask_kinds, element  # SDPA turns a mask of booleans into floats.
        masks = kept * seq_len * tokens
        layer = (element * sizes.layer_width + held * seq_len) * micro_batch_tokens
        loss = 12 * sizes.vocab_size * min(tokens, loss_chunk_tokens(sizes.vocab_size, self.device_type))
        return 2 * self.input_bytes(tokens) + element * sizes.largest_tensor + masks + max(layer, loss)

    def spilled_layers(self, tokens: int, working: int, cap: int) -> int:
        """The fewest layer inputs that must wait on the host. Three always stay on the device."""
        fitting = (cap - self.slot_bytes - working) // self.input_bytes(tokens)
        return max(0, len(self.sizes.layers) + 1 - max(3, fitting))

    def require_room(self, tokens: int, cap: int) -> None:
        """Leaves out the working memory, since an estimate must not refuse a step."""
        if (least := self.slot_bytes + min(3, len(self.sizes.layers) + 1) * self.input_bytes(tokens)) > cap:
            raise Error(
                f"a step of {tokens:,} tokens needs {least:,} bytes of device memory for weights, gradients "
                f"and layer inputs, and {cap:,} are allowed: raise device_memory, or use fewer tokens a step"
            )


class Budget(NamedTuple):
    host: int
    device: int | None
    staging: int | None  # By default, half of the host memory that is to spare.
    runtime: int  # What the interpreter, the libraries and the checkpoint writers take of `host`.


class Footprint:
    """All that a run holds on the device and the host. `tidemill plan --json` prints every number."""

    def __init__(self, model: MemoryModel, tokens: int, working: int, budget: Budget, update: str) -> None:
        sizes, on_host = model.sizes, model.device_type == "cpu"
        self.parameters = sum(block.parameters for block in (sizes.outer, *sizes.layers))
        self.trainable = sum(block.trainable for block in (sizes.outer, *sizes.layers))
        spilled = 0 if budget.device is None else model.spilled_layers(tokens, working, budget.device)
        self.slot_bytes, self.working_bytes = model.slot_bytes, working
        self.input_bytes = (len(sizes.layers) + 1 - spilled) * model.input_bytes(tokens)
        self.device_bytes = self.slot_bytes + self.input_bytes + self.working_bytes
        self.fits_device = budget.device is None or self.device_bytes <= budget.device
        # Master weights and two moments, which is also a checkpoint before compression.
        self.state_bytes = 4 * (self.parameters + 2 * self.trainable)
        gradients = model.gradients_in_flight if update == "streaming" else self.trainable
        self.gradient_bytes = model.element_bytes * gradients
        self.spilled_bytes = spilled * model.input_bytes(tokens)
        # Loading and exporting hold one float32 tensor, at a time when PyTorch's working memory is free.
        self.runtime_bytes = budget.runtime + max(0, 4 * sizes.largest_tensor - (working if on_host else 0))
        self.host_bytes = self.state_bytes + self.gradient_bytes + self.spilled_bytes + self.runtime_bytes
        self.host_bytes += self.device_bytes if on_host else 0
        # Staging comes on top of `host_bytes`, and only while storage is behind.
        spare = budget.host - self.host_bytes
        staging = max(spare, 0) / 2 if budget.staging is None else budget.staging
        self.staging_bytes = min(staging, self.state_bytes)
        self.fits_host = self.staging_bytes <= spare
