"""A weight in the form that it was published in, and how to expand it to the values that it stands for.

The same code expands a weight on the host, to load or export it, and on the device before its layer runs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import gcd
from typing import NamedTuple

import torch

from tidemill._core import Error
from tidemill._tensors import dense

PLAIN, MXFP4, FP8 = "plain", "mxfp4", "fp8"
# The magnitudes of a 4-bit float (E2M1), whose top bit is the sign.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MXFP4_GROUP = 32
# Expanding needs up to four bytes of scratch space for each of these.
ELEMENTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 26}


class Published(NamedTuple):
    """With parts on the meta device, it describes only the form.

    plain: the values.
    mxfp4: uint8 [experts, out, in / 32, 16] with two values a byte, and an exponent for each 32 of them,
        uint8 [experts, out, in / 32]. The weight is [experts, in, out].
    fp8: 8-bit floats, and float32 scales with as many dimensions, each for an equal block of them.
    """

    scheme: str
    parts: tuple[torch.Tensor, ...]

    @property
    def shape(self) -> torch.Size:
        shape = self.parts[0].shape
        return torch.Size((shape[0], shape[2] * _MXFP4_GROUP, shape[1])) if self.scheme == MXFP4 else shape

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def is_plain(self, *dtypes: torch.dtype) -> bool:
        return self.scheme == PLAIN and self.parts[0].dtype in dtypes

    def blank(self) -> "Published":
        return Published(self.scheme, tuple(part.to("meta") for part in self.parts))

    def place_in(self, flat: torch.Tensor) -> torch.Tensor:
        """The weight as a view of `flat`, in the order that `expand` writes."""
        shape = self.shape
        return flat.view(shape[0], shape[2], shape[1]).mT if self.scheme == MXFP4 else flat.view(shape)

    def expand(self, out: torch.Tensor) -> None:
        """`out` comes from `place_in`."""
        if self.scheme == MXFP4:
            _expand_mxfp4(self.parts[0], self.parts[1], out.mT)
        elif self.scheme == FP8:
            _expand_fp8(self.parts[0], self.parts[1], out)
        else:
            out.copy_(self.parts[0])

    def values(self) -> torch.Tensor:
        """Exactly, so in float32 if it is quantised."""
        if self.scheme == PLAIN:
            return self.parts[0]
        out = self.place_in(self.parts[0].new_empty(self.shape.numel(), dtype=torch.float32))
        if not out.is_meta:
            self.expand(out)
        return out

    def values_in(self, rows: range) -> torch.Tensor:
        """Those of some rows, for which as little as possible is read and expanded. A scalar is one row."""
        if self.scheme == PLAIN:
            values = self.parts[0]
            return values[rows.start : rows.stop] if values.dim() else values[None]
        codes, scales = self.parts
        block = len(codes) // len(scales)
        first, end = rows.start // block, -(-rows.stop // block)
        covering = Published(self.scheme, (codes[first * block : end * block], scales[first:end]))
        return covering.values()[rows.start - first * block : rows.stop - first * block]

    def bytes_in(self, spans: Sequence[range]) -> list[torch.Tensor]:
        """A span of each part's bytes."""
        flat = (dense(part).reshape(-1).view(torch.uint8) for part in self.parts)
        return [part[span.start : span.stop] for part, span in zip(flat, spans, strict=True)]


class Stack(NamedTuple):
    """A weight that is joined from a tensor for each row, as experts are, and has not been read yet."""

    form: Published
    read: Callable[[range], Published]

    @property
    def shape(self) -> torch.Size:
        return self.form.shape

    def whole(self) -> Published:
        return self.read(range(self.shape[0]))

    def values_in(self, rows: range) -> torch.Tensor:
        return self.read(rows).values()

    def bytes_in(self, spans: Sequence[range]) -> list[torch.Tensor]:
        """At least one span is not empty."""
        pairs = list(zip(spans, (part[0].nbytes for part in self.form.parts), strict=True))
        first = min(span.start // row for span, row in pairs if span)
        end = max(-(-span.stop // row) for span, row in pairs if span)
        shifted = [range(span.start - first * row, span.stop - first * row) for span, row in pairs]
        return self.read(range(first, end)).bytes_in(shifted)


def plain(values: torch.Tensor) -> Published:
    return Published(PLAIN, (values,))


def mxfp4(name: str, blocks: torch.Tensor, exponents: torch.Tensor) -> Published:
    is_bytes = blocks.dtype == exponents.dtype == torch.uint8
    if not is_bytes or exponents.dim() != 3 or blocks.shape != (*exponents.shape, _MXFP4_GROUP // 2):
        raise Error(
            f"{name} is not valid MXFP4: its blocks are {blocks.dtype}{list(blocks.shape)} and its scales "
            f"{exponents.dtype}{list(exponents.shape)}"
        )
    return Published(MXFP4, (blocks, exponents))


def fp8(name: str, codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, ...] | None) -> Published:
    """`block` is the config's size of a block. Where the last blocks are cut short, all become smaller."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*[1] * (codes.dim() - scales.dim()), *scales.shape)
    if scales.dim() == codes.dim() >= 2 and scales.numel():
        scales = scales.expand(*codes.shape[:-2], -1, -1) if scales.numel() == 1 else scales
        sizes, grid = codes.shape[-2:], scales.shape[-2:]
        if block and [-(-size // each) for size, each in zip(sizes, block, strict=True)] == list(grid):
            for dim, size, each in zip((-2, -1), sizes, block, strict=True):
                finer = gcd(size, each)
                scales = scales.repeat_interleave(each // finer, dim).narrow(dim, 0, size // finer)
        if tiles(codes, scales):
            return Published(FP8, (codes, scales.contiguous()))
    raise Error(
        f"{name} is not valid block-scaled FP8: scales of shape {list(scales.shape)} do not fit its shape "
        f"{list(codes.shape)} in blocks of {list(block or ())}"
    )


def tiles(codes: torch.Tensor, scales: torch.Tensor) -> bool:
    """Whether each matrix of `codes` divides into one equal block for each of its scales."""
    pairs = zip(codes.shape[-2:], scales.shape[-2:], strict=False)
    return codes.shape[:-2] == scales.shape[:-2] and all(size % count == 0 for size, count in pairs)


@cache
def _tables(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """By byte: its two values as one integer, low half first, and the power of two that it stands for."""
    values = [*_FP4, *(-each for each in _FP4)]
    pairs = torch.tensor([(low, high) for high in values for low in values], dtype=dtype, device="cpu")
    powers = torch.tensor([2.0 ** (byte - 127) for byte in range(256)], dtype=torch.float64, device="cpu")
    wide = torch.int64 if dtype.itemsize == 4 else torch.int32
    return pairs.view(wide).flatten().to(device), powers.to(dtype).to(device)


def prepare(device: torch.device, dtype: torch.dtype) -> None:
    """Uploads what `expand` needs, which in a step would make the host wait for the device."""
    _tables(device, dtype)


def _in_runs(out: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    rows = max(1, ELEMENTS_AT_ONCE[out.device.type] // out.shape[1:].numel())
    return zip(*(tensor.split(rows) for tensor in (out, *others)), strict=True)


def _expand_mxfp4(blocks: torch.Tensor, exponents: torch.Tensor, out: torch.Tensor) -> None:
    pairs, powers = _tables(out.device, out.dtype)
    groups = out.view(-1, _MXFP4_GROUP), blocks.reshape(-1, _MXFP4_GROUP // 2), exponents.flatten()
    for values, codes, exponent in _in_runs(*groups):
        torch.index_select(pairs, 0, codes.flatten().int(), out=values.view(pairs.dtype).flatten())
        values.mul_(powers.index_select(0, exponent.int())[:, None])


def _expand_fp8(codes: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    rows, columns = (size // count for size, count in zip(codes.shape[-2:], scales.shape[-2:], strict=True))
    shape = (-1, rows, scales.shape[-1], columns)
    grid = scales.reshape(-1, 1, scales.shape[-1], 1)
    for values, run, scale in _in_runs(out.view(shape), codes.reshape(shape).view(torch.uint8), grid):
        # By table, since GPUs before Ada and most CPUs convert 8-bit floats slowly. All fit bfloat16.
        torch.index_select(_bytes_as(codes.dtype, out), 0, run.flatten().int(), out=values.flatten())
        values.mul_(scale)  # In float32, and rounded once.


def _bytes_as(dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(256, device=like.device).to(torch.uint8).view(dtype).to(like.dtype)
