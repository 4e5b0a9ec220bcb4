"""Where a conversion goes. It appears whole or not at all, on a disk or at a URL."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from tidemill import _core
from tidemill._cli import output
from tidemill._cli.terminal import warn
from tidemill._core import Error
from tidemill._storage import publish
from tidemill._storage.location import locate, path_text
from tidemill._storage.object_store import ObjectStore

# In the order of removal, so that what commits a folder goes first.
_WRITTEN = re.compile(r"\.metadata|__0_0\.distcp|manifest\.tide|rank-\d+\.tide")


class Stream:
    """Counts what passes to `append`. It cannot seek, so an upload will do."""

    def __init__(self, append: Callable[[Any], object]) -> None:
        self._append, self.size = append, 0

    def write(self, data: Any) -> int:
        self._append(data)
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        pass


# Takes a file's name within the output, which is empty for the output itself, and the most that it may hold.
Create: TypeAlias = Callable[[str, int], AbstractContextManager[Stream]]


class Output:
    def __init__(self, out: str, *, force: bool) -> None:
        self.location, self._out, self.force = locate(out), path_text(out), force
        self.storage, self.path = self.location.storage, self.location.path

    def scratch(self) -> Path | None:
        """The output's disk, which has to have room anyway. The system's temporary folder may be memory."""
        return next(filter(Path.is_dir, Path(self.path).parents)) if self.location.local else None

    def _store(self) -> ObjectStore:
        return ObjectStore(self._out.rstrip("/"), {})

    def _is_file(self) -> bool:
        if self.location.local:
            return self.storage.exists(self.path)
        try:  # A store does not list the folder above its own URL.
            return self._store().open(self.path).size > 0
        except FileNotFoundError:
            return False

    def check_free(self) -> None:
        location = self.location
        taken = self.storage.names(self.path) if location.is_folder() else self._is_file()
        if location.local and os.path.islink(output.local_path(self._out)):
            raise Error(
                f"{self._out} is a link, and convert replaces nothing through one; choose another name"
            )
        if taken and not (self.force and location.local):
            cure = "without --force" if location.local else "at a URL"
            raise Error(f"{self.path} exists, and convert replaces nothing {cure}; choose another name")
        names = self.storage.names(self.path) if taken and location.is_folder() else []
        # A .metadata may lie beside other things, such as all of a TidemillWriter's checkpoints.
        is_dcps = ".metadata" in names and all(name.endswith((".metadata", ".distcp")) for name in names)
        if names and not is_dcps and not location.is_checkpoint():
            raise Error(f"{self.path} is a folder, and --force replaces one only if it is one checkpoint")

    def check_step(self, step: int) -> None:
        """Of a Checkpointer's folder."""
        location = self.location
        if location.is_checkpoint() or re.search(r"/\d+-step-\d+$", self.path):
            raise Error(f"{self.path} names one checkpoint; with --as-step, give the folder above it")
        if not location.is_folder() and self._is_file():
            raise Error(f"{self.path} is a file; with --as-step, give a Checkpointer's folder")
        check_step(_core.Folder(self.storage, self.path), self.path, step, replace=self.force)

    @contextmanager
    def new(self, source: str, *, folder: bool) -> Iterator[str]:
        """Yields where to write. An object store has no renames, so there the last file commits a folder."""
        self.check_free()
        if self.location.local:
            with output.staged(Path(self.path), source=source, folder=folder, force=self.force) as new:
                yield str(new)
                publish.sync_tree(new)
            return
        if self.path.startswith(f"{source}/"):
            raise Error(f"cannot write {self.path}: it is inside the input")
        try:
            with output.exit_on_sigterm():
                yield self.path
        except BaseException:
            try:
                for name in sorted(
                    filter(_WRITTEN.fullmatch, self.storage.names(self.path) if folder else ())
                ):
                    self.storage.remove_file(f"{self.path}/{name}")
            except Error as error:
                warn(f"part of the copy may be left in {self.path}: {error}")
            raise

    def creating(self, new: str) -> Create:
        """For the path that `new` has yielded."""
        if self.location.local:
            return partial(_create_local, new)
        return partial(_upload, self._store())

    @contextmanager
    def workspace(self, new: str) -> Iterator[str]:
        """A local folder that goes afterwards. It is on the disk of `new`, if that is local."""
        with tempfile.TemporaryDirectory(dir=Path(new).parent if self.location.local else None) as folder:
            yield folder


def check_step(folder: _core.Folder, path: str, step: int, *, replace: bool) -> None:
    if step in folder.steps() and not replace:
        raise Error(f"{path} has a checkpoint of step {step}, and convert replaces nothing without --force")


@contextmanager
def _create_local(new: str, name: str, _most_bytes: int) -> Iterator[Stream]:
    if name:
        os.makedirs(new, exist_ok=True)
    with Path(new, name).open("xb") as file:
        yield Stream(file.write)


@contextmanager
def _upload(store: ObjectStore, name: str, most_bytes: int) -> Iterator[Stream]:
    if name:
        store.make_folder(store.url)
    upload = store.create(f"{store.url}/{name}" if name else store.url)
    try:
        upload.expect_at_most(most_bytes)
        yield Stream(lambda data: upload.append(bytes(data)))
        upload.finish()
    except BaseException:
        with suppress(Error):
            upload.abandon()
        raise


def copy_whole(reader: _core.Reader, storage: _core.Storage, folder: str) -> None:
    """On another thread, so that this one is free to handle a signal."""
    stopped = threading.Event()

    def proceed() -> None:
        if stopped.is_set():
            raise Error("the copy was stopped")

    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(_core.copy_whole, reader, storage, folder, proceed).result()
        finally:
            stopped.set()
