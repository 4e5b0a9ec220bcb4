"""Lossless compression of one tensor, on the CPU or on the GPU that holds it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch

from tidemill import _core, _gpu
from tidemill._arguments import thread_count, zstd_level
from tidemill._core import Error
from tidemill._tensors import dense, torch_dtype, view

_MIB = 1 << 20
_LEAST_SCRATCH = 16 * _MIB
_INTEGERS = {1: torch.uint8, 2: torch.int16}


def compress(
    tensor: torch.Tensor,
    *,
    base: torch.Tensor | None = None,
    codec: Literal["auto", "ans", "zstd", "none"] = "auto",
    level: int = 1,
    threads: int | None = None,
) -> bytes:
    """Compresses a tensor losslessly, into bytes that hold its dtype, shape, values and checksums.

    Args:
        tensor: Is only read. A CUDA tensor is compressed on its GPU, after the current stream's work.
        base: A similar tensor of the same dtype and shape, such as the same weight at another step. Each
            chunk is stored as its difference from the base if that is smaller, and `decompress` then needs
            the same base. The work is done on the CPU.
        codec: "ans" suits floats, "zstd" suits data with repeats, and "auto" chooses for each chunk.
        level: zstd's compression level, wherever zstd is used.
        threads: CPU threads, by default one for each core. The result does not depend on it.
    Raises:
        Error: An option is invalid, the base has another dtype or shape, or a tensor is sparse, nested,
            quantised or has no data of its own.
    Example:
        blob = tidemill.compress(torch.randn(1024, 1024))
    """
    options = str(codec), zstd_level(level)
    count = thread_count(threads)
    tensor = _plain(tensor)
    if base is not None:
        tensor, base = tensor.cpu(), _host_base(base)
        return _core.compress_with_base(view(tensor), view(base), *options, count)
    if _gpu.holds(tensor):
        with _device_codec(tensor, *options) as on_device:
            if on_device:
                return on_device.compress(view(tensor), count)
    tensor = tensor.cpu()
    return _core.compress(view(tensor), *options, count)


def decompress(
    blob: bytes | bytearray | memoryview,
    *,
    base: torch.Tensor | None = None,
    device: str | int | torch.device = "cpu",
    out: torch.Tensor | None = None,
    threads: int | None = None,
) -> torch.Tensor:
    """Returns the tensor that was given to `compress`, bit for bit.

    Args:
        blob: The bytes that `compress` returned.
        base: The base that was given to `compress`, on any device. It is only read.
        device: Where to put the tensor. Without a base, a CUDA tensor is decompressed on its GPU.
        out: A contiguous tensor of the stored dtype and shape, to fill and return in place of a new one on
            `device`. That saves the time to map new memory. It may be `base`. If the blob or the base turns
            out to be damaged or wrong, `out` may have been partly overwritten.
        threads: CPU threads, by default one for each core.
    Raises:
        CorruptionError: The blob is damaged or cut short.
        Error: The base is missing or wrong, the blob has a newer format, `out` does not suit it, or the
            tensor cannot be allocated on `device`.
    Example:
        tensor = tidemill.decompress(tidemill.compress(torch.ones(8)))
    """
    count = thread_count(threads)
    data = _byte_view(blob)
    dtype, shape = _core.describe_blob(data)
    if out is None:
        tensor = _allocate(shape, torch_dtype(dtype), device)
    else:
        tensor = _destination(out, shape, torch_dtype(dtype), device)
    if base is None and _gpu.holds(tensor):
        with _device_codec(tensor) as on_device:
            if on_device:
                on_device.decompress(data, view(tensor))
                return tensor
    host = tensor if tensor.is_cpu else _allocate(shape, tensor.dtype, "cpu")
    if base is None:
        _core.decompress(data, view(host), count)
    else:
        base = _host_base(base)
        _core.decompress_with_base(data, view(base), view(host), count)
    if host is not tensor:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(host)
    return tensor


@contextmanager
def _device_codec(
    tensor: torch.Tensor, codec: str = "auto", level: int = 1
) -> Iterator[_core.DeviceCodec | None]:
    """None, with a warning, if the GPU cannot run the kernels or has no room: the host then does the work."""
    index = tensor.get_device()
    on_device = None
    if (scratch := _scratch(tensor)) is not None:
        with suppress(_core.OutOfDeviceMemory):
            on_device = _core.DeviceCodec(view(scratch), _gpu.current_streams([index])[index], codec, level)
    if on_device is None:
        _core.warn_of_full_gpu(index, _LEAST_SCRATCH)
    try:
        yield on_device if on_device and on_device.trusted else None
    finally:
        _gpu.warn(_core.take_gpu_warnings(index), stacklevel=5)


def _scratch(tensor: torch.Tensor) -> torch.Tensor | None:
    """From PyTorch's allocator, since freeing memory of our own would wait for the whole device."""
    for size in (min(_LEAST_SCRATCH + 12 * tensor.nbytes, 1088 * _MIB), 128 * _MIB, _LEAST_SCRATCH):
        with suppress(torch.OutOfMemoryError):
            return torch.empty(size, dtype=torch.uint8, device=tensor.device)
    return None


def _host_base(base: object) -> torch.Tensor:
    if not isinstance(base, torch.Tensor):
        raise Error(f"base must be a torch.Tensor, not {type(base).__name__}")
    return _plain(base, "use a base").cpu()


def _plain(tensor: object, purpose: str = "compress a tensor") -> torch.Tensor:
    """The tensor with its values dense in memory, copied only if they are not."""
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"compress takes a torch.Tensor, not {type(tensor).__name__}")
    if obstacle := _obstacle(tensor):
        raise Error(f"cannot {purpose} that {obstacle}")
    if not tensor.is_contiguous() and tensor.itemsize in _INTEGERS and not tensor.is_neg():
        # PyTorch cannot copy some of its narrow dtypes, and normalises bools as it does.
        return tensor.detach().view(_INTEGERS[tensor.itemsize]).contiguous().view(tensor.dtype)
    return dense(tensor)


def _obstacle(tensor: torch.Tensor) -> str | None:
    if tensor.is_quantized:
        return "is quantised; compress its int_repr() and keep its scale"
    if tensor.is_nested or tensor.layout is not torch.strided:
        return "is sparse or nested; compress its dense parts"
    if tensor.is_meta:
        return "is on the meta device, and so has no values"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}; compress the plain tensors inside it"
    try:
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else -1
    except RuntimeError:
        return "has no memory of its own, as inside vmap"
    if held >= 0:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        held -= tensor.itemsize * int(
            1 + tensor.storage_offset() + sum((size - 1) * step for size, step in steps)
        )
    return "has had its memory freed" if tensor.numel() and held < 0 else None


def _byte_view(blob: Any) -> memoryview:
    try:
        data = memoryview(blob)
    except TypeError:
        raise Error(f"decompress takes the bytes from compress, not {type(blob).__name__}") from None
    return data.cast("B") if data.c_contiguous and data.nbytes else memoryview(data.tobytes())


def _destination(out: object, shape: list[int], dtype: torch.dtype, device: object) -> torch.Tensor:
    """`out`, once it is known to suit, and marked as written for autograd and for a save in progress."""
    if not isinstance(out, torch.Tensor):
        raise Error(f"out must be a torch.Tensor, not {type(out).__name__}")
    if device != "cpu":
        raise Error(f"out is filled where it is, on {out.device}; leave out device={device!r}")
    if obstacle := _obstacle(out):
        raise Error(f"cannot decompress into a tensor that {obstacle.partition(';')[0]}")
    if out.dtype != dtype or list(out.shape) != shape:
        found = f"{out.dtype} of shape {list(out.shape)}"
        raise Error(f"the blob holds a {dtype} tensor of shape {shape}, but out is {found}")
    if not out.is_contiguous() or out.is_conj() or out.is_neg():
        raise Error(
            "out must be contiguous, and not a conjugate or negative view; use out.copy_() on the result"
        )
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)
    return out


def _allocate(shape: list[int], dtype: torch.dtype, device: str | int | torch.device) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"cannot make a {dtype} tensor of shape {shape} on device {device!r}: {reason}"
        ) from error
