"""A command's output, which replaces something only when asked to."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tidemill._core import Error
from tidemill._storage import publish
from tidemill._storage.location import is_url


def local_path(text: str) -> Path:
    """Absolute, with links resolved in all but the last part."""
    if not text or is_url(text):
        raise Error(f"expected a local path, found {text!r}")
    path = Path(os.path.expanduser(text)).absolute()
    return (
        Path(os.path.realpath(path)) if path.name == ".." else Path(os.path.realpath(path.parent), path.name)
    )


@contextmanager
def staged(out: Path, *, source: str | Path, folder: bool, force: bool) -> Iterator[Path]:
    """Yields an unused path. The caller makes a durable file or folder there, which then becomes `out`."""
    _check(out, Path(os.path.realpath(source)), folder, force)
    made = [parent for parent in out.parents if not parent.exists()]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with exit_on_sigterm(), publish.naming(out), publish.stage(out.parent) as new:
            yield new
            # The work may have taken hours, in which something else may have come to be there.
            _check(out, Path(os.path.realpath(source)), folder, force)
            publish.put(new, out)
            for parent in made:
                publish.sync(parent.parent)
    except BaseException as error:
        for parent in made:
            if parent.is_dir() and not any(parent.iterdir()):
                parent.rmdir()
        if isinstance(error, UnicodeDecodeError):  # An error of the core, quoting a name that is not UTF-8.
            raise Error(error.object[:4096].decode(errors="backslashreplace")) from None
        raise


def _check(out: Path, source: Path, folder: bool, force: bool) -> None:
    if source.is_relative_to(out):
        raise Error(f"cannot write {out}: that would replace the input")
    if out.is_relative_to(source):
        raise Error(f"cannot write {out}: it is inside the input")
    if not os.path.lexists(out):
        return
    if out.is_dir() and not folder:
        raise Error(f"cannot write {out}: it is a folder, and the output is one file; give that file's name")
    if out.exists() and not (out.is_dir() if folder else out.is_file()):
        raise Error(f"cannot write {out}: it exists, and is not a {'folder' if folder else 'regular file'}")
    if Path.cwd().is_relative_to(out) or os.path.ismount(out) or (folder and out.is_symlink()):
        raise Error(
            f"cannot write {out}: a working folder, mount point or link to a folder is never replaced; "
            "name a new folder inside it"
        )
    if not force and not (folder and not any(out.iterdir())):
        raise Error(f"{out} exists; --force replaces it{' and all that it holds' if folder else ''}")


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends the process at once, which would leave the stage behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
