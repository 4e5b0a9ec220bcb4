"""A file that grows by whole records, even when the disk fills up."""

import os
from contextlib import suppress
from pathlib import Path

from tidemill._storage.publish import naming


class AppendLog:
    """Keeps the first `length` bytes of the file, and adds to them."""

    def __init__(self, path: Path, length: int) -> None:
        self._path, self._length = path, length
        with naming(path):
            self._file = path.open("ab", buffering=0)
            self._file.truncate(length)

    def write(self, record: bytes) -> None:
        with naming(self._path):
            try:
                done = 0
                while done < len(record):
                    done += self._file.write(record[done:])
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._length)
                raise
        self._length += len(record)

    def sync(self) -> None:
        with naming(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with naming(self._path):
            self._file.close()
