"""How long a step takes at best, and how large a batch keeps the GPU busy."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from tidemill import Error
from tidemill._engine import offload, sizes
from tidemill._engine.memory import Footprint
from tidemill._finetune.planning import Planner

# The share of a step in which a GPU that counts as busy computes.
_BUSY = 0.9
_LARGEST_BATCH = 1 << 20


class Speeds(NamedTuple):
    """In a second: operations, bytes each way, parameters through AdamW, and one folder's bytes in all.

    `updates` and `disk` are a host's, which its ranks share. `peers` is what a GPU receives from the others.
    """

    flops: float
    link: float
    updates: float
    disk: float
    peers: float = math.inf


class StepTime(NamedTuple):
    seconds: float
    # These two overlap.
    compute_seconds: float
    disk_seconds: float
    tokens_to_hide_transfers: int
    # What one rank uploads and downloads, and what it receives from the others. It sends them as much.
    link_bytes: int
    peer_bytes: int


class Pace:
    """Times the runs of one model, whose options may differ."""

    def __init__(self, config: Any, speeds: Speeds) -> None:
        self._speeds, self._active_share = speeds, active_share(config)
        self._layer_types = getattr(config.get_text_config(), "layer_types", None)

    def step(self, planner: Planner) -> StepTime:
        speeds, plan, tokens, model = self._speeds, planner.plan(), planner.step_tokens, planner.sizes
        memory, sharing, others = planner.memory, planner.host.ranks, planner.ranks - 1
        shares, streaming = memory.shares[1:], planner.setup.update == "streaming"
        parameters, trainable = (
            plan.parameters - model.outer.parameters,
            plan.trainable - model.outer.trainable,
        )
        # A product costs two operations a parameter and token.
        a_token = 2 * parameters * self._active_share / speeds.flops
        trained = sum(share.trainable for share in memory.shares)
        one_pass, update = a_token * tokens, sharing * trained / speeds.updates
        attention = 4 * model.attention_size * self._attended(planner) * tokens / speeds.flops
        sent = sum(map(memory.sent_bytes, shares))
        sent_again = sent - plan.kept_weight_bytes // planner.ranks
        gradients = memory.element_bytes * trained
        # The all-gather of one layer overlaps the upload of the next, so the slower of the two sets the pace.
        arriving = min(speeds.link, speeds.peers / others) if others else speeds.link
        upload, spill = sent / arriving, plan.spilled_bytes / speeds.link
        # All-gathers and reduce-scatters take turns.
        again = max(sent_again / speeds.link + spill, others * (sent_again + gradients) / speeds.peers)
        disk_speed = speeds.disk * max(len(planner.setup.offload_dir), 1) / sharing
        early, late = (size / disk_speed for size in _disk_traffic(planner, plan))

        # A frozen layer that stays on the device is uploaded once for the whole run.
        settled = (shares[layer] for layer in plan.placement.resident)
        once = sum(memory.sent_bytes(layer) for layer in settled if not layer.trainable)
        forward = max(
            one_pass + attention, (sent - once) / arriving, spill, early, 0 if streaming else update
        )
        recomputed = 1 - plan.placement.kept / len(model.layers)
        # An adapter on fused experts takes its gradient from that of the whole tensor.
        passes = 1 + recomputed + (1 if model.largest_merged else trainable / parameters)
        going_back = passes * one_pass + (2 + recomputed) * attention
        backward = max(going_back, again, late, update if streaming else 0)
        head_passes = 2 + model.outer.trainable / model.outer.parameters
        loss = 2 * head_passes * model.vocab_size * model.hidden_size * tokens / speeds.flops
        # Forward has the least compute to hide an upload behind: backward has two or three passes for it.
        to_hide = planner.ranks * math.ceil(upload / a_token)
        compute = one_pass + attention + loss + going_back
        moved = memory.sent_bytes(memory.shares[0]) + sent - once + sent_again + gradients
        link = moved + 2 * plan.spilled_bytes
        return StepTime(forward + loss + backward, compute, early + late, to_hide, link, others * moved)

    def _attended(self, planner: Planner) -> float:
        """The keys that a token attends to on average, summed over the layers."""
        row, model = planner.seq_len, planner.sizes
        window = min(model.sliding_window or row, row)
        local = window * (1 - window / row / 2)
        if not self._layer_types:
            return len(model.layers) * local
        seen = {"full_attention": row / 2, "sliding_attention": local, "chunked_attention": window / 2}
        return sum(seen.get(kind, 0) for kind in self._layer_types)

    def busy_batch_size(self, planner: Planner) -> int | None:
        """The smallest that hides the link, AdamW and the disk, whether or not it fits."""

        def busy(examples: int) -> bool:
            time = self.step(planner.changed(batch_size=planner.ranks * examples))
            return time.compute_seconds >= _BUSY * time.seconds

        examples = _first_batch_size(busy)
        return examples and planner.ranks * examples


def largest_batch_size(planner: Planner) -> int:
    """That fits, or 0."""
    too_large = _first_batch_size(lambda size: planner.changed(batch_size=size).problem() is not None)
    return too_large - 1 if too_large else _LARGEST_BATCH


def _first_batch_size(holds: Callable[[int], bool]) -> int | None:
    upper = 1
    while not holds(upper):
        if upper == _LARGEST_BATCH:
            return None
        upper *= 4
    return bisect_left(range(upper), True, lo=upper // 4 + 1, key=holds)


def _disk_traffic(planner: Planner, plan: Footprint) -> tuple[int, int]:
    """The bytes that move beside the forward pass, and beside the backward pass."""
    model, total = planner.memory, plan.offload.read_bytes + plan.offload.written_bytes
    placed = list(zip(model.shares, plan.offload.tiers, strict=True))
    weights = sum(model.sent_bytes(block) for block, tier in placed if tier >= offload.WEIGHTS)
    if planner.setup.update == "streaming":
        return weights, total - weights
    # A deferred update runs beside the next forward pass.
    gradients = model.element_bytes * sum(b.trainable for b, tier in placed if tier >= offload.GRADIENTS)
    late = min(gradients + weights, total - weights)
    return total - late, late


def active_share(config: Any) -> float:
    """Of the parameters in the layers, the share that one token uses. It is below 1 with experts."""
    text = config.get_text_config()
    chosen = getattr(text, "num_experts_per_tok", None)
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), None)
    # Llama 4 runs every expert on every token, and weights the unchosen ones by zero.
    if not chosen or not experts or text.model_type == "llama4_text":
        return 1
    try:
        layers = sizes.measure(config, ["*.experts.*"]).layers
    except Error:  # No layer has experts under that name.
        return 1
    shared = sum(layer.trainable for layer in layers) / sum(layer.parameters for layer in layers)
    return float(shared + (1 - shared) * chosen / experts)
