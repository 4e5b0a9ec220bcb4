"""Local output appears whole or not at all: it is made aside, synced, and renamed into place."""

import errno
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tidemill._core import Error

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming(out: Path | str) -> Iterator[None]:
    """Makes a failure to write name `out`. Python's own error names no file, and the core's names a stage."""
    try:
        yield
    except Error as error:
        stage = re.escape(os.path.dirname(out)) + r"/[^/]*\.partial/new\b"
        error.args = (re.sub(stage, lambda _: str(out), str(error)),)
        raise
    except Exception as error:
        # The tokenizers package raises a plain Exception, with the number in its text.
        number = re.search(r"\(os error (\d+)\)", str(error))
        code = int(number[1]) if number else getattr(error, "errno", None)
        if code not in _NO_ROOM:
            raise
        raise Error(f"cannot write {out}: {os.strerror(code)}") from None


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
    with tempfile.TemporaryDirectory(
        dir=folder, prefix=prefix, suffix=".partial", ignore_cleanup_errors=True
    ) as scratch:
        yield Path(scratch, "new")


def sync_tree(root: Path, progress: Callable[[], object] = lambda: None) -> None:
    for path in (*root.rglob("*"), root):
        if not path.is_symlink():
            sync(path)
            progress()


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
    with naming(out), stage(out.parent, prefix) as new:
        yield new
        sync_tree(new)
        put(new, out)
