"""How PyTorch tensors cross into the core: as address, dtype, shape and device."""

from functools import cache

import torch

from tidemill._core import Error, TensorView


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"PyTorch {torch.__version__} has no dtype {name}; a newer PyTorch can load this tensor")
    return dtype


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is exactly its values in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is dense, else a dense copy on the same device."""
    return tensor if is_dense(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def view(tensor: torch.Tensor) -> TensorView:
    """Describes a dense CPU or CUDA tensor. The caller keeps it alive while the core uses the view."""
    return TensorView(tensor.data_ptr(), dtype_name(tensor.dtype), tensor.shape, tensor.get_device())
