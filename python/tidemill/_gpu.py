"""Which GPUs the core drives itself. Tensors on any other accelerator go through PyTorch's own copies."""

import importlib
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import torch

from tidemill import _core


def obstacle(index: int) -> str | None:
    """Why the core cannot drive PyTorch's `cuda:<index>`, or None if it can."""
    if torch.version.hip:
        return "it is an AMD GPU, and tidemill's GPU back end is for NVIDIA's"
    try:
        _core.open_gpu(index)
    except _core.Error as error:
        return str(error)
    return None


def holds(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on a GPU that the core drives."""
    return tensor.is_cuda and _drives(tensor.get_device())


@cache
def _drives(index: int) -> bool:
    if reason := obstacle(index):
        warn([f"tidemill copies tensors raw from cuda:{index} through PyTorch, which is slower: {reason}"])
    return reason is None


def current_streams(devices: Iterable[int]) -> dict[int, int]:
    """Also readies the GPU codec, if any of these is a GPU. The host is -1."""
    streams = {index: torch.cuda.current_stream(index).cuda_stream for index in devices if index >= 0}
    if streams:
        load_nvcomp()
    return streams


@cache
def load_nvcomp() -> None:
    """Loads NVIDIA's library into the process if the `nvcomp` extra is installed; the core then finds it."""
    with suppress(ImportError, OSError):
        importlib.import_module("nvidia.libnvcomp").load_library()


def warn(messages: Iterable[str], stacklevel: int = 3) -> None:
    """For the core's word that a GPU is slower than it should be, which it gives once in a process."""
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
