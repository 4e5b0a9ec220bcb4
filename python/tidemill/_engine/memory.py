"""The memory that training needs, and what it keeps in the rest. The Engine and `tidemill plan` share it."""

from itertools import accumulate
from typing import NamedTuple

from tidemill._core import Error
from tidemill._engine.offload import Offload, arrange
from tidemill._engine.sizes import BlockSize, ModelSizes
from tidemill._engine.slices import slice_tokens

# The default for `device_memory`, as a share of what the GPU has free.
DEVICE_SHARE = 0.9
# Eager attention's backward holds about four float32 copies of each score, and its forward leaves three.
_SCORE_BYTES = 16
_KEPT_SCORE_BYTES = 12
# For each of `score_ids`: the Engine's ids, values and gradients, and about as much in a loss function.
_SCORED_BYTES = 48
# Ranks sum their gradients in float32, at most this much at a time.
_SCRATCH_BYTES = 64 << 20


def loss_chunk_tokens(vocab_size: int, device_type: str) -> int:
    """Enough tokens for an efficient product with the output matrix, and no more."""
    logits = 2**28 if device_type == "cuda" else 2**24
    return max(1, logits // vocab_size // 256) * 256


class Load(NamedTuple):
    """The size of a step. Token counts include padding."""

    tokens: int
    micro_batch_tokens: int
    # The longest row, and whether attention over it takes a dense mask.
    seq_len: int
    masked: bool
    fused: bool = False
    # The k of `score_ids`.
    scored: int = 0


class Placement(NamedTuple):
    """Where a step holds what. No choice here changes its result."""

    # How many of the first layers' inputs wait on the host.
    spilled: int = 0
    # How many of the last layers keep their activations, and so are not recomputed.
    kept: int = 0
    # The layers whose weights stay on the device.
    resident: tuple[int, ...] = ()
    # Whether the feed-forward part holds the activations of only one slice of tokens at a time.
    by_slice: bool = False


class Most(NamedTuple):
    """Limits on how many layers a placement keeps, or None."""

    kept: int | None = None
    resident: int | None = None


_ALL = Most()


class MemoryModel:
    """Of one of the `ranks`. Unless the run `exports` the whole model, it writes only an adapter."""

    def __init__(
        self, sizes: ModelSizes, element_bytes: int, device_type: str, *, exports: bool = True, ranks: int = 1
    ) -> None:
        self.sizes, self.element_bytes, self.device_type = sizes, element_bytes, device_type
        self.ranks, self.blocks = ranks, (sizes.outer, *sizes.layers)
        # What this rank holds of each block on the host. On the device, all ranks' shares lie together.
        outer, *layers = self.shares = self.blocks if ranks == 1 else sizes.shares(ranks)
        # The outer block has buffers of its own on the device, and the layers take turns in two more.
        weights = self.sent_bytes(outer) + 2 * max(map(self.sent_bytes, layers))
        trainable = max(layer.trainable for layer in layers)
        gradients = element_bytes * (outer.trainable + 2 * trainable)
        float32_sums = 4 * (outer.trainable + trainable) if element_bytes < 4 else 0
        # Between the link and the other ranks, a share waits in a buffer of its own.
        summed = self.scratch_bytes = min(_SCRATCH_BYTES, 4 * ranks * max(outer.trainable, trainable))
        self.share_slot_bytes = weights + gradients + summed + summed // ranks if ranks > 1 else 0
        self.expanded_bytes = element_bytes * (sizes.outer.expanded + max(b.expanded for b in sizes.layers))
        self.slot_bytes = ranks * (weights + gradients + float32_sums) + self.expanded_bytes
        self.slot_bytes += self.share_slot_bytes
        self.passing_bytes = max(sizes.load_bytes, sizes.export_bytes * exports)
        # Of a layer's products, the share that saves its input for a weight's gradient.
        self._trained_share = 1 if sizes.adapter else max(b.trainable / b.parameters for b in sizes.layers)

    def sent_bytes(self, block: BlockSize) -> int:
        """The weights of a block, or of a share, as they cross the link and as they lie on the device."""
        return self.element_bytes * (block.trainable + block.masters) + block.published_bytes

    def input_bytes(self, tokens: int) -> int:
        """One layer's input. A step keeps one for each layer, and the last layer's output."""
        return self.element_bytes * self.sizes.hidden_size * tokens

    def working_bytes(self, load: Load, *, by_slice: bool = False) -> int:
        """An estimate of what PyTorch allocates in a step that recomputes every layer."""
        sizes, element = self.sizes, self.element_bytes
        # For each pair of a query and a key: kept for the whole step, and held while one layer runs.
        kept, held = 0, 0
        if sizes.eager_heads:
            kept, held = element * sizes.mask_kinds, _SCORE_BYTES * sizes.eager_heads
        elif load.masked:
            kept, held = sizes.mask_kinds, element  # SDPA turns a mask of booleans into floats.
        at_once = load.micro_batch_tokens
        fed = slice_tokens(at_once) if by_slice and sizes.sliceable else at_once
        layer = (16 * element * sizes.hidden_size + 4 * sizes.recurrent_size + held * load.seq_len) * at_once
        # Autograd hands over a tensor's whole gradient, before it is added to its sum.
        gradient = min(sizes.largest_layer_tensor, max(each.trainable for each in sizes.layers))
        # Adapted experts hold those of both their matrices at once, and the second is half the first's size.
        layer += element * (6 * sizes.inner_size * fed + max(gradient, 3 * sizes.largest_merged // 2))
        chunk = min(load.tokens, loss_chunk_tokens(sizes.vocab_size, self.device_type))
        logits = sizes.vocab_size * chunk
        # The float32 logits are gone by the time of the head's or the embedding's gradient, but the host's
        # allocator does not always reuse their memory.
        beside = element if self.device_type == "cuda" else 12
        loss = max(12 * logits, beside * logits + element * min(sizes.largest_tensor, sizes.outer.trainable))
        loss += _SCORED_BYTES * load.scored * load.tokens
        return 2 * self.input_bytes(load.tokens) + kept * load.seq_len * load.tokens + max(layer, loss)

    def activation_bytes(self, load: Load) -> int:
        """An estimate of what one layer saves for its backward pass, over all micro-batches."""
        sizes, element = self.sizes, self.element_bytes
        shared = round(self._trained_share * (2 * sizes.hidden_size + sizes.inner_size))
        # Behind dropout, each adapter saves a copy of its own instead, and a mask.
        inputs = max(shared, 2 * sizes.dropped_size)
        products = element * (inputs + 4 * sizes.attention_size + (2 if load.fused else 3) * sizes.inner_size)
        # Unfused norms compute in float32, and save their input and their result in it.
        norms = (2 * element if load.fused else 8 + element) * sizes.normed_size
        pair = _KEPT_SCORE_BYTES * sizes.eager_heads or element * load.masked
        return (products + norms + 4 * sizes.recurrent_size + pair * load.seq_len) * load.tokens

    def weight_bytes(self, layer: int) -> int:
        return self.ranks * self.sent_bytes(self.shares[layer + 1])

    def fit(self, load: Load, cap: int) -> Placement:
        """Gives up as little as the cap demands. Three layer inputs always stay on the device."""
        inputs = len(self.sizes.layers) + 1
        for by_slice in (False, True):
            room = cap - self.slot_bytes - self.working_bytes(load, by_slice=by_slice)
            fitting = room // self.input_bytes(load.tokens)
            if fitting >= min(3, inputs):
                break
        return Placement(spilled=max(0, inputs - max(3, fitting)), by_slice=by_slice)

    def spend(self, load: Load, room: int, most: Most) -> Placement:
        """Activations come first, since they save compute. Weights save only uploads, which often overlap."""
        layers = self.sizes.layers
        kept = min(len(layers[: most.kept]), room // self.activation_bytes(load))
        room -= kept * self.activation_bytes(load)
        # Frozen weights save both of their uploads.
        order = sorted(range(len(layers)), key=lambda i: (layers[i].trainable - layers[i].parameters, -i))
        count = sum(total <= room for total in accumulate(map(self.weight_bytes, order[: most.resident])))
        return Placement(kept=kept, resident=tuple(order[:count]))

    def require_room(self, tokens: int, cap: int) -> None:
        """Leaves out the working memory, since an estimate must not refuse a step."""
        if (least := self.slot_bytes + min(3, len(self.sizes.layers) + 1) * self.input_bytes(tokens)) > cap:
            raise Error(
                f"a step of {tokens:,} tokens needs {least:,} bytes of device memory for weights, gradients "
                f"and layer inputs, and {cap:,} are allowed: raise device_memory, or use fewer tokens a step"
            )


class Budget(NamedTuple):
    """One rank's."""

    host: int
    device: int | None
    staging: int | None  # By default, half of the host memory that is to spare.
    runtime: int  # What the interpreter, the libraries and the checkpoint writers take of `host`.
    offload: Offload | None = None  # Decided once, since the state does not move between steps.


class Footprint:
    """All that one rank holds on the device and the host. The counts and the checkpoint are all ranks'."""

    def __init__(
        self, model: MemoryModel, load: Load, budget: Budget, update: str, most: Most = _ALL
    ) -> None:
        sizes, on_host = model.sizes, model.device_type == "cpu"
        self.parameters = sum(block.parameters for block in model.blocks)
        self.trainable = sum(block.trainable for block in model.blocks)
        self.placement = Placement() if budget.device is None else model.fit(load, budget.device)
        spilled = self.placement.spilled
        self.slot_bytes = model.slot_bytes
        self.working_bytes = working = model.working_bytes(load, by_slice=self.placement.by_slice)
        self.input_bytes = (len(sizes.layers) + 1 - spilled) * model.input_bytes(load.tokens)
        self.device_bytes = self.slot_bytes + self.input_bytes + self.working_bytes
        self.fits_device = budget.device is None or self.device_bytes <= budget.device
        # Master weights and two moments, before compression.
        self.checkpoint_bytes = (
            12 * self.trainable + 4 * (self.parameters - self.trainable) * sizes.saves_frozen
        )
        self.offload = offload = budget.offload or arrange(
            model.shares, model.element_bytes, streaming=update == "streaming", room=None
        )
        self.state_bytes, self.gradient_bytes = offload.state_bytes, offload.gradient_bytes
        self.spilled_bytes = spilled * model.input_bytes(load.tokens)
        # Loading and exporting hold a tensor, at a time when PyTorch's working memory is free.
        self.runtime_bytes = budget.runtime + max(0, model.passing_bytes - (working if on_host else 0))
        self.host_bytes = offload.memory_bytes + self.spilled_bytes + self.runtime_bytes
        self.host_bytes += self.device_bytes if on_host else 0
        # Staging comes on top of `host_bytes`, and only while storage is behind.
        spare = budget.host - self.host_bytes
        staging = max(spare, 0) / 2 if budget.staging is None else budget.staging
        # With state on disk, a save uses the disk instead.
        self.staging_bytes = 0 if offload.disk_bytes else min(staging, self.checkpoint_bytes // model.ranks)
        self.fits_host = self.staging_bytes <= spare

        # What is kept for speed comes on top of `device_bytes`. The host gives no warning before it runs out,
        # so as the device it gives only half of what staging leaves, and nothing once state is on disk.
        rooms = [0 if offload.disk_bytes else int(spare - self.staging_bytes) // 2] if on_host else []
        rooms += [] if budget.device is None else [budget.device - self.device_bytes]
        if self.placement == Placement():
            self.placement = model.spend(load, max(0, min(rooms, default=0)), most)
        self.kept_activation_bytes = self.placement.kept * model.activation_bytes(load)
        self.kept_weight_bytes = sum(map(model.weight_bytes, self.placement.resident))

    @property
    def spent_bytes(self) -> int:
        """All the device memory that the step uses."""
        return self.device_bytes + self.kept_activation_bytes + self.kept_weight_bytes
