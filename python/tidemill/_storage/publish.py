"""Local output appears whole or not at all: it is made aside, synced, and renamed into place."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Network file systems that need no syncing of folders refuse it.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def stage(folder: Path, prefix: str = ".tidemill-") -> Iterator[Path]:
    """Yields an unused path for a file or a folder. A kill leaves it in `<folder>/<prefix>*.partial`."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=prefix, suffix=".partial") as scratch:
        yield Path(scratch, "new")


def sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        if not path.is_symlink():
            sync(path)


def put(new: Path, out: Path) -> None:
    """Durably renames what is synced in a stage. At every moment `out` is old, absent or new, and whole."""
    old = new.with_name("old")
    try:
        if new.is_dir() and os.path.lexists(out):
            out.rename(old)
        new.replace(out)
    finally:
        if os.path.lexists(old) and not os.path.lexists(out):
            old.rename(out)
    sync(out.parent)


@contextmanager
def publishing(out: Path, prefix: str = ".tidemill-") -> Iterator[Path]:
    """Yields an unused path. The file or folder that the caller makes there then replaces `out`."""
    with stage(out.parent, prefix) as new:
        yield new
        sync_tree(new)
        put(new, out)
