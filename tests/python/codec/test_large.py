"""A tensor over 4 GiB, in address space that needs a few megabytes of real memory."""

import ctypes
import mmap
import os

import torch

import tidemill

BLOCK = 4 << 20
SIZE = (1 << 32) + BLOCK + 5
# Each lies within blocks that are real memory: at the start, across 2 GiB, across 4 GiB, and at the end.
MARKS = (0, (1 << 31) - 7, (1 << 32) - 7, SIZE - 100_000)
MAP_FIXED = 0x10


def reserve():
    """Zeros, which the kernel shows as one shared page until they are written."""
    memory = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def share_unmarked_blocks(tensor):
    """Maps one block of memory behind every block that has no mark. Returns the first such block."""
    marked = {(start + offset) // BLOCK for start in MARKS for offset in (0, 99_999)}
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    with open(os.memfd_create("block"), "wb") as file:
        file.write(b"\xff" * BLOCK)
        file.flush()
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | MAP_FIXED
        for block in set(range(SIZE // BLOCK)) - marked:
            address = tensor.data_ptr() + block * BLOCK
            assert (
                libc.mmap(address, BLOCK, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0)
                == address
            )
    return tensor[BLOCK : 2 * BLOCK]


def test_offsets_past_32_bits(monkeypatch):
    tensor, restored = reserve(), reserve()
    shared = share_unmarked_blocks(restored)
    for start in MARKS:
        tensor[start : start + 100_000].geometric_(0.3, generator=torch.Generator().manual_seed(start))
    blob = tidemill.compress(tensor)

    shapes = []
    monkeypatch.setattr(torch, "empty", lambda shape, **_: shapes.append(shape) or restored)
    assert tidemill.decompress(blob) is restored
    assert shapes == [[SIZE]]
    assert not shared.any()
    for start in MARKS:
        around = slice(max(start - BLOCK, 0), start + BLOCK)
        assert torch.equal(restored[around], tensor[around])
