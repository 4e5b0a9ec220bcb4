"""`save` and `load`: one object in one file."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tidemill import _core
from tidemill._arguments import whole_number
from tidemill._checkpoint import hooks, pending, steps  # noqa: F401 (hooks installs itself)
from tidemill._checkpoint.dynamo import untraced
from tidemill._checkpoint.options import Encoding
from tidemill._checkpoint.request import save_now
from tidemill._core import Error
from tidemill._state import stale, thinning, tree
from tidemill._state.flatten import Flattened
from tidemill._state.loader import Loader
from tidemill._state.reader import read_at, read_tree
from tidemill._storage.location import PathLike, locate


@untraced
def save(
    obj: object,
    path: PathLike,
    *,
    codec: str = "auto",
    level: int = 1,
    threads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes one compressed file, which replaces any old one atomically and is durable on return.

    Args:
        obj: Tensors, arrays, plain values and objects with a state_dict, in dicts, lists and tuples.
        path: A local path or a URL, whose client gets `storage_options`.
        codec, level, threads: As for `compress`.
    Raises:
        Error: If a value cannot be stored or the write fails. The old file then stays.
    Example:
        tidemill.save({"model": model, "epoch": 3}, "model.tide")
    """
    location = locate(path, storage_options)
    if location.local and os.path.exists(location.path) and not os.path.isfile(location.path):
        raise Error(f"cannot save to {location.path}: it exists, and is not a regular file")
    stepping = steps.unfinished()
    encoding = Encoding(codec, level, _core.BLOCKING_STAGING_BYTES, threads)
    with stale.Saving(calls=1).up_to_date(obj):
        flat = Flattened(obj)
    steps.includes(flat, stepping, location.path)
    pending.join_all(location.path)
    save_now(flat.text, flat.leaves, encoding, _core.Sink.file(location.storage, location.path))


def load(
    path: PathLike,
    device: torch.device | str = "cpu",
    *,
    only: Iterable[tree.Part] | None = None,
    rank: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Reads a file, one checkpoint's folder, or the last checkpoint committed in a folder of them.

    Args:
        path: A local path or a URL, whose client gets `storage_options`.
        device: Where the tensors go.
        only: The keys to read, if not all. A tuple is a path of keys.
        rank: Whose per-rank values to read. Sharded tensors always come back whole.
    Returns:
        What was saved, with each object as its state_dict.
    Raises:
        CorruptionError: If the data is damaged.
        Error: If it cannot be read, or lacks a key in `only`.
    Example:
        weights = tidemill.load("runs/a", only=["model"])["model"]
    """
    location = locate(path, storage_options)
    pending.join_all(location.path)
    return read_at(location, loading(device, only, rank))


def loading(
    device: torch.device | str, only: Iterable[tree.Part] | None, rank: int
) -> Callable[[_core.Reader], Any]:
    """What loads from a reader. It may be given several in turn, even if `only` is an iterator."""
    parts = None if only is None else list([only] if isinstance(only, str) else only)
    return lambda reader: _load(reader, device, parts, rank)


def _load(reader: _core.Reader, device: torch.device | str, parts: list[tree.Part] | None, rank: int) -> Any:
    rank = whole_number("rank", rank, least=0)
    node = read_tree(reader, rank)
    if parts is not None:
        node = tree.select(node, parts, reader.path)
    if dropped := set(reader.dropped(rank)):
        node = _what_is_left(node, dropped, parts or [], reader.path)
    loader = Loader(reader, rank, device)
    loader.want(node)
    loader.read()
    return loader.build(node)


def _what_is_left(node: tree.Node, dropped: set[str], parts: list[tree.Part], path: str) -> tree.Node:
    """Of a thinned checkpoint. A part that was asked for by name must still be there."""
    left_out: list[str] = []
    node = thinning.without(node, dropped, left_out)
    for part in parts:
        try:
            tree.select(node, [part], path)
        except tree.Mismatch:
            raise thinning.refuse(repr(part), path) from None
    if left_out:
        warnings.warn(
            f"{', '.join(left_out[:20])} was not loaded: {thinning.why_missing(path)}", stacklevel=1
        )
    return node
