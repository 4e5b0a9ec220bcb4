"""Which of the Engine's state goes to disk, and what that costs. It is arithmetic only, for planning.

A block's tier says how much of it is on disk. Each tier includes the ones before it.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tidemill._engine.sizes import BlockSize

IN_MEMORY, MOMENTS, LOWER_HALVES, GRADIENTS, WEIGHTS = range(5)

_MIB = 1 << 20
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Bytes of frozen weights for each trained parameter, as with LoRA.
_MOSTLY_FROZEN = 32


class Offload(NamedTuple):
    tiers: tuple[int, ...]
    # In memory: master weights, frozen weights and moments; gradients; and buffers for the disk.
    state_bytes: int
    gradient_bytes: int
    buffer_bytes: int
    # The space that is reserved, and the traffic of one step.
    disk_bytes: int
    read_bytes: int
    written_bytes: int

    @property
    def memory_bytes(self) -> int:
        return self.state_bytes + self.gradient_bytes + self.buffer_bytes


def arrange(
    blocks: Sequence["BlockSize"], element_bytes: int, *, streaming: bool, room: int | None
) -> Offload:
    """Moves as little to disk as `room` bytes of memory demand. `blocks[0]` is the outer block.

    If nothing fits, everything is on disk and `memory_bytes` is more than `room`.
    """
    tiers = [IN_MEMORY] * len(blocks)
    costs = measure(blocks, element_bytes, streaming=streaming, tiers=tiers)
    for index, tier in _moves(blocks, element_bytes, streaming=streaming):
        if room is None or costs.memory_bytes <= room:
            break
        tiers[index] = max(tiers[index], tier)
        costs = measure(blocks, element_bytes, streaming=streaming, tiers=tiers)
    return costs


def _moves(
    blocks: Sequence["BlockSize"], element_bytes: int, *, streaming: bool
) -> Iterator[tuple[int, int]]:
    """Each block and its next tier, the cheapest first."""
    layers = range(1, len(blocks))
    # The buffers hold one layer, so the disk keeps busy only if its layers are spread among the others.
    spread = sorted(layers, key=lambda index: index * _GOLDEN_RATIO % 1)
    # Frozen weights cost the same traffic as moments, but all of it reads, which do not wear the drive.
    for index in (0, *spread):
        block = blocks[index]
        if element_bytes * block.masters + block.published_bytes > _MOSTLY_FROZEN * block.trainable:
            yield index, WEIGHTS
    # Deferred updates run ahead of the forward pass, which can start sooner if the first blocks are quick.
    for tier in (MOMENTS, LOWER_HALVES):
        yield from ((index, tier) for index in (*(spread if streaming else reversed(layers)), 0))
    # Nothing hides the outer block's gradient, but its weights are uploaded only once a step.
    yield from ((index, GRADIENTS) for index in (*spread, 0))
    yield from ((index, WEIGHTS) for index in (0, *spread))


def measure(
    blocks: Sequence["BlockSize"], element_bytes: int, *, streaming: bool, tiers: Sequence[int]
) -> Offload:
    """The costs of the given tiers, one for each block."""
    state = gradients = disk = read = written = 0
    # What the buffers must suit: the largest block, weights and gradient; an update's width and length.
    largest = ahead = behind = widest = longest = 0
    for index, (block, tier) in enumerate(zip(blocks, tiers, strict=True)):
        trained = element_bytes * block.trainable
        weights = trained + element_bytes * block.masters + block.published_bytes
        lower = 4 - element_bytes
        held = (0, 8 * block.trainable, lower * (block.trainable + block.masters), 0, weights)
        state += sum(held[tier + 1 :])
        disk += sum(held[: tier + 1])
        each = sum((0, 8, lower, 0 if streaming else element_bytes, element_bytes)[: tier + 1])
        read += each * block.trainable
        written += each * block.trainable
        largest = max(largest, weights + held[LOWER_HALVES])
        if tier and trained:
            widest, longest = max(widest, each // element_bytes), max(longest, trained)
        if tier >= GRADIENTS and not streaming:
            disk += trained
            behind = max(behind, _ring_demand(index, trained))
        elif not streaming:
            gradients += trained
        if tier >= WEIGHTS:
            # Backward reads them again, but for the last two layers. The outer block stays on the device.
            read += trained if index == 0 else weights * (2 if index < len(blocks) - 2 else 1)
            ahead = max(ahead, _ring_demand(index, weights))
    if streaming:
        turns = (blocks[:1], blocks[1::2], blocks[2::2])
        gradients = element_bytes * sum(max((b.trainable for b in turn), default=0) for turn in turns)
    buffers = _ring_bytes(ahead) + _ring_bytes(behind) + _update_bytes(widest, longest)
    buffers += _cache_bytes(largest) if any(tiers) else 0
    return Offload(tuple(tiers), state, gradients, buffers, disk, read, written)


# The rest mirrors src/offload/ring.h, src/offload/disk.cpp and src/engine/disk_update.cpp.


def _ring_demand(index: int, size: int) -> int:
    return size if index else min(size, 32 * _MIB)


def _ring_bytes(layer: int) -> int:
    piece = min(max(layer // _MIB // 16, 1), 4) * _MIB
    return layer and (-(-layer // piece) + 4) * piece


def _cache_bytes(block: int) -> int:
    return min(96, 4 + -(-block // _MIB)) * _MIB


def _update_bytes(segments: int, gradient: int) -> int:
    return min(16, -(-gradient // (2 * _MIB))) * segments * _MIB
