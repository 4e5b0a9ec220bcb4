"""Lossless compression of one tensor."""

from typing import Literal

import torch

from tidemill import _core
from tidemill._core import Error
from tidemill.tensors import dense, torch_dtype, view


def _whole_number(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise Error(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return value


def _thread_count(threads: int | None) -> int:
    return 0 if threads is None else _whole_number("threads", threads, 1, 4096)


def compress(
    tensor: torch.Tensor,
    *,
    codec: Literal["auto", "ans", "zstd", "none"] = "auto",
    level: int = 1,
    threads: int | None = None,
) -> bytes:
    """Compresses a tensor's dtype, shape and exact bits, under checksums. The tensor is only read."""
    options = str(codec), _whole_number("level", level, -131072, 22)
    return _core.compress(view(dense(tensor)), *options, _thread_count(threads))


def decompress(
    blob: bytes, *, device: str | torch.device = "cpu", threads: int | None = None
) -> torch.Tensor:
    data = memoryview(blob)
    dtype, shape = _core.describe_blob(data)
    tensor = torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
    _core.decompress(data, view(tensor), _thread_count(threads))
    return tensor.to(device)
