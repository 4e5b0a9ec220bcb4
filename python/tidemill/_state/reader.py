"""Opens a file or a checkpoint and describes it, without importing torch."""

import os
from collections.abc import Mapping
from typing import Any

from tidemill import _core
from tidemill._core import Error
from tidemill._state import tree
from tidemill._storage.location import Location, PathLike, locate

MANIFEST = "manifest.tide"


def is_checkpoint(location: Location) -> bool:
    """Whether this is one checkpoint's folder, whole or not."""
    return bool({MANIFEST, "rank-0.tide"} & set(location.storage.names(location.path)))


def is_folder(location: Location) -> bool:
    return os.path.isdir(location.path) if location.local else bool(location.storage.names(location.path))


def open_reader(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> _core.Reader:
    """Opens a file, one checkpoint's folder, or the last checkpoint committed in a folder of them."""
    location = locate(path, storage_options)
    if not is_folder(location):
        return _core.Reader.open_file(location.storage, location.path)
    if is_checkpoint(location):
        return _core.Reader.open_folder(location.storage, location.path)
    checkpoints = _core.Folder(location.storage, location.path).checkpoints()
    if not checkpoints:
        raise Error(f"{location.path} holds no checkpoint")
    return _core.Reader.open_folder(location.storage, checkpoints[-1].path)


def sizes(reader: _core.Reader) -> tuple[int, int]:
    """The raw bytes of all tensors, and the bytes of the files that hold them."""
    ranks = range(reader.ranks)
    raw = sum(raw for rank in ranks for _, _, _, raw, _ in reader.entries(rank))
    return raw, sum(reader.file_bytes(rank) for rank in ranks)


def read_tree(reader: _core.Reader, rank: int = 0) -> tree.Node:
    if text := reader.metadata(rank):
        if tree.is_archive(text):
            raise Error(f"{reader.path} is an archive of files; `tidemill unpack` gives them back")
        return tree.parse(text, reader.path)
    # The C++ API saves named tensors and no tree.
    return [
        "dict",
        *(item for name, _, _ in reader.tensors(rank) for item in (name, ["tensor", name, False])),
    ]
