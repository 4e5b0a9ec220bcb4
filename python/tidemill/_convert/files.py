"""Input files, mapped read-only so that they take no memory, and room on disk for what cannot be mapped."""

import io
import mmap
import os
import resource
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from tidemill._core import Error
from tidemill._storage import publish
from tidemill._storage.location import is_url, locate, path_text
from tidemill._storage.object_store import ObjectStore

BLOCK_BYTES = 8 << 20
_SECONDS_BETWEEN_RELEASES = 0.01


def blocks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))


class _Window(io.BufferedIOBase):
    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self._data))[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        part = bytes(self._data[self._at : None if size is None or size < 0 else self._at + size])
        self._at += len(part)
        return part


def window(data: memoryview) -> IO[bytes]:
    """A file over memory. BytesIO would copy it."""
    return cast(IO[bytes], _Window(data))


class Files:
    """The file `path`, or the files in that folder. A mapping lasts as long as any view of it."""

    def __init__(self, path: str, scratch: Path | None) -> None:
        """Copies go in the folder `scratch`, or else in the system's temporary one. They have no names."""
        self._store = ObjectStore(path.rstrip("/"), {}) if is_url(path_text(path)) else None
        self.path = self._store.url if self._store else locate(path).path
        self._scratch = scratch
        self._opened: dict[str, memoryview] = {}
        self._mappings: list[mmap.mmap] = []

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def open(self, name: str = "") -> memoryview:
        if name not in self._opened:
            try:
                self._opened[name] = self._open(self.path_of(name))
            except FileNotFoundError:
                raise Error(f"cannot read {self.path_of(name)}: there is no such file") from None
        return self._opened[name]

    def unopened(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name not in self._opened)

    def head(self, size: int) -> bytes:
        """Of the file, without downloading the rest."""
        if not self._store:
            return bytes(self.open()[:size])
        download = self._store.open(self.path)
        return download.read(0, min(size, download.size)) if download.size else b""

    def _open(self, path: str) -> memoryview:
        if self._store:
            size, read = self._store.open(path)
            return self.spool(read(at, min(BLOCK_BYTES, size - at)) for at in range(0, size, BLOCK_BYTES))
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Error(f"cannot read {path}: it is not a regular file")
        with open(path, "rb") as file:
            return self._map(file)

    def spool(self, parts: Iterable[bytes | memoryview]) -> memoryview:
        """Writes the parts to a temporary file, and maps it."""
        folder = self._scratch or tempfile.gettempdir()
        with publish.naming(f"a temporary file in {folder}"), tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(parts)
            file.flush()
            return self._map(file)

    def _map(self, file: IO[bytes]) -> memoryview:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        self._mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(self._mappings[-1])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the pages that were read from counting as this process's memory. They stay in the cache."""
        done = threading.Event()

        def release() -> None:
            while not done.wait(_SECONDS_BETWEEN_RELEASES):
                for mapping in self._mappings:
                    mapping.madvise(mmap.MADV_DONTNEED)

        # Each mapping keeps a descriptor, and DCP writes a file or more for each rank.
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        (thread := threading.Thread(target=release, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._opened.clear()
            self._mappings.clear()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
