"""What a path holds: one file, one checkpoint, or a folder of either."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from tidemill import _core
from tidemill._core import Error, Gone
from tidemill._state.reader import open_newest, read
from tidemill._storage.location import locate

T = TypeVar("T")


@dataclass(frozen=True)
class Saved:
    storage: _core.Storage
    path: str
    is_file: bool
    step: int | None = None  # From the folder's name, so it is known even if nothing can be read.
    folder: str | None = None  # Where it was found, unless the user named it.
    of_trainer: bool = False

    def open(self) -> _core.Reader:
        if not self.is_file:
            return _core.Reader.open_folder(self.storage, self.path)
        try:
            self.path.encode()
        except UnicodeEncodeError:
            raise Error(f"the path {self.path!a} is not valid UTF-8; rename it") from None
        try:
            return _core.Reader.open_file(self.storage, self.path)
        except Error:
            if self.folder and not self.storage.exists(self.path):
                raise Gone(f"cannot read {self.path}: it has been removed") from None
            raise

    def read(self, action: Callable[[_core.Reader], T]) -> T:
        return read(self.open, action)


def find(path: str) -> list[Saved]:
    """In the order of their commits. A run's folder, a Trainer's too, stands for its checkpoints."""
    location = locate(path)
    storage, place = location.storage, location.path
    if not location.is_folder():
        return [Saved(storage, place, is_file=True)]
    if location.is_checkpoint():
        return [Saved(storage, place, is_file=False)]
    names = storage.names(place)
    for folder in [place] + [f"{place}/checkpoints"] * ("checkpoints" in names):
        if checkpoints := _core.Folder(storage, folder).checkpoints():
            return [Saved(storage, each.path, False, each.step, folder) for each in checkpoints]
    # On other file systems, macOS keeps a file's attributes in `._NAME`.
    if files := sorted(name for name in names if name.endswith(".tide") and not name.startswith("._")):
        return [Saved(storage, f"{place}/{name}", True, folder=place) for name in files]
    if any(name.startswith("checkpoint-") for name in names):  # A Trainer's output_dir.
        listed = _core.Folder(storage, place, True).checkpoints()
        if ours := [each for each in listed if storage.is_checkpoint(each.path)]:
            if listed[-1].path != ours[-1].path:
                warnings.warn(f"passing over {listed[-1].path}, which the plain Trainer saved", stacklevel=1)
            return [Saved(storage, each.path, False, each.step, place, of_trainer=True) for each in ours]
    raise Error(f"{place} holds no checkpoint and no .tide file")


def is_in_output_dir(checkpoint: str, path: str) -> bool:
    """Whether `find(path)` came to this checkpoint by taking `path` for a Trainer's output_dir."""
    return checkpoint.startswith(f"{locate(path).path}/checkpoint-")


def open_step(path: str, step: int | None) -> _core.Reader:
    """That step of a folder, or its newest. It never falls back to another."""
    *others, last = find(path)
    if others and last.is_file:
        raise Error(f"{path} holds several files; name one of them")
    if last.of_trainer:
        last = replace(next((each for each in others if each.step == step), last), folder=None)
    newest = open_newest(last.storage, last.folder, step) if last.folder and not last.is_file else None
    reader = newest or last.open()
    if step not in (None, reader.step):
        reader.close()
        raise Error(f"{path} has no checkpoint of step {step}; `tidemill inspect` lists its steps")
    return reader


def visit(found: list[Saved], action: Callable[[Saved], T]) -> Iterator[T]:
    """Leaves out what a running job prunes meanwhile. If that is the last one, its successor stands in."""
    *older, last = found
    for each in older:
        with suppress(Gone):
            yield action(each)
    patience = _core.Patience()
    while True:
        try:
            yield action(last)
            return
        except Gone as error:
            if last.folder is None:
                raise
            patience.spend(str(error))
            last = _successor(last, last.folder)


def _successor(gone: Saved, folder: str) -> Saved:
    # `find` would look at every checkpoint, by when the newest might have gone again.
    newest = (
        None
        if gone.is_file or gone.of_trainer
        else _core.Fallback(_core.Folder(gone.storage, folder), None).next()
    )
    return Saved(gone.storage, newest.path, False, newest.step, folder) if newest else find(folder)[-1]
