"""Storage behind a URL, as bindings/python_storage.cpp calls it. See docs/object-storage.md.

This module picks the back end for a URL, and adds what all back ends share: retries, and errors that name
the path and hold no secret.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from tidemill._core import Error
from tidemill._storage.backend import Backend, Download, Entry, Retry, T, Upload

_RETRY_SECONDS = 60.0
_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/:@]*):([^/]*)@")
_SECRET_NAME = re.compile("secret|token|pass|key|credential|connection_string|authorization", re.IGNORECASE)


def public_url(url: str) -> str:
    """Without its password. Paths begin with this, and end up in messages."""
    return _USER_AND_PASSWORD.sub(r"\1@", url)


class ObjectStore:
    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        if not isinstance(storage_options, Mapping):
            raise Error(f"storage_options must be a dict; found a {type(storage_options).__name__}")
        options = dict(storage_options)
        self.url = public_url(url)
        self._secrets = sorted(set(_secrets([url, options])), key=len, reverse=True)
        seconds = options.pop("retry_seconds", _RETRY_SECONDS)
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise Error(f"retry_seconds must be a number, at least 0; found {seconds!r}")
        self._backend = self._once("use", self.url, lambda: _backend(url, self.url, options))
        self._retry = Retry(seconds, self._backend.is_transient)

    def create(self, path: str) -> Upload:
        upload = self._request("write", path, lambda: self._backend.create(path, self._retry))
        return SimpleNamespace(
            expect_at_most=lambda size: self._once("write", path, lambda: upload.expect_at_most(size)),
            append=lambda data: self._once("write", path, lambda: upload.append(data)),
            finish=lambda: self._once("write", path, upload.finish),
            abandon=lambda: self._once("abandon", path, upload.abandon),
        )

    def open(self, path: str) -> Download:
        file = self._request("read", path, lambda: self._backend.open(path))
        return Download(file.size, lambda at, size: self._request("read", path, lambda: file.read(at, size)))

    def modified(self, path: str) -> datetime | None:
        """None on a file system that keeps no times."""
        found = self._request("read", path, lambda: self._backend.modified(path))
        return found and found.replace(tzinfo=found.tzinfo or UTC)

    def list(self, folder: str) -> list[Entry]:
        return self._request("list", folder, lambda: self._backend.list(folder))

    def make_folder(self, folder: str) -> None:
        self._request("make the folder", folder, lambda: self._backend.make_folder(folder))

    def remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._request("remove", path, lambda: self._backend.remove_file(path))

    def remove_folder(self, folder: str) -> bool:
        return self._request("remove the folder", folder, lambda: self._backend.remove_folder(folder))

    def _request(self, verb: str, path: str, action: Callable[[], T]) -> T:
        return self._once(verb, path, lambda: self._retry(action))

    def _once(self, verb: str, path: str, action: Callable[[], T]) -> T:
        try:
            return action()
        except FileNotFoundError:
            if verb in ("read", "remove"):
                raise FileNotFoundError(f"cannot {verb} {path}: there is no such object") from None
            cause = "it, or a file that the client needs, does not exist"
        except Exception as error:
            cause = str(error) or type(error).__name__
            for secret in self._secrets:
                cause = cause.replace(secret, "***")
        raise Error(f"cannot {verb} {path}: {cause}") from None


def _backend(url: str, public_url: str, options: dict[str, Any]) -> Backend:
    # Imported late, because the packages that each back end needs are optional.
    if url.startswith(("s3:", "s3a:")):
        from tidemill._storage.s3_backend import S3Backend

        return S3Backend(url, options)
    from tidemill._storage.fsspec_backend import FsspecBackend

    return FsspecBackend(url, public_url, options)


def _secrets(value: object, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, f"{name} {key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, name)
    elif isinstance(value, str):
        yield from (password for _, password in _USER_AND_PASSWORD.findall(value) if password)
        if value and _SECRET_NAME.search(name):
            yield value
