"""`save` and `load`: one object in one file."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tidemill import _core, _gpu
from tidemill._arguments import whole_number
from tidemill._checkpoint import options, saver
from tidemill._checkpoint.request import Prepared
from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.loader import Loader
from tidemill._state.reader import open_reader, read_tree
from tidemill._storage.location import PathLike, locate


def save(
    obj: object,
    path: PathLike,
    *,
    codec: str = "auto",
    level: int = 1,
    threads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes one compressed file, which replaces any old one atomically and is durable on return."""
    location = locate(path, storage_options)
    if location.local and os.path.exists(location.path) and not os.path.isfile(location.path):
        raise Error(f"cannot save to {location.path}: it exists, and is not a regular file")
    snapshotter = options.Encoding(codec, level, _core.BLOCKING_STAGING_BYTES, threads).snapshotter()
    prepared = Prepared(obj, None, lazy=False, blocking=True)
    saver.join_all(location.path)
    started: list[_core.Save] = []
    try:
        prepared.start(snapshotter, _core.Sink.file(location.storage, location.path), started, eager=False)
    finally:
        for each in started:  # It reads the tensors in place, so even an interrupt waits.
            each.result()
    _gpu.warn(snapshotter.take_warnings())


def load(
    path: PathLike,
    device: torch.device | str = "cpu",
    *,
    only: Iterable[tree.Part] | None = None,
    rank: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Reads a file or one checkpoint's folder. An object comes back as its state_dict.

    `only` lists the keys to read, a tuple being a path of keys. Sharded tensors come back whole, with the
    per-rank values of `rank`.
    """
    saver.join_all(locate(path, storage_options).path)
    return load_from(open_reader(path, storage_options), device, only, rank)


def load_from(
    reader: _core.Reader, device: torch.device | str, only: Iterable[tree.Part] | None, rank: int
) -> Any:
    rank = whole_number("rank", rank, least=0)
    node = read_tree(reader, rank)
    if only is not None:
        node = tree.select(node, [only] if isinstance(only, str) else only, reader.path)
    loader = Loader(reader, rank, options.usable_device(device))
    loader.want(node)
    loader.read()
    return loader.build(node)
