"""Any file system of fsspec.

They differ in when a written file shows, and some publish a half-written one when it is closed or collected.
So a file is written under a temporary name and then moved.
"""

import threading
import uuid
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from tidemill._core import Error
from tidemill._storage.backend import Download, Entry, Retry

_DRAFT_PREFIX = ".tidemill-"
_DRAFT_SUFFIX = ".partial"
# On these the first part of a path is a bucket, which a save does not create.
_WITH_BUCKETS = {"abfs", "abfss", "az", "gcs", "gs", "oci", "oss"}


class FsspecBackend:
    def __init__(self, url: str, public_url: str, options: dict[str, Any]) -> None:
        try:
            self.fs, self._root = fsspec.url_to_fs(url, **options)
        except ImportError as error:
            raise Error(f"a package is missing: {error}") from None
        if isinstance(self.fs, CachingFileSystem):
            raise Error("a caching file system could give old data; leave the cache out of the URL")
        self._url = public_url
        self._has_buckets = url.partition(":")[0] in _WITH_BUCKETS
        # The others have one connection, as FTP does, or one position in a file.
        self.turn: AbstractContextManager[Any] = nullcontext() if self.fs.async_impl else _ONE_AT_A_TIME

    def _path(self, url: str) -> str:
        return f"{self._root.rstrip('/')}{url.removeprefix(self._url)}"

    def is_transient(self, error: Exception) -> bool:
        return isinstance(error, ConnectionError | TimeoutError)

    def create(self, path: str, retry: Retry) -> "_Upload":
        return _Upload(self, self._path(path))

    def open(self, path: str) -> Download:
        inner = self._path(path)
        with self.turn:
            self.fs.invalidate_cache()
            try:
                total = self.fs.size(inner)
            except FileNotFoundError:
                self._expect_bucket()
                raise

        def read(offset: int, size: int) -> bytes:
            with self.turn:
                return bytes(self.fs.cat_file(inner, start=offset, end=offset + size))

        return Download(total, read)

    def list(self, folder: str) -> list[Entry]:
        inner = self._path(folder)
        with self.turn:
            self.fs.invalidate_cache()
            try:
                listing = self.fs.ls(inner, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                self._expect_bucket()
                return []
        entries = []
        for each in listing:
            name = each["name"].strip("/")
            if name != inner.strip("/"):  # A file lists as itself.
                entries.append((name.rpartition("/")[2], each["type"] == "directory", int(each["size"] or 0)))
        return entries

    def _expect_bucket(self) -> None:
        if self._has_buckets:
            bucket = self._root.strip("/").partition("/")[0]
            try:
                self.fs.ls(bucket)
            except FileNotFoundError:
                raise Error(f"the bucket {bucket} does not exist") from None

    def make_folder(self, folder: str) -> None:
        self.make_inner_folder(self._path(folder))

    def make_inner_folder(self, inner: str) -> None:
        if not self._has_buckets and inner:
            with self.turn:
                self.fs.makedirs(inner, exist_ok=True)

    def remove_file(self, path: str) -> None:
        with self.turn:
            self.fs.rm_file(self._path(path))

    def remove_folder(self, folder: str) -> bool:
        names = {name for name, _, _ in self.list(folder)}
        drafts = {name for name in names if name.startswith(_DRAFT_PREFIX) and name.endswith(_DRAFT_SUFFIX)}
        for name in drafts:
            with suppress(FileNotFoundError):
                self.remove_file(f"{folder}/{name}")
        if names == drafts and not self._has_buckets:
            with self.turn, suppress(FileNotFoundError):
                self.fs.rmdir(self._path(folder))
        return names == drafts


class _Upload:
    """Not retried here: a stream cannot be written again from the middle."""

    def __init__(self, backend: FsspecBackend, path: str) -> None:
        self._fs, self._turn, self._path = backend.fs, backend.turn, path
        folder, slash, _ = path.rpartition("/")
        backend.make_inner_folder(folder)
        self._draft = f"{folder}{slash}{_DRAFT_PREFIX}{uuid.uuid4().hex}{_DRAFT_SUFFIX}"
        with self._turn:
            self._file = self._fs.open(self._draft, "wb")

    def append(self, data: bytes) -> None:
        with self._turn:
            self._file.write(data)

    def finish(self) -> None:
        with self._turn:
            self._file.close()
            self._fs.invalidate_cache()
            if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
                self._fs.mv(self._draft, self._path)
                return
            # The general `mv` does the same, but takes brackets and stars in a name for a pattern.
            self._fs.cp_file(self._draft, self._path)
            self._fs.rm_file(self._draft)

    def abandon(self) -> None:
        with self._turn:
            with suppress(Exception):
                self._file.close()
            self._fs.rm_file(self._draft)


# One for all, since fsspec hands the same instance to everyone who gives the same options.
_ONE_AT_A_TIME = threading.RLock()
