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


def _numbers(tensor: torch.Tensor, dtypes: dict[int, torch.dtype]) -> Any:
    return tensor.reshape(-1).view(dtypes[tensor.itemsize]).numpy()


def openzl() -> Coder:
    """Its graph for floats: Huffman on the exponents, and the rest stored. Checksums are on by default."""
    import openzl.ext as zl

    def context(split: Any) -> Any:
        compressor = zl.Compressor()
        compressor.select_starting_graph(split(compressor, zl.graphs.Store(), zl.graphs.Huffman()))
        compressor.set_parameter(zl.CParam.FormatVersion, zl.MAX_FORMAT_VERSION)
        encoder = zl.CCtx()
        encoder.ref_compressor(compressor)
        encoder.set_parameter(zl.CParam.StickyParameters, 1)
        return encoder

    encoders = {2: context(zl.nodes.BFloat16Deconstruct()), 4: context(zl.nodes.Float32Deconstruct())}
    decoder = zl.DCtx()

    def encode(tensor: torch.Tensor) -> Any:
        numbers = _numbers(tensor, {2: torch.uint16, 4: torch.uint32})
        return encoders[tensor.itemsize].compress([zl.Input(zl.Type.Numeric, numbers)])

    return Coder("OpenZL", encode, lambda blob: decoder.decompress(blob)[0].content.as_nparray())


def pcodec() -> Coder:
    """Its defaults. It has no bf16, so those go in as float16 of the same bits, which it orders alike."""
    from pcodec import ChunkConfig, standalone

    config = ChunkConfig()

    def encode(tensor: torch.Tensor) -> Any:
        return standalone.simple_compress(_numbers(tensor, {2: torch.float16, 4: torch.float32}), config)

    return Coder("pcodec", encode, standalone.simple_decompress)


def zipnn() -> Coder:
    from zipnn import ZipNN

    coder = ZipNN(input_format="torch", threads=1)
    return Coder("ZipNN", coder.compress, coder.decompress, overwrites_input=True)
