"""Keeps a run's differences readable when a roll-back moves away the checkpoints that they are from.

A reader finds a base by its identity, in any folder beside the checkpoint. So a copy under a name that is no
checkpoint's serves until the rewriting after the next save has made the difference whole.
"""

import itertools
import os
import shutil
from contextlib import closing
from pathlib import Path

from tidemill import CorruptionError, Error, _core
from tidemill._state.reader import form_of
from tidemill._storage.publish import publishing

_PREFIX = "rolled-back-base"


def _copies(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_PREFIX}[0-9]*"))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _copy(checkpoint: Path, folder: Path) -> None:
    names = (folder / f"{_PREFIX}{number}" for number in itertools.count(1))
    with publishing(next(path for path in names if not os.path.lexists(path)), f".{_PREFIX}.") as new:
        shutil.copytree(checkpoint, new, copy_function=_link_or_copy)


def leave_copies(committed: list[Path], leaving: list[Path], destination: Path) -> None:
    """Of each that is any other's base, since a kill may come between two moves."""
    folder, needed = leaving[0].parent, set()
    for checkpoint in committed:
        try:
            needed.add(form_of(_core.Storage.local(), str(checkpoint)).base)
        except CorruptionError:
            continue
        except Error:  # It may be sound, and need any.
            needed.update(each.name for each in leaving)
    for earlier in _copies(folder):  # One that leaves may still need what an earlier roll-back left.
        _copy(earlier, destination)
    for checkpoint in leaving:
        if checkpoint.name in needed:
            _copy(checkpoint, folder)


def remove_copies(folder: Path, committed: list[Path]) -> None:
    """Once it is certain that no checkpoint needs them."""
    copies = _copies(folder)
    if copies and any(map(_may_need_a_copy, committed)):
        copies = []
    for path in (*copies, *folder.glob(f".{_PREFIX}.*.partial")):
        shutil.rmtree(path, ignore_errors=True)


def _may_need_a_copy(checkpoint: Path) -> bool:
    try:
        with closing(_core.Reader.open_folder(_core.Storage.local(), str(checkpoint))) as reader:
            base = reader.base()
            return base is not None and Path(base.path).name.startswith(_PREFIX)
    except Error:
        return True
