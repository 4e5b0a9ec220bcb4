"""Where the tensors lie in a file, going by its contents and not its name.

This is only advice to the codec. The spans always cover the file exactly, so a file that is misjudged or not
understood still comes back the same.
"""

import io
import json
import pickletools
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from tidemill import _core
from tidemill._archive import pickles, safetensors_format
from tidemill._archive.safetensors_format import byte_size

MAX_PICKLE_BYTES = 32 << 20

_MAX_DIMENSIONS = 64
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class Placed(NamedTuple):
    start: int
    size: int
    name: str
    dtype: str
    shape: list[int]
    named: bool = False  # Whether the name is the model's own for this tensor, as only safetensors tells.


def parts(path: Path, size: int) -> list[Placed]:
    """The file from its first byte to its last."""
    return list(_fill(_find_tensors(path), 0, size, "", "uint8"))


def named_tensors(path: Path) -> list[Placed]:
    """Those of a safetensors file. Raises ValueError, with the reason, for any other file."""
    with path.open("rb") as file:
        if not is_safetensors(file.read(32)):
            raise ValueError("it is not a safetensors file")
        file.seek(0)
        try:
            tensors = list(in_safetensors(file))
        except RecursionError:
            raise ValueError("its header is nested too deeply") from None
        size = file.seek(0, io.SEEK_END)
    if not all(0 <= tensor.start <= size - tensor.size for tensor in tensors):
        raise ValueError("it is cut short")
    return tensors


def spans(parts: Iterable[Placed], name: str) -> list[_core.FileSpan]:
    """`name` starts the name of each span."""
    result = []
    for part in parts:
        label = f"{name}:{part.name}" if part.name else f"{name}@{part.start}"
        result.append(
            _core.FileSpan(label.encode(errors="backslashreplace").decode(), part.dtype, part.shape)
        )
    return result


def _fill(tensors: Iterable[Placed], start: int, end: int, name: str, dtype: str) -> Iterator[Placed]:
    """Those tensors that lie in the range without overlapping, and flat ones of `dtype` between them."""

    def gap(until: int) -> Iterator[Placed]:
        if until > start:
            kind = "uint8" if (until - start) % _core.element_size(dtype) else dtype
            yield Placed(start, until - start, name, kind, [(until - start) // _core.element_size(kind)])

    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, -tensor.size)):
        if start <= tensor.start < tensor.start + tensor.size <= end:
            yield from gap(tensor.start)
            yield tensor
            start = tensor.start + tensor.size
    yield from gap(end)


def _find_tensors(path: Path) -> list[Placed]:
    with path.open("rb") as file:
        head = file.read(32)
        read: Callable[[IO[bytes]], Iterator[Placed]]
        if head.startswith(b"PK\3\4"):
            read = _torch_zip
        elif head.startswith(b"\x80") and LEGACY_MAGIC in head:
            read = _torch_legacy
        elif is_safetensors(head):
            read = in_safetensors
        else:
            return []
        file.seek(0)
        try:
            return list(read(file))
        except Exception as error:  # zipfile, zlib, json and pickletools each raise their own kinds.
            warnings.warn(
                f"{path} is packed as plain bytes, which saves less: its tensors were not found "
                f"({str(error)[:100]})",
                stacklevel=2,
            )
            return []


def are_counts(values: Any) -> bool:
    return (
        isinstance(values, list | tuple)
        and len(values) <= _MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 2**63 for value in values)
    )


def is_safetensors(head: bytes) -> bool:
    return head[4:8] == bytes(4) and head[8:].lstrip()[:1] == b"{"


def in_safetensors(file: IO[bytes]) -> Iterator[Placed]:
    (length,) = struct.unpack("<Q", file.read(8))
    if length > safetensors_format.MAX_HEADER_BYTES:
        raise ValueError("its header passes the limit of 100 MB")
    header, _ = json.JSONDecoder().raw_decode(file.read(length).decode(errors="replace").lstrip())
    for name, entry in header.items():
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [int(begin), int(end)]}:
                dtype = safetensors_format.DTYPES.get(code)
                if dtype and are_counts(shape) and byte_size(dtype, shape) == end - begin:
                    yield Placed(8 + length + begin, end - begin, name, dtype, shape, named=True)


def _torch_zip(file: IO[bytes]) -> Iterator[Placed]:
    with zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in records:
            return
        if records["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ValueError("its pickle passes the limit of 32 MiB")
        if records["data.pkl"].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("its pickle is compressed in a way that PyTorch does not read")
        with archive.open(records["data.pkl"]) as pickle:
            storages = pickles.storages(io.BytesIO(pickle.read(MAX_PICKLE_BYTES)))
    for key, storage in storages.items():
        info = records.get(f"data/{key}")
        if info and info.compress_type == zipfile.ZIP_STORED:
            # A record's own header ends with the lengths of its name and padding, which only it knows.
            file.seek(info.header_offset + 26)
            start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            yield from _in_storage(storage, f"data/{key}", start, info.file_size)


def _torch_legacy(file: IO[bytes]) -> Iterator[Placed]:
    """Before PyTorch 1.6: three small pickles, the state, a list of keys, and then each storage."""
    head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    storages = [pickles.storages(head) for _ in range(4)][-1]
    keys = [key for _, key, _ in pickletools.genops(head) if isinstance(key, str)]
    start = head.tell()
    for key in keys:
        file.seek(start)
        size = byte_size(storages[key].dtype, struct.unpack("<Q", file.read(8)))
        yield from _in_storage(storages[key], f"data/{key}", start + 8, size)
        start += 8 + size


def _in_storage(storage: pickles.Storage, name: str, start: int, size: int) -> Iterator[Placed]:
    tensors = []
    for view in storage.views:
        if shape := _memory_shape(view):
            dtype = view.dtype if view.dtype in safetensors_format.DTYPES.values() else storage.dtype
            offset = start + view.offset * _core.element_size(dtype)
            tensors.append(Placed(offset, byte_size(dtype, shape), name, dtype, shape))
    return _fill(tensors, start, start + size, name, storage.dtype)


def _memory_shape(view: pickles.View) -> list[int] | None:
    """The shape in the order of memory, which for a transposed tensor is not its own. None if it has gaps."""
    if not (are_counts([view.offset]) and are_counts(view.shape) and are_counts(view.strides)):
        return None
    shape: list[int] = []
    elements = 1
    for stride, extent in sorted(zip(view.strides, view.shape, strict=False)):
        if extent != 1:
            if stride != elements:
                return None
            shape.insert(0, extent)
            elements *= extent
    return shape
