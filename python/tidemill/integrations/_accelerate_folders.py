"""The folders that `save_state` makes: whose they are, whether they are finished, and which to delete."""

import os
import re
import warnings
from pathlib import Path

from tidemill._checkpoint import named
from tidemill._core import Error
from tidemill._storage.location import Location, locate

OURS, THEIRS = "tidemill", "accelerate"
# Of the files that each of Accelerate's own saves has, it writes this one last.
_THEIR_MARK = "random_states_0.pkl"
# It lies in a folder while pre-hooks replace their files there, and until the rest has been replaced too.
REWRITING = ".tidemill-rewriting"


def writer(folder: Path) -> str | None:
    """Whose finished state the folder holds, if anyone's."""
    if (folder / REWRITING).exists():
        return None
    if named.is_finished(locate(folder)):
        return OURS
    return THEIRS if (folder / _THEIR_MARK).is_file() else None


def writer_to_load(folder: Path) -> str:
    if (found := writer(folder)) is None:
        earlier = [each for each in folder.parent.iterdir() if each.is_dir() and writer(each)]
        newest = max(earlier, key=lambda each: each.stat().st_mtime, default=None)
        cure = f"load a finished one, such as {newest}" if newest else "start afresh"
        raise Error(
            f"cannot load {folder}: it holds no finished state, so its save was cut off or is still running. "
            f"Delete the folder, and {cure}. accelerator.finished_states(parent) lists those that load"
        )
    if found == OURS and (folder / _THEIR_MARK).is_file():
        found = OURS if named.is_newer(locate(folder), folder / _THEIR_MARK) else THEIRS
        warnings.warn(
            f"{folder} holds a state from both tidemill and accelerate; loading {found}'s, which is newer",
            stacklevel=2,
        )
    return found


def finished(parent: Path) -> list[Path]:
    """Ordered by name, with each number in a name taken as a number."""

    def order(folder: Path) -> list[tuple[str, int]]:
        return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", folder.name)]

    found = [each for each in parent.iterdir() if each.is_dir()] if parent.is_dir() else []
    for each in found:
        if (each / REWRITING).exists():  # It held a state, which may have been the only one.
            warnings.warn(
                f"passing over {each}: hooks had begun to replace its state, and that save never finished",
                stacklevel=3,
            )
    return sorted(filter(writer, found), key=order)


def numbered(parent: Path) -> dict[int, Path]:
    """The folders of automatic_checkpoint_naming, finished or not, newest first."""
    names = os.listdir(parent) if parent.is_dir() else ()
    matches = filter(None, map(re.compile(r"checkpoint_([0-9]+)").fullmatch, names))
    return dict(sorted(((int(each[1]), parent / each[0]) for each in matches), reverse=True))


def prune(parent: Path, durable: int, limit: int) -> None:
    """Leaves `limit` finished states, counting back from the number `durable`."""
    kept = 1
    for number, folder in numbered(parent).items():
        if number >= durable:
            continue
        if kept < limit and writer(folder):
            kept += 1
        elif kept >= limit:
            named.remove_old(Location(locate(parent).storage, str(folder), local=True))
