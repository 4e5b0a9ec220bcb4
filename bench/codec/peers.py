"""Each compressor as a user would call it on one tensor, allocating its own output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import tidemill


@dataclass(frozen=True)
class Coder:
    name: str
    encode: Callable[[torch.Tensor], Any]
    decode: Callable[[Any], Any]
    # Such a coder is given clones, made outside the timing.
    overwrites_input: bool = False


def as_bytes(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.reshape(-1).view(torch.uint8)
    return torch.frombuffer(bytearray(value), dtype=torch.uint8)


def ours(name: str = "tidemill", threads: int = 1) -> Coder:
    return Coder(
        name,
        lambda tensor: tidemill.compress(tensor, threads=threads),
        lambda blob: tidemill.decompress(blob, threads=threads),
    )


def zstd() -> Coder:
    import zstandard

    encoder, decoder = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
    return Coder("zstd 1", lambda tensor: encoder.compress(as_bytes(tensor).numpy().data), decoder.decompress)


def blosc() -> Coder:
    import blosc2

    def encode(tensor: torch.Tensor) -> Any:
        data = as_bytes(tensor).numpy()
        return blosc2.compress2(data, codec=blosc2.Codec.ZSTD, clevel=1, typesize=tensor.itemsize, nthreads=1)

    return Coder("Blosc2, shuffle + zstd 1", encode, lambda blob: blosc2.decompress2(blob, nthreads=1))


def zipnn() -> Coder:
    from zipnn import ZipNN

    coder = ZipNN(input_format="torch", threads=1)
    return Coder("ZipNN", coder.compress, coder.decompress, overwrites_input=True)
