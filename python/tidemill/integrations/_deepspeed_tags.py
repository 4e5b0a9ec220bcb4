"""DeepSpeed's folder: a folder for each tag, and the file `latest`, which names one of them."""

import os
import re
from pathlib import Path

from tidemill._checkpoint import named
from tidemill._core import Error
from tidemill._storage import publish
from tidemill._storage.location import PathLike, locate

LATEST = "latest"
# Every checkpoint of DeepSpeed's own has one of these, by which it is recognised.
_FIRST_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
THEIR_FILE = re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_00_(model|optim)_states\.pt")
_MOST_LISTED = 8


def local_folder(folder: PathLike) -> Path:
    location = locate(folder)
    if not location.local:
        raise Error(
            f"DeepSpeed's checkpoints need a folder that every rank has mounted, not the URL {folder}"
        )
    return Path(location.path)


def is_deepspeeds(tagged: Path) -> bool:
    """If the folder has tidemill's checkpoint too, DeepSpeed's is the newer: see `complete`."""
    return any((tagged / name).exists() for name in _FIRST_FILES)


def is_tidemills(tagged: Path) -> bool:
    return named.holds_checkpoint(locate(tagged))


def latest(folder: Path) -> str | None:
    """The tag to resume from. None only if the folder has no checkpoint at all."""
    if tag := _tag_in(folder / LATEST):
        return tag
    if is_deepspeeds(folder):
        raise Error(f"{folder} is one tag's folder; give the folder above it, and tag={folder.name!r}")
    inside = sorted(folder.iterdir()) if folder.is_dir() else []
    tags = [each.name for each in inside if _holds_a_checkpoint(each)]
    if tags:
        raise Error(
            f"{folder} has checkpoints, such as {', '.join(tags[-_MOST_LISTED:])}, but no file `{LATEST}` "
            "that names one. Pass the tag to load, or use another folder to start from scratch"
        )
    return None


def latest_universal(folder: Path) -> str | None:
    """None once tidemill has saved there, so that a config that keeps `load_universal` resumes from that."""
    newest = _tag_in(folder / LATEST)
    if newest and is_tidemills(folder / newest):
        return None
    return _tag_in(folder / f"{LATEST}_universal")


def _tag_in(file: Path) -> str | None:
    try:
        return file.read_text(encoding="utf-8-sig").strip() or None
    except (FileNotFoundError, IsADirectoryError):
        return None
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {file}: {error}; pass the tag to load") from None


def _holds_a_checkpoint(path: Path) -> bool:
    # A volume's lost+found cannot be read.
    return (
        path.is_dir() and os.access(path, os.R_OK | os.X_OK) and (is_deepspeeds(path) or is_tidemills(path))
    )


def write_latest(folder: Path, tag: str) -> None:
    with publish.publishing(folder / LATEST) as new:
        new.write_text(tag, encoding="utf-8")


def complete(folder: Path, tag: str, save_latest: bool) -> None:
    """Once the tag's checkpoint is durable, it replaces any that DeepSpeed wrote under that tag."""
    tagged = folder / tag
    try:
        if is_deepspeeds(tagged):
            theirs = filter(THEIR_FILE.fullmatch, os.listdir(tagged))
            for name in sorted(theirs, key=lambda name: name not in _FIRST_FILES):
                (tagged / name).unlink()
            publish.sync(tagged)
        if save_latest:
            write_latest(folder, tag)
    except (OSError, Error) as error:
        raise Error(f"{tagged} is saved, but load_checkpoint may still find an older one: {error}") from None
