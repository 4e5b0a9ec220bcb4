"""NVIDIA's own GPU codecs as peers, through the batched C API of nvCOMP 6. They carry no checksums."""

import ctypes
import importlib
import time
from typing import Any

import torch

# What NVIDIA's headers recommend.
CHUNK = 1 << 16
ANS_TYPES = {torch.bfloat16: 10, torch.float32: 11}


class Options(ctypes.Structure):
    """Every options struct has 64 bytes. ANS keeps its data type in the second word."""

    _fields_ = (("words", ctypes.c_int32 * 16),)


def library() -> Any:
    try:
        return importlib.import_module("nvidia.libnvcomp").load_library()
    except ImportError:
        return None


def _call(name: str, *arguments: Any) -> None:
    raw = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
    status = getattr(library(), name)(*(ctypes.c_size_t(a) if isinstance(a, int) else a for a in raw))
    if status != 0:
        raise RuntimeError(f"{name} failed with status {status}")


def _timed(name: str, *arguments: Any) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    _call(name, *arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(codec: str, tensor: torch.Tensor) -> tuple[int, float, float]:
    """Stored bytes and seconds each way, for "ANS" or "Zstd", on a whole number of chunks."""
    prefix, count, stream = (
        f"nvcompBatched{codec}",
        tensor.nbytes // CHUNK,
        torch.cuda.current_stream().cuda_stream,
    )
    options = Options()
    options.words[1] = ANS_TYPES[tensor.dtype] if codec == "ANS" else 0

    def space(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def temp(direction: str) -> torch.Tensor:
        size = ctypes.c_size_t()
        _call(
            f"{prefix}{direction}GetTempSize",
            count,
            CHUNK,
            options,
            ctypes.byref(size),
            tensor.nbytes,
            stream,
        )
        return space(size.value)

    def pointers(memory: torch.Tensor, step: int) -> torch.Tensor:
        return memory.data_ptr() + step * torch.arange(count, device="cuda")

    bound = ctypes.c_size_t()
    _call(f"{prefix}CompressGetMaxOutputChunkSize", CHUNK, options, ctypes.byref(bound))
    slot = -(-bound.value // 256) * 256
    packed, restored = space(count * slot), torch.empty_like(tensor)
    full = torch.full((count,), CHUNK, device="cuda")
    sizes, written = torch.zeros_like(full), torch.zeros_like(full)
    statuses = torch.zeros(count, dtype=torch.int32, device="cuda")

    work = temp("Compress")
    source = pointers(tensor, CHUNK), full, CHUNK, count, work, work.nbytes
    encode = _timed(
        f"{prefix}CompressAsync", *source, pointers(packed, slot), sizes, options, statuses, stream
    )
    if statuses.any():
        raise RuntimeError(f"nvCOMP's {codec} failed on a chunk")
    work = temp("Decompress")
    frames = pointers(packed, slot), sizes, full, written, count, work, work.nbytes
    decode = _timed(f"{prefix}DecompressAsync", *frames, pointers(restored, CHUNK), options, statuses, stream)
    if not restored.equal(tensor):
        raise RuntimeError(f"nvCOMP's {codec} did not restore its input")
    return int(sizes.sum()), encode, decode
