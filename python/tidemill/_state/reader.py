"""Opens a file or a checkpoint and describes it, without importing torch."""

from tidemill._core import Error, Folder, Reader
from tidemill._state import tree
from tidemill._storage.location import Location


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
    found = [
        each for each in Folder(location.storage, location.path).checkpoints() if step in (None, each.step)
    ]
    return Reader.open_folder(location.storage, found[-1].path) if found else None


def sizes(reader: Reader) -> tuple[int, int]:
    """The raw bytes of all tensors, and the bytes of the files that hold them."""
    ranks = range(reader.ranks)
    raw = sum(raw for rank in ranks for _, _, _, raw, _ in reader.entries(rank))
    return raw, sum(reader.file_bytes(rank) for rank in ranks)


def read_tree(reader: Reader, rank: int = 0) -> tree.Node:
    if text := reader.metadata(rank):
        if tree.is_archive(text):
            raise Error(f"{reader.path} is an archive of files; `tidemill unpack` gives them back")
        return tree.parse(text, reader.path)
    # The C++ API saves named tensors and no tree.
    return tree.Dict("dict", {name: tree.Stored("tensor", name) for name, _, _ in reader.tensors(rank)})
