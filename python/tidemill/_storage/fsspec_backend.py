"""Any file system of fsspec.

They differ in when a written file shows, and some publish a half-written one when it is closed or collected.
So a file is written under a temporary name and then moved, except on the bucket stores. There a move is a
copy, which may still be running when the call returns, and a file shows only once it is closed.
"""

import threading
import uuid
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from typing import Any, cast

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from tidemill._core import Error
from tidemill._storage.backend import Download, Entry, Retry, Upload, least_part_bytes

_DRAFT_PREFIX = ".tidemill-"
_DRAFT_SUFFIX = ".partial"
# On these the first part of a path is a bucket, which a save does not create.
_WITH_BUCKETS = {"abfs", "abfss", "az", "gcs", "gs", "oci", "oss"}
# Not ossfs, which deletes the old object first and then appends to the new one in full view.
_PUBLISH_ON_CLOSE = {*_WITH_BUCKETS, "s3", "s3a"} - {"oss"}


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
        protocols = (link.partition(":")[0] for link in url.split("::"))
        self._publishes_on_close = (
            next((each for each in protocols if each != "dir"), "") in _PUBLISH_ON_CLOSE
        )
        # The others have one connection, as FTP does, or one position in a file.
        self.turn: AbstractContextManager[Any] = nullcontext() if self.fs.async_impl else _ONE_AT_A_TIME

    def _path(self, url: str) -> str:
        return f"{self._root.rstrip('/')}{url.removeprefix(self._url)}"

    def is_transient(self, error: Exception) -> bool:
        return isinstance(error, ConnectionError | TimeoutError)

    def create(self, path: str, retry: Retry) -> Upload:
        return (_DirectUpload if self._publishes_on_close else _DraftUpload)(self, self._path(path))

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

    def modified(self, path: str) -> datetime | None:
        try:
            return cast(datetime, self.fs.modified(self._path(path)))
        except NotImplementedError:
            return None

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


class _Stream:
    """Not retried here: a stream cannot be written again from the middle."""

    def __init__(self, backend: FsspecBackend, path: str) -> None:
        self._fs, self._turn = backend.fs, backend.turn
        with self._turn:
            self._file = self._fs.open(path, "wb")

    def expect_at_most(self, size: int) -> None:
        if isinstance(self._file, fsspec.spec.AbstractBufferedFile):
            self._file.blocksize = max(self._file.blocksize, least_part_bytes(size))

    def append(self, data: bytes) -> None:
        with self._turn:
            self._file.write(data)


class _DirectUpload(_Stream):
    def __init__(self, backend: FsspecBackend, path: str) -> None:
        super().__init__(backend, path)
        self._disarm = weakref.finalize(self, _never_close, self._file)
        self._disarm.atexit = False  # A pending save still finishes then.

    def finish(self) -> None:
        with self._turn:
            self._file.close()

    def abandon(self) -> None:
        self._disarm()
        with self._turn:
            self._file.discard()


def _never_close(file: Any) -> None:
    """A file closes itself when it is collected, which would publish whatever had been written."""
    if isinstance(file, fsspec.spec.AbstractBufferedFile):
        file.closed = True


class _DraftUpload(_Stream):
    def __init__(self, backend: FsspecBackend, path: str) -> None:
        folder, slash, _ = path.rpartition("/")
        backend.make_inner_folder(folder)
        self._path, self._draft = path, f"{folder}{slash}{_DRAFT_PREFIX}{uuid.uuid4().hex}{_DRAFT_SUFFIX}"
        super().__init__(backend, self._draft)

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
