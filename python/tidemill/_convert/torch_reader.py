"""Reads both formats of torch.save. Tensors stay in the file, and are checked when first used."""

import io
import math
import pickletools
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from tidemill import _tensors
from tidemill._archive import layout, pickles
from tidemill._convert import configs, deferred, files, unpickling
from tidemill._convert.deferred import Deferred, Piece, Values
from tidemill._convert.files import Files
from tidemill._convert.formats import HEAD_BYTES, is_torch_file
from tidemill._convert.unpickling import Internal, Refused, reading
from tidemill._state import values

# What an expanded tensor may take beyond its storage, once each of its elements is written out.
_MOST_EXPANDED_BYTES = 1 << 30
_RESAVE = (
    "If you trust it, load it with torch.load(weights_only=False) or dcp.load, replace that with tensors and "
    "plain values, such as a state_dict(), and save it again"
)
_PARAMETER = Internal()
_QUANTISED = Refused("it holds a quantised tensor")
_REFUSED = {
    "torch._utils._rebuild_qtensor": _QUANTISED,
    **{f"torch.Q{name}Storage": _QUANTISED for name in ("Int8", "UInt8", "Int32", "UInt4x2", "UInt2x4")},
    "torch._utils._rebuild_meta_tensor_no_storage": Refused("it holds a tensor on the meta device"),
    "torch._utils._rebuild_nested_tensor": Refused("it holds a nested tensor"),
    "torch._utils._rebuild_wrapper_subclass": Refused(
        "it holds a tensor subclass, such as a quantised weight or one rank's shard of a DTensor"
    ),
}


@dataclass(frozen=True)
class _StorageClass(Internal):
    dtype: torch.dtype


@dataclass(frozen=True)
class _Storage(Internal):
    key: str
    dtype: torch.dtype
    nbytes: int
    checked: Callable[[], memoryview]


class _Zip:
    def __init__(self, data: memoryview, spool: Files) -> None:
        self._data, self._spool, self._archive = data, spool, zipfile.ZipFile(files.window(data))
        self._records = {info.filename.partition("/")[2]: info for info in self._archive.infolist()}
        if "constants.pkl" in self._records:
            raise Refused("it is a TorchScript module, which holds code")
        if "data.pkl" not in self._records:
            raise ValueError("it is a zip archive without the data.pkl that torch.save writes")
        if "byteorder" in self._records and bytes(self._checked("byteorder")[:16]) != b"little":
            raise Refused("it was written on a big-endian machine")
        unpickling.check_length(self._records["data.pkl"].file_size)
        self.pickle = io.BytesIO(self._checked("data.pkl"))

    def find(self, key: str) -> tuple[int, Callable[[], memoryview]]:
        return self._records[f"data/{key}"].file_size, partial(self._checked, f"data/{key}")

    def _checked(self, name: str) -> memoryview:
        info = self._records[name]
        with self._archive.open(info) as record:  # Compares the record's own header with the directory.
            if info.compress_type != zipfile.ZIP_STORED:  # Another tool has zipped it again.
                return self._spool.spool(iter(partial(record.read, files.BLOCK_BYTES), b""))
        start = info.header_offset + 30 + sum(struct.unpack_from("<HH", self._data, info.header_offset + 26))
        found, checksum = self._data[start : start + info.file_size], 0
        # After torch.serialization.set_crc32_options(False), every record's checksum is zero.
        for block in files.blocks(found) if self._records["data.pkl"].CRC else ():
            checksum = zlib.crc32(block, checksum)
        if len(found) != info.file_size or checksum != info.CRC:
            raise ValueError(f"the checksum of its record {name} does not match")
        return found


class _Legacy:
    """Before PyTorch 1.6: three small pickles, the state, a list of keys, and then each storage."""

    def __init__(self, data: memoryview) -> None:
        file = files.window(data[: unpickling.MAX_PICKLE_BYTES])
        for _ in range(3):
            about = unpickling.Unpickler(file, {}).load()
        if not about["little_endian"]:
            raise Refused("it was written on a big-endian machine")
        start, storages = file.tell(), pickles.storages(file)
        self.pickle = io.BytesIO(data[start : file.tell()])
        keys = [key for _, key, _ in pickletools.genops(file) if isinstance(key, str)]
        self._found, start = dict[str, memoryview](), file.tell()
        for key in keys:
            size = (
                struct.unpack_from("<Q", data, start)[0] * _tensors.torch_dtype(storages[key].dtype).itemsize
            )
            self._found[key], start = data[start + 8 : start + 8 + size], start + 8 + size
        if start > len(data):
            raise EOFError("it ends inside a tensor")

    def find(self, key: str) -> tuple[int, Callable[[], memoryview]]:
        return len(found := self._found[key]), lambda: found


class _Unpickler(unpickling.Unpickler):
    def __init__(self, container: _Zip | _Legacy, what: str) -> None:
        classes = {
            name: _StorageClass(getattr(torch, dtype)) for name, dtype in pickles.STORAGE_DTYPES.items()
        }
        allowed = {
            f"{module}.{name}": each for module in ("torch", "torch.cuda") for name, each in classes.items()
        }
        builders = {
            "_rebuild_tensor": self._tensor,
            "_rebuild_tensor_v2": self._tensor,
            "_rebuild_tensor_v3": self._tensor_of_dtype,
            "_rebuild_parameter": self._parameter,
            "_rebuild_parameter_with_state": self._parameter,
            "_rebuild_sparse_tensor": self._sparse,
            "_rebuild_device_tensor_from_cpu_tensor": self._from_device,
        }
        others = {
            "torch.storage.UntypedStorage": _StorageClass(torch.uint8),
            "torch._tensor._rebuild_from_type_v2": self._with_attributes,
            "torch.Tensor": Internal(),
            "torch.nn.parameter.Parameter": _PARAMETER,
        }
        named = {f"torch._utils.{name}": each for name, each in builders.items()}
        super().__init__(container.pickle, allowed | named | others | configs.ALLOWED | _REFUSED)
        self._container, self._what = container, what
        self._storages: dict[str, tuple[int, Callable[[], memoryview]]] = {}
        self._views: dict[object, Values] = {}
        self.extents: list[tuple[str, int, int, Values]] = []
        self.attributes: list[str] = []
        self.has_configs = False

    def find_class(self, module: str, name: str) -> Any:
        self.has_configs |= module.startswith("omegaconf.")
        return super().find_class(module, name)

    def persistent_load(self, saved: Any) -> _Storage:
        kind, storage_class, key, _device, count, *view = saved
        if kind != "storage" or any(view):
            raise Refused("it holds a pickled module, or a view of a storage from before PyTorch 0.4")
        if key not in self._storages:
            size, checked = self._container.find(key)
            self._storages[key] = size, cache(checked)
        storage = _Storage(key, storage_class.dtype, *self._storages[key])
        if count * storage.dtype.itemsize != storage.nbytes:
            raise ValueError(f"the storage {key} has two sizes")
        return storage

    def _tensor(
        self,
        storage: _Storage,
        offset: int,
        shape: Any,
        strides: Any,
        requires_grad: bool = False,
        _hooks: Any = None,
        marks: Any = None,
    ) -> Deferred:
        shape, strides, size = tuple(shape), tuple(strides), storage.dtype.itemsize
        if not all(map(layout.are_counts, ([offset], shape, strides))) or len(shape) != len(strides):
            raise ValueError("a tensor has an impossible shape")
        if not (count := math.prod(shape)):
            return Deferred(Values(storage.dtype, shape, list), bool(requires_grad))
        end = offset + 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if end * size > storage.nbytes:
            raise ValueError("a tensor lies outside its storage")
        if count * size > storage.nbytes + _MOST_EXPANDED_BYTES:
            raise Refused(f"it holds an expanded tensor of {list(shape)}, which would grow by over 1 GiB")
        negated, conjugated = (bool(marks and marks.get(each)) for each in ("neg", "conj"))

        def pieces() -> list[Piece]:
            with reading(self._what):
                steps = [stride * size * (extent > 1) for extent, stride in zip(shape, strides, strict=True)]
                elements = np.ndarray(
                    shape, deferred.opaque(storage.dtype), storage.checked(), offset * size, steps
                )
                if negated or conjugated:
                    tensor = Values(storage.dtype, shape, lambda: deferred.single(elements)).tensor()
                    tensor = tensor.conj() if conjugated else tensor
                    return deferred.single(deferred.elements_of(-tensor if negated else tensor))
                return deferred.single(elements)

        view = storage.key, storage.dtype, offset, shape, strides, negated, conjugated
        if view not in self._views:
            self._views[view] = Values(storage.dtype, shape, pieces, mapped=not (negated or conjugated))
            self.extents.append((storage.key, offset * size, end * size, self._views[view]))
        return Deferred(self._views[view], bool(requires_grad))

    def _tensor_of_dtype(self, storage: _Storage, *rest: Any) -> Deferred:
        if not isinstance(dtype := rest[5], torch.dtype):
            raise TypeError("a tensor has no dtype")
        return self._tensor(replace(storage, dtype=dtype), *rest[:5], *rest[6:])

    def _parameter(self, data: Any, requires_grad: bool, _hooks: Any, attributes: Any = None) -> Deferred:
        self._leave_out(attributes)
        if not isinstance(data, Deferred):
            raise Refused("it holds a sparse parameter")
        return Deferred(data.values, bool(requires_grad), is_parameter=True)

    def _with_attributes(self, build: Any, kind: object, arguments: Any, attributes: Any) -> Any:
        self._leave_out(attributes)
        return replace(build(*arguments), is_parameter=kind is _PARAMETER)

    def _leave_out(self, attributes: Any) -> None:
        for each in attributes if isinstance(attributes, tuple) else [attributes]:  # Slots come second.
            self.attributes += [name for name in each or () if isinstance(name, str)]

    def _from_device(self, data: Deferred, dtype: torch.dtype, _device: Any, requires_grad: bool) -> Deferred:
        held = data.values
        cast = held if held.dtype == dtype else deferred.of_tensor(held.tensor().to(dtype))
        return Deferred(cast, bool(requires_grad))

    def _sparse(self, kind: torch.layout, parts: Any) -> torch.Tensor:
        if kind != torch.sparse_coo:
            raise Refused(f"it holds a tensor in {kind}, and of sparse layouts only COO is converted")
        indices, numbers, shape, *coalesced = parts
        return values.sparse(indices.values.tensor(), numbers.values.tensor(), shape, any(coalesced))


def load(data: memoryview, what: str, spool: Files, *, keep_configs: bool = False) -> Any:
    """The state in `data`, which messages call `what`. `keep_configs` is for tidemill's writer alone."""
    with reading(what):
        try:
            if not is_torch_file(bytes(data[:HEAD_BYTES])):
                raise ValueError("it does not begin as a file of torch.save does")
            unpickler = _Unpickler(_Zip(data, spool) if bytes(data[:2]) == b"PK" else _Legacy(data), what)
            state = unpickler.load()
            if unpickler.has_configs:
                state = configs.replaced(state, keep=keep_configs)
            unpickling.check_state(state)
        except Refused as error:
            raise Refused(f"{error}. {_RESAVE}") from None
    if unpickler.attributes:
        left_out = deferred.some(unpickler.attributes)
        warnings.warn(f"the tensors of {what} have attributes, which are left out: {left_out}", stacklevel=1)
    _warn_of_overlaps(state, unpickler.extents)
    return state


def _warn_of_overlaps(state: Any, extents: list[tuple[str, int, int, Values]]) -> None:
    overlapping: set[Values] = set()
    furthest = None
    for each in sorted(extents, key=lambda extent: extent[:3]):
        if furthest and furthest[0] == each[0] and each[1] < furthest[2]:
            overlapping |= {furthest[3], each[3]}
        furthest = max(furthest or each, each, key=lambda extent: (extent[0], extent[2]))
    found = deferred.walk(state) if overlapping else ()
    if names := [path for path, each in found if isinstance(each, Deferred) and each.values in overlapping]:
        warnings.warn(
            f"{deferred.some(names)} are different views of the same memory, and become separate tensors",
            stacklevel=1,
        )
