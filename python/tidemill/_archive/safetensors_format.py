"""Writes safetensors a tensor at a time. Its own package wants all of a file's in memory at once."""

import json
import math
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tidemill._core import Error, element_size

MAX_HEADER_BYTES = 100_000_000  # The safetensors package's own limit.

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    return element_size(dtype) * math.prod(shape)


def write(path: Path, tensors: Iterable[tuple[str, str, Sequence[int]]], values: Iterable[Any]) -> None:
    """Each tensor is given by name, dtype and shape, and then by a buffer or a torch tensor on the host."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape in tensors:
        if dtype not in _CODES:
            raise Error(f"cannot export {name}: safetensors has no dtype {dtype}")
        if name in entries:
            raise Error(f"cannot export {name}: safetensors reserves that name")
        end = offset + byte_size(dtype, shape)
        entries[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for each in values:
            file.write(each if isinstance(each, memoryview) else _bytes_of(each))
            del each  # Before the next is made.


def _bytes_of(tensor: Any) -> Any:
    import torch

    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
