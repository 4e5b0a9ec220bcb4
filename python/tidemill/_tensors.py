"""How PyTorch tensors cross into the core: as address, dtype, shape and device."""

from functools import cache
from typing import Any

import torch

from tidemill import _gpu
from tidemill._core import MAX_GATHER_DIMS, Error, TensorView

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"PyTorch {torch.__version__} has no dtype {name}; a newer PyTorch can load this tensor")
    return dtype


def is_plain(value: Any) -> bool:
    """Whether it is a strided tensor or parameter, and of no other subclass."""
    return type(value) in _PLAIN and value.layout is torch.strided


def version(tensor: torch.Tensor) -> int:
    """Its count of writes. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory is exactly its values in row-major order: this one, or a copy on its device."""
    is_dense = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return tensor if is_dense else tensor.detach().resolve_conj().resolve_neg().contiguous()


def view(tensor: torch.Tensor) -> TensorView:
    """Describes a dense CPU or CUDA tensor. The caller keeps it alive while the core uses the view."""
    return TensorView(tensor.data_ptr(), dtype_name(tensor.dtype), tensor.shape, tensor.get_device())


def addressable(tensor: torch.Tensor) -> bool:
    """Whether the core can read and write this tensor where it lies."""
    return readable(tensor) and (tensor.is_cpu or tensor.is_contiguous())


def readable(tensor: torch.Tensor) -> bool:
    """Whether the core can read this tensor where it lies."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_cpu or (
        _gpu.holds(tensor) and (tensor.is_contiguous() or tensor.dim() <= MAX_GATHER_DIMS)
    )


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a tensor that is not `readable`, by PyTorch's own copy."""
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def describe(tensor: torch.Tensor) -> tuple[int, str, tuple[int, ...], tuple[int, ...], int]:
    strides = () if tensor.is_contiguous() else tensor.stride()
    return tensor.data_ptr(), dtype_name(tensor.dtype), tensor.shape, strides, tensor.get_device()
