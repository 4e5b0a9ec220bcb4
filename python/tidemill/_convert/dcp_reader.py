"""Reads a folder of DCP's FileSystemWriter. Its own classes refuse the pickles of newer releases."""

import io
import itertools
import math
import re
import warnings
from collections import Counter
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from tidemill import _tensors
from tidemill._archive import layout
from tidemill._archive.layout import are_counts
from tidemill._convert import deferred, files, torch_reader, unpickling
from tidemill._convert.deferred import Deferred, Piece, Values
from tidemill._convert.files import Files
from tidemill._convert.unpickling import Record, Refused, reading
from tidemill._state.tree import MAX_DEPTH

METADATA = ".metadata"
_MOST_SPLIT_DIMENSIONS = 8
_LONGEST_LIST = 1 << 20
_OF_EVERY_SCHEDULER = {
    *("base_lrs", "last_epoch", "verbose", "_step_count", "_last_lr"),
    *("_is_initial", "_get_lr_called_within_step"),
}
_CURE = "Load it with dcp.load, and save it again with dcp.save's defaults"


class _Bytes(Record):
    """Marks a value that is not a tensor."""


_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = ("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING")
_RECORDS_OF_TENSORS = ("TensorStorageMetadata", "TensorProperties", "ChunkStorageMetadata")
_ALLOWED = {
    **{f"{_PACKAGE}.metadata.{name}": Record for name in _RECORDS + _RECORDS_OF_TENSORS},
    f"{_PACKAGE}.metadata.BytesStorageMetadata": _Bytes,
    f"{_PACKAGE}.filesystem._StorageInfo": Record,
    "torch.distributed._shard.sharded_tensor.metadata.TensorProperties": Record,
    "torch.distributed._shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING": Record,
}


def load(folder: Files) -> Any:
    """The nested state, with each sharded tensor whole."""
    with reading(folder.path_of(METADATA)):
        try:
            unpickling.check_length(len(data := folder.open(METADATA)))
            metadata = unpickling.Unpickler(io.BytesIO(data), _ALLOWED).load().state
            items = _Items(folder, metadata["storage_data"])
            flat = {name: items.value(name, each) for name, each in metadata["state_dict_metadata"].items()}
        except Refused as error:
            raise Refused(f"{error}. {_CURE}") from None
        state = _nest(flat, metadata.get("planner_data"))
        unpickling.check_state(state)
        return mend_keys(state)


class _Items:
    def __init__(self, folder: Files, places: dict[Record, Record]) -> None:
        self._folder = folder
        self._places = {
            (index.state["fqn"], tuple(index.state.get("offset") or ())): place.state
            for index, place in places.items()
        }
        self._headers: dict[tuple[str, int], dict[str, layout.Placed]] = {}
        self._tied: dict[object, Values] = {}

    def _find(self, name: str, offset: tuple[int, ...] = ()) -> tuple[str, int, int]:
        """The file, start and end of an item."""
        place = self._places[name, offset]
        file, start, length = place["relative_path"], place["offset"], place["length"]
        if transforms := place.get("transform_descriptors"):
            raise Refused(f"it was written through {deferred.some(transforms)}, which convert does not undo")
        parts = PurePosixPath(file)
        if parts.is_absolute() or ".." in parts.parts or not parts.parts or "\0" in file:
            raise ValueError(f"it names {file!r}, which is not a file inside its folder")
        data = self._folder.open(file)
        with reading(self._folder.path_of(file)):
            if not are_counts([start, length]) or start + length > len(data):
                raise EOFError(f"it ends before {name} does")
        return file, start, start + length

    def _is_safetensors(self, file: str, start: int, _end: int) -> bool:
        """In that serialisation, the place of each tensor in a file is that of their one header."""
        return layout.is_safetensors(bytes(self._folder.open(file)[start : start + 10]))

    def _load(self, name: str, file: str, start: int, end: int) -> Any:
        data, what = self._folder.open(file), f"{name} in {self._folder.path_of(file)}"
        if not self._is_safetensors(file, start, end):
            return torch_reader.load(data[start:end], what, self._folder)
        with reading(what):
            if (file, start) not in self._headers:
                self._headers[file, start] = {
                    x.name: x for x in layout.in_safetensors(files.window(data[start:]))
                }
            found = self._headers[file, start][name]
            dtype = _tensors.torch_dtype(found.dtype)
            if not 0 <= found.start <= len(data) - start - found.size:
                raise EOFError("it ends inside a tensor")
            elements = np.ndarray(found.shape, deferred.opaque(dtype), data, start + found.start)
            return Deferred(Values(dtype, tuple(found.shape), lambda: deferred.single(elements)))

    def value(self, name: str, described: Record) -> Any:
        if type(name) is not str:
            raise TypeError("a name is not text")
        if isinstance(described, _Bytes):
            return self._load(name, *self._find(name))
        dtype, _, requires_grad, *_ = described.state["properties"].state
        shape = tuple(described.state["size"])
        boxes = [(tuple(x.state["offsets"]), tuple(x.state["sizes"])) for x in described.state["chunks"]]
        if not isinstance(dtype, torch.dtype) or not all(map(are_counts, (shape, *itertools.chain(*boxes)))):
            raise ValueError(f"{name} has an impossible dtype or shape")
        # An empty shard's offset may lie outside the tensor.
        boxes = [box for box in dict.fromkeys(boxes) if math.prod(box[1])]
        _check_cover(name, shape, boxes)
        chunks = tuple((offset, sizes, self._find(name, offset)) for offset, sizes in boxes)
        if len({place[:2] for *_, place in chunks}) < len(chunks):
            raise ValueError(f"two shards of {name} have one place")

        def piece(offset: tuple[int, ...], sizes: tuple[int, ...], place: tuple[str, int, int]) -> Piece:
            chunk = self._load(name, *place)
            with reading(self._folder.path_of(place[0])):
                if isinstance(chunk, torch.Tensor):
                    raise Refused(f"{name} is sparse, and only dense tensors are read from DCP")
                if (chunk.values.dtype, chunk.values.shape) != (dtype, sizes):
                    raise ValueError(f"a shard of {name} is not as {METADATA} describes it")
                return Piece(offset, chunk.values.pieces()[0].elements)

        whole = Values(dtype, shape, lambda: list(itertools.starmap(piece, chunks)), sharded=len(chunks) > 1)
        # DCP's own writer stores tied tensors twice, but convert gives them one place.
        if chunks and not self._is_safetensors(*chunks[0][2]):
            whole = self._tied.setdefault((dtype, shape, chunks), whole)
        return Deferred(whole, bool(requires_grad))


def _check_cover(name: str, shape: tuple[int, ...], boxes: list[Any]) -> None:
    """Boxes fill a shape exactly once if their corners, with alternating signs, add up to its own."""
    if not boxes and not math.prod(shape):
        return
    whole = (0,) * len(shape), shape
    spans = [list(zip(offset, sizes, shape, strict=True)) for offset, sizes in (whole, *boxes)]
    split = [axis for axis in range(len(shape)) if any(each[axis] != spans[0][axis] for each in spans)]
    if len(split) > _MOST_SPLIT_DIMENSIONS:
        raise Refused(f"{name} is sharded along over {_MOST_SPLIT_DIMENSIONS} dimensions")
    corners = Counter[tuple[int, ...]]()
    for index, span in enumerate(spans):
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(
                span[axis][0] + side * span[axis][1] for axis, side in zip(split, far, strict=True)
            )
            corners[corner] += (-1) ** (sum(far) + (index == 0))
    if any(corners.values()):
        raise ValueError(f"the shards of {name} leave a gap or overlap")


class _Branch(dict[Any, Any]):
    """A dict or a list in the nested state, as opposed to a value that is one."""


def _nest(flat: dict[str, Any], paths: Any) -> Any:
    """The planner's paths have the state's order. Its flat names are in the order of the ranks that wrote."""
    paths = paths if isinstance(paths, dict) else {}
    root, unplaced = _Branch(), []
    for name in dict.fromkeys([*filter(flat.__contains__, paths), *flat]):
        path = paths.get(name, (name,))
        if type(path) is not tuple or {*map(type, path)} - {str, int} or ".".join(map(str, path)) != name:
            unplaced.append(name)
            path = (name,)
        if len(path) > MAX_DEPTH:
            raise Refused(f"it is nested over {MAX_DEPTH} deep")
        place = root
        for key in path[:-1]:
            if type(place := place.setdefault(key, _Branch())) is not _Branch:
                raise ValueError(f"{name} lies inside another value")
        if path[-1] in place:
            raise ValueError(f"{name} lies in the place of another value")
        place[path[-1]] = flat[name]
    if unplaced:
        message = f"the planner's data does not say where {deferred.some(unplaced)} belong, so they stay flat"
        warnings.warn(message, stacklevel=1)
    return _containers(root)


def _containers(value: Any) -> Any:
    if type(value) is not _Branch:
        return value
    if not value or not all(type(key) is int and key >= 0 for key in value):
        return {key: _containers(each) for key, each in value.items()}
    if max(value) >= len(value) + _LONGEST_LIST:
        raise ValueError("a list is nearly all gaps")
    # DCP stores nothing of an empty dict, which is the only thing that leaves a gap.
    return [_containers(value.get(index, {})) for index in range(max(value) + 1)]


def mend_keys(state: Any) -> Any:
    """DCP makes every key text and drops empty dicts. An optimizer or a scheduler needs them back."""
    doubtful = []
    for path, value in deferred.walk(state):
        if type(value) is not dict:
            continue
        if keys := deferred.parameter_keys(value):
            given = {str(key): key for key in keys}
            if type(held := value.setdefault("state", {})) is dict:
                value["state"] = {given.get(key, key): each for key, each in held.items()}
        elif {"last_epoch", "gamma"} <= value.keys() and _are_numbers(value.get("milestones")):
            value["milestones"] = Counter({int(key): each for key, each in value["milestones"].items()})
        elif type(value.get("base_lrs")) is list and value.keys() <= _OF_EVERY_SCHEDULER:
            value["lr_lambdas"] = [{} for _ in value["base_lrs"]]  # LambdaLR's, which it cannot load without.
        elif _are_numbers(value):
            doubtful.append(path)
    if doubtful:
        warnings.warn(
            f"the keys of {deferred.some(doubtful)} are digits, and stay text: DCP does not record whether "
            "they were integers",
            stacklevel=1,
        )
    return state


def _are_numbers(value: Any) -> bool:
    keys = value if type(value) is dict else ()
    return bool(keys) and all(type(key) is str and re.fullmatch(r"-?[0-9]{1,19}", key) for key in keys)
