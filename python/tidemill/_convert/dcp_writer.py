"""Writes a folder that DCP's FileSystemReader reads: one file of items, and then the metadata."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import _traverse
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo

from tidemill._convert import deferred
from tidemill._convert.dcp_reader import METADATA
from tidemill._convert.deferred import Deferred
from tidemill._convert.outputs import Create
from tidemill._convert.torch_writer import Pickled
from tidemill._core import Error

DATA = "__0_0.distcp"


class Planned:
    """A state that is ready to be written. Each tensor is one chunk, which any number of ranks can read."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise Error("DCP holds only a dict, and this state is something else; convert it --to torch")
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._described: dict[str, Any] = {}
        self._items: dict[object, tuple[Pickled, list[described.MetadataIndex]]] = {}
        given: Any = state
        _traverse.traverse_state_dict(
            given, self._add, lambda each: isinstance(each, Deferred | torch.Tensor)
        )
        self.tensor_bytes = sum(item.tensor_bytes for item, _ in self._items.values())
        _warn_of_losses(state, set(self._paths.values()))

    def _add(self, path: tuple[Any, ...], value: Any) -> None:
        if self._paths.setdefault(name := ".".join(map(str, path)), path) is not path:
            raise Error(f"two values would both be called {name} in DCP; convert it --to torch")
        if isinstance(value, torch.Tensor):
            raise Error(f"{name} is a sparse tensor, which dcp.load cannot fill; convert it --to torch")
        key: object = name
        index = described.MetadataIndex(name)
        self._described[name] = described.BytesStorageMetadata()
        if isinstance(value, Deferred):
            key, shape = value.values, torch.Size(value.values.shape)
            chunk = described.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
            properties = described.TensorProperties(value.values.dtype, requires_grad=value.requires_grad)
            self._described[name] = described.TensorStorageMetadata(properties, shape, [chunk])
            index, value = described.MetadataIndex(name, chunk.offsets, 0), Deferred(value.values)
        self._items.setdefault(key, (Pickled(value), []))[1].append(index)

    def write(self, create: Create, advance: Callable[[int], None]) -> int:
        """Returns the size of both files."""
        places: dict[described.MetadataIndex, _StorageInfo] = {}
        with create(DATA, sum(item.most_bytes for item, _ in self._items.values())) as stream:
            for item, indexes in self._items.values():
                start = stream.size
                item.write(stream, advance)
                places |= {index: _StorageInfo(DATA, start, stream.size - start) for index in indexes}
        metadata = pickle.dumps(described.Metadata(self._described, self._paths, places), protocol=4)
        with create(METADATA, len(metadata)) as last:
            return stream.size + last.write(metadata)


def _warn_of_losses(state: Any, leaves: set[tuple[Any, ...]]) -> None:
    empty, keyed = [], []

    def visit(value: Any, path: tuple[Any, ...], parent: Any) -> None:
        if path in leaves:
            return
        is_dict = isinstance(value, Mapping)
        # convert and dcp.load both give an optimizer's state its keys back.
        if is_dict and not (path[-1:] == ("state",) and deferred.parameter_keys(parent)):
            if not value:
                empty.append("/".join(map(str, path)))
            elif not all(type(key) is str for key in value):
                keyed.append("/".join(map(str, path)))
        for key, item in value.items() if is_dict else enumerate(value):
            visit(item, (*path, str(key) if is_dict else key), value)

    visit(state, (), None)
    if empty:
        warnings.warn(f"DCP stores no empty dict, so {deferred.some(empty)} is left out", stacklevel=1)
    if keyed:
        warnings.warn(
            f"DCP has only text as keys, so those of {deferred.some(keyed)} become text", stacklevel=1
        )
