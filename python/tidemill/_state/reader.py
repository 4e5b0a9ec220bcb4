"""Opens a file or a checkpoint and describes it, without importing torch."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple, TypeVar

from tidemill._core import (
    CorruptionError,
    Error,
    Fallback,
    Folder,
    Gone,
    Patience,
    Reader,
    Storage,
    Unreadable,
)
from tidemill._state import tree
from tidemill._storage.location import Location

T = TypeVar("T")


def read(opener: Callable[[], Reader], action: Callable[[Reader], T]) -> T:
    """Runs `action` on a new reader, and again if a writer prunes or replaces what it was reading.

    It leaves no file open, even if a kept exception still refers to the reader.
    """
    patience = Patience()
    while True:
        with closing(opener()) as reader:
            try:
                return _unless_gone(reader, action)
            except Gone as error:
                patience.spend(str(error))


def read_at(location: Location, action: Callable[[Reader], T]) -> T:
    """As `read`, of what `open_reader` finds there."""
    return read(lambda: open_reader(location), action)


def _unless_gone(reader: Reader, action: Callable[[Reader], T]) -> T:
    try:
        return action(reader)
    except CorruptionError:
        reader.expect_unchanged()
        raise


def open_reader(location: Location) -> Reader:
    """Opens a file, one checkpoint's folder, or the last checkpoint committed in a folder of them."""
    if not location.is_folder():
        return Reader.open_file(location.storage, location.path)
    if reader := open_checkpoint(location):
        return reader
    raise Error(f"{location.path} holds no checkpoint")


def open_checkpoint(location: Location, step: int | None = None) -> Reader | None:
    """Opens one checkpoint's folder, whatever its step, or the last of `step` in a folder of them."""
    if location.is_checkpoint():
        return Reader.open_folder(location.storage, location.path)
    return open_newest(location.storage, location.path, step)


def open_newest(storage: Storage, folder: str, step: int | None = None) -> Reader | None:
    fallback = Fallback(Folder(storage, folder), step)
    while checkpoint := fallback.next():
        try:
            return Reader.open_folder(storage, checkpoint.path)
        except Gone as error:
            fallback.gone(str(error))
    return None


class Form(NamedTuple):
    """What a checkpoint's manifest says. `base` is the name that its base had, if it is a difference."""

    path: str
    metric: float | None
    thinned: bool
    base: str | None


def form_of(storage: Storage, checkpoint: str) -> Form:
    return read(
        lambda: Reader.open_folder(storage, checkpoint),
        lambda reader: Form(checkpoint, reader.metric, reader.thinned, reader.base_name),
    )


def held_entries(reader: Reader, rank: int) -> list[tuple[str, str, list[int], int, int]]:
    """As `Reader.entries`, without the tensors that thinning has dropped."""
    dropped = set(reader.dropped(rank))
    return [entry for entry in reader.entries(rank) if entry[0] not in dropped]


def sizes(reader: Reader) -> tuple[int, int]:
    """The raw bytes of the tensors that have values, and the bytes of its own files."""
    ranks = range(reader.ranks)
    raw = sum(raw for rank in ranks for _, _, _, raw, _ in held_entries(reader, rank))
    return raw, sum(reader.file_bytes(rank) for rank in ranks)


def read_tree(reader: Reader, rank: int = 0) -> tree.Node:
    if text := reader.metadata(rank):
        if tree.is_archive(text):
            raise Error(f"{reader.path} is an archive of files; `tidemill unpack` gives them back")
        try:
            return tree.parse(text, reader.path)
        except CorruptionError:
            raise
        except Error as error:
            raise Unreadable(str(error)) from None
    # The C++ API saves named tensors and no tree.
    return tree.Dict("dict", {name: tree.Stored("tensor", name) for name, _, _ in reader.tensors(rank)})
