"""Which part of a tensor this rank holds."""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from tidemill._core import Error


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    # The global ranks that hold this same part, and the lowest that holds any.
    replicas: tuple[int, ...]
    first_rank: int
    ranks: int


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    inner: torch.Tensor = (
        tensor if type(tensor) is torch.Tensor or not is_dtensor(tensor) else tensor._local_tensor
    )
    return inner


def placement(dtensor: Any, path: str) -> Placement:
    try:
        return _placement(dtensor.shape, dtensor.device_mesh, dtensor.placements)
    except Error as error:
        raise Error(f"{path} is {error}") from None


@lru_cache(maxsize=1024)
def _placement(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> Placement:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(each.is_partial() for each in placements):
        raise Error("a DTensor with a pending reduction; redistribute it first")
    if mesh.get_coordinate() is None:
        raise Error("a DTensor whose mesh does not include this rank; leave it out of this rank's state")
    _, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    here = zip(placements, mesh.get_coordinate(), strict=True)
    replicas = mesh.mesh[tuple(slice(None) if each.is_replicate() else at for each, at in here)]
    return Placement(
        tuple(shape), tuple(offset), tuple(replicas.flatten().tolist()), int(mesh.mesh.min()), mesh.size()
    )
