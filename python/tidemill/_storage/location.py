"""From the path or URL that a user gives to a Storage and a path in it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tidemill import _core
from tidemill._core import Error

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*(://|::)")


@dataclass(frozen=True)
class Location:
    storage: _core.Storage
    path: str
    local: bool

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.local else bool(self.storage.names(self.path))

    def is_checkpoint(self) -> bool:
        return self.storage.is_checkpoint(self.path)


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def path_text(path: PathLike) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise Error(f"expected a path or a URL, found {path!r}")
    return text.removeprefix("file://").removeprefix("local://")


def locate(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Location:
    text = path_text(path)
    if is_url(text):
        from tidemill._storage.object_store import ObjectStore

        store = ObjectStore(text.rstrip("/"), storage_options or {})
        return Location(_core.Storage.objects(store), store.url, local=False)
    # Resolved now, because the working directory may change before a background save begins.
    resolved = os.path.realpath(os.path.expanduser(text))
    try:
        resolved.encode()
    except UnicodeEncodeError:
        raise Error(f"the path {resolved!a} is not valid UTF-8; rename it") from None
    return Location(_core.Storage.local(), resolved, local=True)
