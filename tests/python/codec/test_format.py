import re
import struct
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import tidemill
from codec import spec_reader


def scaled(rows, cols):
    generator = torch.Generator().manual_seed(0)
    values, by_row, by_col = (
        torch.randn(*shape, generator=generator) for shape in [(rows, cols), (rows, 1), (cols,)]
    )
    values *= (2 * by_row + 2 * by_col).exp2()
    values[3] = values[5, ::7] = 0
    values[6, 6] = 1e30
    return values


CASES = {
    "two streams": (scaled(130, 259).bfloat16(), 3),
    "a whole limb": (scaled(40, 101), 3),
    "limbs partly used": (scaled(20, 65).double(), 3),
    "complex": (torch.view_as_complex(scaled(20, 130).view(20, 65, 2)), 3),
    "every byte": (
        torch.randn(9, 3000, generator=torch.Generator().manual_seed(0)).mul(30).to(torch.int8),
        3,
    ),
    "small integers": (torch.arange(640).view(10, 64) % 37 * 5000, 3),
    "constant": (torch.full((3, 65), 1.5), 1),
    "raw": (scaled(7, 65)[4:].half(), 0),
}


@pytest.mark.parametrize(("tensor", "method"), CASES.values(), ids=CASES)
def test_a_reader_written_from_the_page_agrees(tensor, method):
    _, shape, tiling, (chunk,) = spec_reader.read_blob(tidemill.compress(tensor, codec="ans"))
    rows, cols = shape
    assert (tuple(shape), tiling, chunk[8]) == (tensor.shape, (cols, rows, cols), method)
    parts = 2 if tensor.is_complex() else 1
    tile = spec_reader.read_chunk(chunk, rows, cols * parts, tensor.itemsize // parts)
    assert b"".join(tile) == tensor.view(torch.uint8).numpy().tobytes()


def changed(base, every, spread):
    """The base with every so many bytes moved a little, and a few moved far."""
    generator = torch.Generator().manual_seed(1)
    data = base.clone().view(torch.uint8).view(-1)
    data[::every] += torch.randint(spread, data[::every].shape, dtype=torch.uint8, generator=generator) - 2
    data[5::1777] ^= 0xD5
    return data.view(base.dtype).view(base.shape), base


EVERY_WORD = 0xFFFFFFFF
DIFFERENCES = {
    "bytes": (changed(scaled(20, 259).to(torch.float8_e5m2), 1, 9), [EVERY_WORD]),
    "halves, with escapes": (changed(scaled(40, 259).bfloat16(), 2, 40), [EVERY_WORD]),
    "whole words": (changed(scaled(20, 161), 4, 256), [EVERY_WORD]),
    "pairs": (changed(scaled(20, 65).double(), 4, 20), [EVERY_WORD]),
    "a short list": (changed(scaled(20, 65), 400, 256), range(1, 161)),
    "a coded list": (changed(scaled(130, 259).half(), 302, 256), range(161, 1000)),
    "unchanged": ((scaled(7, 65), scaled(7, 65)), [0]),
}


@pytest.mark.parametrize(("pair", "changes"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_reader_written_from_the_page_on_differences_agrees(pair, changes):
    tensor, base = pair
    _, shape, _, (chunk,) = spec_reader.read_blob(tidemill.compress(tensor, base=base))
    assert chunk[8] == 4 and int.from_bytes(chunk[16:20], "little") in changes
    new, old = (part.view(torch.uint8).numpy().tobytes() for part in pair)
    assert b"".join(spec_reader.read_chunk(chunk, *shape, tensor.itemsize, old)) == new


def example_blob(page):
    text = (Path(__file__).parents[3] / "docs" / page).read_text()
    listing = text.partition("# Example blob")[2].split("```")[1]
    lines = re.findall(r"^((?:[0-9a-f]{2} )+)(?:x(\d+))?", listing, re.MULTILINE)
    return b"".join(bytes.fromhex(digits) * int(times or 1) for digits, times in lines)


def test_the_example_of_a_difference_stays_readable():
    base = torch.ones(192, dtype=torch.bfloat16)
    expected = torch.tensor([1.0390625, 0.99609375] * 96, dtype=torch.bfloat16)
    assert torch.equal(tidemill.decompress(example_blob("format-differences.md"), base=base), expected)


@pytest.mark.encodes_nothing
def test_the_pages_example_stays_readable(device):
    blob = example_blob("format.md")
    expected = torch.tensor([[1.0, -2.0] * 16, [0.0] * 32], dtype=torch.bfloat16)
    assert torch.equal(tidemill.decompress(blob, device=device).cpu(), expected)


@pytest.mark.encodes_nothing
def test_zstd_chunks_are_standard_frames(device):
    tensor = torch.arange(5000) % 7
    (chunk,) = spec_reader.read_blob(tidemill.compress(tensor.to(device), codec="zstd"))[3]
    assert pa.decompress(chunk[16:], tensor.nbytes, "zstd", asbytes=True) == tensor.numpy().tobytes()


def with_header_field(blob, offset, code, value):
    """The blob with a field changed and its header's checksum made right again."""
    edited = bytearray(blob)
    struct.pack_into(code, edited, offset, value)
    (end,) = struct.unpack_from("<Q", blob, 8)
    struct.pack_into("<Q", edited, end - 8, spec_reader.checksum(edited[: end - 8]))
    return edited


@pytest.mark.parametrize(("offset", "words"), [(4, "format version 99"), (5, "dtype number 99")])
def test_a_newer_blob_is_refused_by_name_and_is_not_damage(offset, words):
    with pytest.raises(tidemill.Error, match=words) as caught:
        tidemill.decompress(with_header_field(tidemill.compress(torch.ones(3)), offset, "B", 99))
    assert not isinstance(caught.value, tidemill.CorruptionError)


@pytest.mark.parametrize(
    "field",
    [
        (6, "<H", 60_000),
        (16, "<Q", 0),
        (24, "<I", 0),
        (28, "<I", 1 << 31),
        (32, "<q", 1 << 38),
        (32, "<q", -1),
    ],
)
def test_a_header_that_lies_allocates_nothing(field):
    with pytest.raises(tidemill.CorruptionError, match="contradicts"):
        tidemill.decompress(with_header_field(tidemill.compress(torch.ones(3, 64)), *field))
