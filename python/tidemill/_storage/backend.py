"""What a back end for one kind of object store must provide. Any thread may call a back end."""

import random
import time
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

T = TypeVar("T")

# A name, whether it is a folder, and its size.
Entry: TypeAlias = tuple[str, bool, int]

MOST_PARTS = 10_000  # In one upload, on S3 and the stores that copy it.
_LONGEST_PAUSE = 5.0


def least_part_bytes(file_bytes: int) -> int:
    """The smallest whole number of MiB in which a file fits into the parts of one upload."""
    return -(-file_bytes // (MOST_PARTS << 20)) << 20


class Download(NamedTuple):
    size: int
    read: Callable[[int, int], bytes]  # Takes an offset and a size.


class Upload(Protocol):
    """Nothing appears under the object's name before `finish`."""

    def expect_at_most(self, size: int) -> None: ...
    def append(self, data: bytes) -> None: ...
    def finish(self) -> None: ...
    def abandon(self) -> None: ...


class Backend(Protocol):
    """Paths are URLs. Only a missing object raises FileNotFoundError."""

    def is_transient(self, error: Exception) -> bool: ...
    def create(self, path: str, retry: "Retry") -> Upload: ...
    def open(self, path: str) -> Download: ...
    def modified(self, path: str) -> datetime | None: ...
    def list(self, folder: str) -> list[Entry]: ...
    def make_folder(self, folder: str) -> None: ...
    def remove_file(self, path: str) -> None: ...
    def remove_folder(self, folder: str) -> bool: ...


class Retry:
    """Repeats a request that may safely be made twice, for as long as its failures look temporary."""

    def __init__(self, seconds: float, is_transient: Callable[[Exception], bool]) -> None:
        self._seconds = seconds
        self._is_transient = is_transient
        # Drawing from the global generator would change the training's random numbers.
        self._random = random.SystemRandom()

    def __call__(self, request: Callable[[], T]) -> T:
        deadline, pause = None, 0.1
        while True:
            try:
                return request()
            except Exception as error:
                # From the first failure, so that a request that timed out still gets another try.
                deadline = deadline or time.monotonic() + self._seconds
                left = deadline - time.monotonic()
                if left <= 0 or not self._is_transient(error):
                    raise
            time.sleep(min(left, pause * self._random.uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE)
