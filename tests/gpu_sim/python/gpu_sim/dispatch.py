"""Decides what becomes of each PyTorch operator on the simulated GPU.

PyTorch's CUDA allocator, streams, events, pinning and copies between devices are the real code, calling the
simulated runtime. Only its compute kernels are replaced.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_sim.cpu_kernels import run_on_cpu, tensors_in

aten = torch.ops.aten

# Like views, these launch no kernel.
_WITHOUT_KERNELS = {
    aten._fused_sdp_choice,
    aten._local_scalar_dense,
    aten._pin_memory,
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.is_pinned,
    aten.is_same_size,
    aten.is_set_to,
    aten.new_empty,
    aten.new_empty_strided,
    aten.record_stream,
    aten.resize_,
    aten.set_,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class SimulatedKernels(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it means importing it, which would cost every process seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            # A subclass such as DTensor goes first, and comes back here with its plain tensors.
            return NotImplemented
        tensors = tensors_in([args, list(kwargs.values())])
        devices = [tensor.device for tensor in tensors]
        if kwargs.get("device") is not None:
            devices.insert(0, torch.device(kwargs["device"]))
        gpu = next((device for device in devices if device.type == "cuda"), None)
        if gpu is None or any(device.type == "meta" for device in devices):
            return func(*args, **kwargs)
        if _is_composite(func):
            with simulating():
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.namespace == "tidemill":  # Python functions that call other operators.
            with simulating():
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if _launches_nothing(func):
            return func(*args, **kwargs)
        if func is aten._to_copy.default and devices[0] != args[0].device:
            return _move(args[0], **kwargs)
        if func is aten.copy_.default and args[0].device != args[1].device:
            return _copy_between_devices(*args, **kwargs)
        return run_on_cpu(func, args, kwargs, tensors, gpu)


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    """Unlike `with mode`, this leaves alone the flags that PyTorch shares between threads."""
    torch._C._push_on_torch_dispatch_stack(SimulatedKernels())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@functools.cache
def _is_composite(func: OpOverload) -> bool:
    """Whether it only calls other operators. Autograd takes these apart, except in inference mode."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CUDA)


@functools.cache
def _launches_nothing(func: OpOverload) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket in _WITHOUT_KERNELS


def _move(source: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    if non_blocking and torch.device(options["device"]).type == "cpu":
        options["pin_memory"] = True
    return _copy_between_devices(aten.empty_like(source, **options), source, non_blocking)


def _copy_between_devices(to: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Converts on either side of a plain copy, which PyTorch makes with cudaMemcpyAsync."""
    with simulating():
        source = source.to(to.dtype).expand_as(to).resolve_conj().resolve_neg().contiguous()
    if to.is_contiguous() and not to.is_conj() and not to.is_neg():
        return to.copy_(source, non_blocking)
    arrived = torch.empty_like(source, device=to.device).copy_(source, non_blocking and to.is_cuda)
    with simulating():
        return to.copy_(arrived)
