"""An object store whose callers can be let go while it hangs, for a mirror.

A request cannot be interrupted, and Python must not shut down while one of the core's threads is inside one.
So each request runs on a daemon thread, which may be left behind, and its caller only waits.
"""

import threading
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from tidemill._core import Error
from tidemill._storage.backend import Download, T
from tidemill._storage.object_store import ObjectStore, public_url

# The mirror repeats a whole copy by itself, and a restore should soon hear that the store is down.
_RETRY_SECONDS = 10.0


class Requests:
    def __init__(self) -> None:
        self._waiting: set[threading.Event] = set()
        self.read_seconds: float | None = None  # How long a request that only reads may take.

    def run(self, request: Callable[[], T], seconds: float | None = None) -> T:
        """Raises TimeoutError if there is no result after `seconds`, or at `let_go`."""
        results: list[T] = []
        failures: list[BaseException] = []
        ended = threading.Event()

        def work() -> None:
            try:
                results.append(request())
            except BaseException as error:
                failures.append(error)
            ended.set()

        try:
            threading.Thread(target=work, name="tidemill-mirror", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            return request()
        self._waiting.add(ended)
        try:
            ended.wait(seconds)
        finally:
            self._waiting.discard(ended)
        if failures:
            raise failures.pop()
        if not results:
            raise TimeoutError("it has not answered" + (f" for {seconds:g} s" if seconds else ""))
        return results.pop()

    def let_go(self) -> None:
        for ended in self._waiting.copy():
            ended.set()


class PatientStore:
    """Has ObjectStore's methods. It connects at the first request, and again after that has failed."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if not isinstance(options, Mapping):
            raise Error(f"a mirror's options must be a dict; found a {type(options).__name__}")
        self.url, self.requests = public_url(url), Requests()
        self._arguments = (url, {"retry_seconds": _RETRY_SECONDS, **options})
        self._store: ObjectStore | None = None
        if url.startswith(("s3:", "s3a:")):
            self._connected()  # It only checks the options. Other file systems may log in here.
            return
        import fsspec  # Late, because it is slow to import.

        for link in url.split("::"):
            try:
                fsspec.get_filesystem_class(link.partition("://")[0] if "://" in link else "file")
            except (ImportError, ValueError) as error:
                raise Error(f"cannot use {self.url}: {error}") from None

    def _connected(self) -> ObjectStore:
        self._store = self._store or ObjectStore(*self._arguments)
        return self._store

    def _patient(self, method: Callable[..., T]) -> Callable[..., T]:
        return lambda *arguments: self.requests.run(lambda: method(*arguments))

    def __getattr__(self, name: str) -> Callable[[str], Any]:
        return self._patient(lambda path: getattr(self._connected(), name)(path))

    def _reading(self, method: Callable[..., T]) -> Callable[..., T]:
        return lambda *arguments: self.requests.run(lambda: method(*arguments), self.requests.read_seconds)

    def list(self, folder: str) -> Any:
        return self._reading(lambda: self._connected().list(folder))()

    def create(self, path: str) -> SimpleNamespace:
        upload = self.requests.run(lambda: self._connected().create(path))
        return SimpleNamespace(**{name: self._patient(method) for name, method in vars(upload).items()})

    def open(self, path: str) -> Download:
        file = self._reading(lambda: self._connected().open(path))()
        return Download(file.size, self._reading(file.read))
