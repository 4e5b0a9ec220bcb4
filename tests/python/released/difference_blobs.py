"""The tensors and bases of tests/fixtures/difference-blobs, from integers alone. They must never change."""

import hashlib

import numpy as np
import torch


def _noise(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(8 * count), "<u8")


def _pair(name, dtype, shape, mantissa, every):
    """Floats of a few exponents. Every so many move by up to half their mantissa's bits, or change sign."""
    count, bits = shape[0] * shape[1], 8 * dtype.itemsize
    old, step = _noise(name, count), _noise(f"{name} step", count)
    base = (old >> 64 - mantissa) + ((1 << bits - mantissa - 2) - 1 - old % 4 << mantissa)
    moved = base + (step >> 63 - mantissa // 2 >> old % 4) - 1
    moved[::997] ^= 1 << bits - 1
    tensor = np.where(np.arange(count) % every == every - 1, moved, base)
    return [
        torch.from_numpy(x.astype(f"<u{dtype.itemsize}").view("u1")).view(dtype).view(shape)
        for x in (tensor, base)
    ]


def pairs():
    found = {
        "float8": _pair("float8", torch.float8_e4m3fn, (30, 101), 3, 1),
        "bfloat16": _pair("bfloat16", torch.bfloat16, (90, 101), 7, 1),
        "float32": _pair("float32", torch.float32, (30, 101), 23, 1),
        "float64": _pair("float64", torch.float64, (10, 101), 52, 1),
        "short-list": _pair("short-list", torch.float16, (30, 101), 10, 200),
        "two-tiles-of-lists": _pair("two-tiles-of-lists", torch.float32, (130, 2050), 23, 300),
        "unchanged": _pair("unchanged", torch.float32, (30, 101), 23, 10**6),
        "a-plain-tile": _pair("a-plain-tile", torch.float32, (258, 1024), 23, 3000),
    }
    found["a-plain-tile"][0][129:] = 0
    return found
