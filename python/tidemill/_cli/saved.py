"""What a path holds: one file, one checkpoint, or a folder of either."""

from dataclasses import dataclass

from tidemill import _core
from tidemill._core import Error
from tidemill._storage.location import locate


@dataclass(frozen=True)
class Saved:
    storage: _core.Storage
    path: str
    is_file: bool
    step: int | None = None  # From the folder's name, so it is known even if nothing can be read.

    def open(self) -> _core.Reader:
        return (_core.Reader.open_file if self.is_file else _core.Reader.open_folder)(self.storage, self.path)


def find(path: str) -> list[Saved]:
    """In the order of their commits. The folder of a `tidemill train` run stands for its checkpoints."""
    location = locate(path)
    storage, place = location.storage, location.path
    if not location.is_folder():
        return [Saved(storage, place, is_file=True)]
    if location.is_checkpoint():
        return [Saved(storage, place, is_file=False)]
    names = storage.names(place)
    for folder in [place] + [f"{place}/checkpoints"] * ("checkpoints" in names):
        if checkpoints := _core.Folder(storage, folder).checkpoints():
            return [Saved(storage, each.path, False, each.step) for each in checkpoints]
    if files := sorted(name for name in names if name.endswith(".tide")):
        return [Saved(storage, f"{place}/{name}", is_file=True) for name in files]
    raise Error(f"{place} holds no checkpoint and no .tide file")
