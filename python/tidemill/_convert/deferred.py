"""Tensors whose values are not read until a writer asks for them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tidemill import _tensors

# Its items are opaque, of the tensor's element size. numpy lacks most dtypes, and a file need not align them.
Elements: TypeAlias = np.ndarray[Any, Any]

_MOST_LISTED = 8


class Piece(NamedTuple):
    offset: tuple[int, ...]
    elements: Elements


@dataclass(eq=False)
class Values:
    """What tied tensors share. `pieces` cover the shape exactly. If `mapped`, they take up no memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], list[Piece]]
    mapped: bool = True
    sharded: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> memoryview:
        """The bytes, in row-major order."""
        if not self.nbytes:
            return memoryview(b"")
        pieces = self.pieces()
        if len(pieces) == 1 and pieces[0].elements.flags.c_contiguous:
            whole = pieces[0].elements
        else:
            whole = np.empty(self.shape, opaque(self.dtype))
            for offset, elements in pieces:
                ranges = (
                    slice(start, start + size) for start, size in zip(offset, elements.shape, strict=True)
                )
                box: Any = (*ranges, ...)
                whole[box] = elements
        return whole.reshape(-1).view(np.uint8).data

    def tensor(self) -> torch.Tensor:
        """In memory of its own."""
        made = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if self.nbytes:
            made.view(-1).view(torch.uint8).numpy()[:] = self.read()
        return made


@dataclass(frozen=True, eq=False)
class Deferred:
    """Stands for a strided tensor in a state."""

    values: Values
    requires_grad: bool = False
    is_parameter: bool = False


def opaque(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(f"V{dtype.itemsize}")


def single(elements: Elements) -> list[Piece]:
    return [Piece((0,) * elements.ndim, elements)]


def elements_of(tensor: torch.Tensor) -> Elements:
    flat = _tensors.dense(tensor.detach()).view(-1).view(torch.uint8).numpy()
    return flat.view(opaque(tensor.dtype)).reshape(tensor.shape)


def of_tensor(tensor: torch.Tensor) -> Values:
    return Values(tensor.dtype, tuple(tensor.shape), lambda: single(elements_of(tensor)))


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in the dicts, lists and tuples of a state, parents first."""
    yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in (int, float):
                yield from walk(item, f"{path}/{key}" if path else str(key))


def some(names: Iterable[str]) -> str:
    """For a message."""
    distinct = dict.fromkeys(name[:200] or "the state" for name in names)
    more = len(distinct) - _MOST_LISTED
    return ", ".join(islice(distinct, _MOST_LISTED)) + (f" and {more} more" if more > 0 else "")


def parameter_keys(value: Any) -> list[Any]:
    """The positions or names that an optimizer's state_dict() lists. Nothing for any other value."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return []
    listed = [group.get("params") for group in groups]
    keys = [key for each in listed for key in each] if all(type(each) is list for each in listed) else []
    return keys if all(type(key) in (int, str) for key in keys) else []
