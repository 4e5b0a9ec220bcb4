"""Runs an operator's CPU kernel in place of its CUDA kernel, on the bytes behind the device addresses."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from gpu_sim.library import library

aten = torch.ops.aten

_CPU = torch.device("cpu")
_BACKING_OFFSET = library().gpu_sim_backing_offset()
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their results, if only to size a tensor, so on a GPU they wait for the stream.
_SYNCHRONIZING = {
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}
_cpu_generator_lock = threading.RLock()


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def run_on_cpu(
    func: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], gpu: torch.device
) -> Any:
    """Does the stream's earlier work, and then the operator's. `tensors` are those among the arguments."""
    index = torch.cuda.current_device() if gpu.index is None else gpu.index
    _check_devices(func, tensors, index)
    if _synchronizes(func, args):
        # Through PyTorch, so that torch.cuda.set_sync_debug_mode sees it.
        torch.cuda.current_stream(index).synchronize()
    _finish_stream(index)

    views = {id(tensor): _host_view(tensor) if tensor.is_cuda else tensor for tensor in tensors}
    originals = {id(views[id(tensor)]): tensor for tensor in tensors}
    args = _map(lambda tensor: views[id(tensor)], args)
    kwargs = {name: _map(lambda tensor: views[id(tensor)], value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        kwargs["device"] = _CPU
    if torch.Tag.nondeterministic_seeded in func.tags:
        generator = kwargs.get("generator") or torch.cuda.default_generators[index]
        if "generator" in kwargs:
            kwargs["generator"] = None
        with _drawing_from(generator):
            results = func(*args, **kwargs)
    else:
        results = _call(func, args, kwargs)

    def on_device(result: torch.Tensor) -> torch.Tensor:
        original = originals.get(id(result))
        if original is None:
            return _upload(result, index)
        if original.shape != result.shape:  # An `out` argument that the operator resized.
            _host_view(original.resize_(result.shape)).copy_(result)
        return original

    return _map(on_device, results)


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    return value


def _check_devices(func: OpOverload, tensors: list[torch.Tensor], index: int) -> None:
    if func.namespace != "aten" or func.overloadpacket is aten._foreach_copy_:
        return
    for tensor in tensors:
        may_be_on_host = tensor.dim() == 0 or func.overloadpacket in _INDEXING
        if tensor.get_device() != index and (tensor.is_cuda or not may_be_on_host):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {func} got "
                f"cuda:{index} and {tensor.device}"
            )


def _synchronizes(func: OpOverload, args: Any) -> bool:
    if func.overloadpacket is aten.index:
        return any(indices.dtype == torch.bool or indices.is_cpu for indices in tensors_in(args[1]))
    return func.overloadpacket in _SYNCHRONIZING


def _finish_stream(index: int) -> None:
    library().gpu_sim_finish_stream(index, torch._C._cuda_getCurrentRawStream(index))


def _host_view(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    storage = tensor.untyped_storage()
    address = storage.data_ptr() + _BACKING_OFFSET
    backing: Any = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
    # A collective goes on using the view after its operator has returned.
    backing.owner = storage
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(backing, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def _upload(result: torch.Tensor, index: int) -> torch.Tensor:
    tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=index)
    if result.numel():
        # Another thread may have queued work on this memory and freed it since the operator began.
        _finish_stream(index)
        ctypes.memmove(
            tensor.data_ptr() + _BACKING_OFFSET, result.data_ptr(), tensor.untyped_storage().nbytes()
        )
    return tensor


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Makes the CPU's random numbers depend on a CUDA generator's state alone, and advances that state."""
    with _cpu_generator_lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
        generator.set_offset(generator.get_offset() + 4)
        try:
            yield
        finally:
            torch.default_generator.set_state(saved)


def _call(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the CPU kernel, making up for the cases that only the CUDA kernel has."""
    if func is aten.histc.default and not args[0].is_floating_point():
        return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if func in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return func(args[0].float(), args[1], False)
    if func in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return func(*args[:3], args[0].dtype).to(args[3])
    if func.name() == "aten::addmm.dtype_out":
        return torch.addmm(*(each.to(args[3]) for each in args[:3]), **kwargs)
    results = func(*args, **kwargs)
    if func.namespace == "_c10d_functional":
        # The results are about to be copied to the device, so they must have arrived.
        return _map(torch.ops._c10d_functional.wait_tensor, results)
    return results
