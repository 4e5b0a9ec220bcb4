"""Writes torch.save's zip format from front to back, with one tensor in memory at a time."""

import io
import pickle
import struct
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tidemill import _tensors
from tidemill._archive.pickles import STORAGE_DTYPES
from tidemill._convert import deferred, files
from tidemill._convert.deferred import Deferred, Values
from tidemill._convert.outputs import Stream
from tidemill._core import Error

_ALIGNMENT = 64  # For torch.load(mmap=True).
_HEADER_BYTES, _PADDING_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 4, 20
# Newer dtypes have no storage class.
_STORAGE_CLASSES = {dtype: name for name, dtype in STORAGE_DTYPES.items() if not name.startswith("Q")}


@dataclass(frozen=True)
class _Storage:
    values: Values


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)  # The only one that weights-only loading reads.
        self.keys: dict[Values, str] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not _Storage:
            return None
        held = value.values
        key = self.keys.setdefault(held, str(len(self.keys)))
        if name := _STORAGE_CLASSES.get(_tensors.dtype_name(held.dtype)):
            return "storage", getattr(torch, name), key, "cpu", held.nbytes // held.dtype.itemsize
        return "storage", torch.UntypedStorage, key, "cpu", held.nbytes

    def reducer_override(self, value: Any) -> Any:
        if _tensors.is_plain(value):  # A part of a sparse tensor.
            value = Deferred(deferred.of_tensor(value))
        if type(value) is not Deferred:
            return NotImplemented
        held = value.values
        if value.is_parameter:
            return torch._utils._rebuild_parameter, (Deferred(held), value.requires_grad, OrderedDict())
        strides = [1] * len(held.shape)
        for index in range(len(strides) - 1, 0, -1):
            strides[index - 1] = strides[index] * max(held.shape[index], 1)
        arguments: Any = _Storage(held), 0, held.shape, tuple(strides), value.requires_grad, OrderedDict()
        if _tensors.dtype_name(held.dtype) in _STORAGE_CLASSES:
            return torch._utils._rebuild_tensor_v2, arguments
        return torch._utils._rebuild_tensor_v3, (*arguments, held.dtype)


class Pickled:
    """A state that is ready to be written."""

    def __init__(self, state: Any) -> None:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump(state)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise Error(f"cannot write the state as PyTorch does: {str(error)[:200]}") from None
        self._pickle, self._keys = file.getbuffer(), pickler.keys
        self.tensor_bytes = sum(each.nbytes for each in self._keys)
        self.most_bytes = self.tensor_bytes + len(self._pickle) + 512 * (len(self._keys) + 4)

    def write(self, stream: Stream, advance: Callable[[int], None]) -> None:
        own = Stream(stream.write)  # Offsets count from the archive's start.
        output: Any = own
        with zipfile.ZipFile(output, "w") as archive:

            def add(name: str, data: memoryview, advance: Callable[[int], None] = lambda _: None) -> None:
                info = zipfile.ZipInfo(f"archive/{name}")
                large = len(data) > zipfile.ZIP64_LIMIT // 2
                header = (
                    _HEADER_BYTES + len(info.filename) + _PADDING_HEADER_BYTES + large * _ZIP64_FIELD_BYTES
                )
                padding = -(own.size + header) % _ALIGNMENT
                info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                with archive.open(info, "w", force_zip64=large) as record:
                    for block in files.blocks(data):
                        advance(record.write(block))
                info.extra = b""  # The directory needs no padding.

            add("data.pkl", self._pickle)
            add("byteorder", memoryview(b"little"))
            for held, key in self._keys.items():
                add(f"data/{key}", held.read(), advance)
            add("version", memoryview(b"3\n"))

    def beyond_weights_only(self) -> list[str]:
        """What torch.load(weights_only=True) would refuse."""
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("archive/data.pkl", self._pickle)
            archive.writestr("archive/version", "3\n")
        file.seek(0)
        try:
            return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        except pickle.UnpicklingError:  # The one opcode of protocol 2 that it lacks.
            return ["an integer of over 2,000 bits"]


def warn_unless_weights_only(state: Any, whole: Pickled) -> bool:
    """Returns whether torch.load(weights_only=True) reads it."""
    if needed := whole.beyond_weights_only():
        parts = state.items() if isinstance(state, dict) else ()
        keys = [str(key) for key, part in parts if Pickled(part).beyond_weights_only()]
        warnings.warn(
            f"torch.load will need weights_only=False, because {deferred.some(keys or [''])} holds "
            f"{deferred.some(needed)}",
            stacklevel=1,
        )
    return not needed
