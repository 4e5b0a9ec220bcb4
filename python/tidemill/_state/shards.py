"""Which part of a tensor this rank holds."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch

from tidemill._core import Error

Indices: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Box:
    """A block that lies at `offset` in the whole tensor, and at `local_offset` in this rank's part."""

    offset: tuple[int, ...]
    local_offset: tuple[int, ...]
    shape: tuple[int, ...]

    def of(self, part: torch.Tensor) -> torch.Tensor:
        if part.shape == self.shape:
            return part
        ranges = zip(self.local_offset, self.shape, strict=True)
        return part.detach()[tuple(slice(start, start + size) for start, size in ranges)]


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]  # Only a _StridedShard gives a rank more than one.
    # The global ranks that hold this same part, and the lowest that holds any.
    replicas: tuple[int, ...]
    first_rank: int
    ranks: int


_MOST_KNOWN = 1 << 16
_known: dict[tuple[int, int, torch.Size, torch.Size], tuple[Placement, object, object]] = {}


def needs_its_group(ranks: Sequence[int]) -> str:
    return (
        f"it belongs to an Engine that is sharded over the ranks {list(ranks)}, and this rank holds only its "
        "share; save it on all of them with a Checkpointer that has the same group= as the Engine, or call "
        "save_pretrained"
    )


def is_dtensor(value: object) -> bool:
    return _is_dtensor_class(type(value))


def _subclasses_dtensor(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(kind, module.DTensor)


_is_dtensor_class: Callable[[type], bool] = lru_cache(maxsize=256)(_subclasses_dtensor)


def local(tensor: Any) -> torch.Tensor:
    inner: torch.Tensor = tensor._local_tensor if _is_dtensor_class(type(tensor)) else tensor
    return inner


def placement(dtensor: Any, path: str) -> Placement:
    spec = dtensor._spec
    # Hashing a mesh and its placements is slow, and neither changes. The entry keeps their ids in use.
    key = id(spec.mesh), id(spec.placements), spec.shape, dtensor._local_tensor.shape
    if (known := _known.get(key)) is None:
        try:
            placed = _placement(*key[2:], spec.mesh, spec.placements)
        except Error as error:
            raise Error(f"{path} is {error}") from None
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        known = _known[key] = placed, spec.mesh, spec.placements
    return known[0]


def split(dtensor: Any, placed: Placement) -> Iterator[tuple[torch.Tensor, Placement]]:
    """For each box, an alias whose `local` part is that box. It shares the DTensor's version counter."""
    for box in placed.boxes:
        alias = dtensor.detach()
        alias._local_tensor = box.of(dtensor._local_tensor)
        yield alias, replace(placed, boxes=(box,))


@lru_cache(maxsize=1024)
def _placement(shape: torch.Size, held: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> Placement:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(each.is_partial() for each in placements):
        raise Error("a DTensor with a pending reduction; redistribute it first")
    if mesh.get_coordinate() is None:
        raise Error("a DTensor whose mesh does not include this rank; leave it out of this rank's state")
    if any(hasattr(each, "split_factor") for each in placements):
        boxes = strided_boxes(
            shape, held, list(zip(placements, mesh.shape, mesh.get_coordinate(), strict=True))
        )
    else:
        _, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
        boxes = (Box(tuple(offset), (0,) * len(shape), tuple(held)),)
    here = zip(placements, mesh.get_coordinate(), strict=True)
    replicas = mesh.mesh[tuple(slice(None) if each.is_replicate() else at for each, at in here)]
    return Placement(
        tuple(shape), boxes, tuple(replicas.flatten().tolist()), int(mesh.mesh.min()), mesh.size()
    )


def strided_boxes(
    shape: Sequence[int], held: Sequence[int], splits: list[tuple[Any, int, int]]
) -> tuple[Box, ...]:
    """`splits` has, for each dimension of the mesh, the placement, the size and this rank's coordinate."""
    if 0 in held:
        return (Box((0,) * len(shape), (0,) * len(shape), tuple(held)),)
    runs = []
    for dim, size in enumerate(shape):
        own = [
            (getattr(each, "split_factor", 1), ranks, at)
            for each, ranks, at in splits
            if not each.is_replicate() and each.dim % len(shape) == dim
        ]
        found = (indices for indices in _candidates(size, own) if len(indices) == held[dim])
        if (indices := next(found, None)) is None:
            raise Error(
                f"a DTensor whose part {list(held)} does not follow from its placements; redistribute it"
            )
        starts = [0, *((np.flatnonzero(np.diff(indices) != 1) + 1).tolist())]
        runs.append([(int(indices[a]), a, b - a) for a, b in itertools.pairwise([*starts, len(indices)])])
    return tuple(Box(*zip(*each, strict=True)) for each in itertools.product(*runs))


def _candidates(size: int, splits: list[tuple[int, int, int]]) -> Iterator[Indices]:
    """The positions that a rank holds in one dimension, given each (split factor, ranks, coordinate).

    FSDP2 shards what tensor parallelism has sharded already, and marks that with a split factor. With uneven
    sizes, that is not always what PyTorch's definition of the placements gives, so both are tried.
    """
    if splits and 1 < splits[0][0] == math.prod(ranks for _, ranks, _ in splits[1:]):
        first, *later = splits
        if all(factor == 1 for factor, _, _ in later):
            yield _take(size, [*later, (1, *first[1:])])
    yield _take(size, splits)


def _take(size: int, splits: list[tuple[int, int, int]]) -> Indices:
    def chunk(indices: Indices, chunks: int, at: int) -> Indices:  # As torch.chunk cuts.
        step = -(-len(indices) // chunks)
        return indices[at * step : (at + 1) * step]

    indices: Indices = np.arange(size)
    for factor, ranks, at in splits:
        indices = np.concatenate([chunk(chunk(indices, factor, group), ranks, at) for group in range(factor)])
    return indices
