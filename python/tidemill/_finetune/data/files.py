"""Opens a data file as it was saved: compressed or not, in any Unicode encoding, with any line ends."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self, cast

from tidemill import Error

MAX_ROW_CHARACTERS = 16 << 20

# A byte-order mark settles the encoding, whatever --encoding says of the other files.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNICODE = ("utf-8", "utf-16-le", "utf-16-be", *_MARKED)

# Undecodable bytes become a lone surrogate, which no decoder yields otherwise. Raising at once would lose
# the line, since the decoder runs a buffer ahead of the reader.
_UNDECODABLE = "\udfff"
codecs.register_error("tidemill.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


class DataError(Error):
    def __init__(self, where: object, cause: str) -> None:
        super().__init__(f"{where}: {cause}")


class _Content(io.RawIOBase):
    """A file's bytes after decompression. Closing it leaves the file open."""

    def __init__(self, path: Path, stream: Any) -> None:
        self._path, self._stream = path, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except Exception as error:  # Each decompressor has errors of its own.
            raise DataError(self._path, f"it is damaged or cut short ({error})") from None


class Source:
    """One open file. `stream` is its content, which is read once, and `head` is how that starts."""

    def __init__(self, path: Path, raw: IO[bytes], encoding: str | None) -> None:
        import chardet
        from xopen import xopen

        self.path, self.raw = path, raw
        # pzstd opens a file with a frame that only the name explains.
        opened = xopen(raw, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)
        self.compressed = opened is not raw
        self.stream = io.BufferedReader(_Content(path, opened), 1 << 16)
        self.head = self.stream.peek()[:4096]
        detected = chardet.detect(self.head, include_encodings=_UNICODE, no_match_encoding="utf-8")
        found = (detected["encoding"] or "utf-8").lower()
        self.encoding = encoding if encoding and found not in _MARKED else found

    def position(self) -> int:
        """How many bytes of the file on disk have been read."""
        return self.raw.tell()

    def text_head(self) -> str:
        """The start of the content, decoded. Refuses what is not text."""
        head = self.head.decode(self.encoding, "ignore")
        if head.startswith("version https://git-lfs"):
            raise DataError(self.path, "it is a Git LFS pointer; `git lfs pull` fetches the file")
        if head.startswith("%PDF-") or len(re.findall(r"[\x00-\x08]", head)) > 4 + len(head) // 100:
            raise DataError(
                self.path,
                "it is binary, as a zip archive, a PDF or an Office document is; "
                "save it as text, JSONL, JSON, CSV or Parquet",
            )
        return head


class Text:
    """Decoded content with "\\n" for every line end. Iterating gives lines."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self._encoding = source.encoding.removesuffix("-sig").upper()
        self._reader = io.TextIOWrapper(source.stream, source.encoding, errors="tidemill.mark", newline=None)
        self._line = 1

    def at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _checked(self, text: str) -> str:
        if (bad := text.find(_UNDECODABLE)) >= 0:
            raise DataError(
                self.at(self._line + text.count("\n", 0, bad)),
                f"not valid {self._encoding}; save the file as UTF-8, or name its encoding "
                "(--encoding cp1252 for Western Windows)",
            )
        self._line += text.count("\n")
        return text

    def read(self, characters: int) -> str:
        return self._checked(self._reader.read(characters))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._reader.readline(MAX_ROW_CHARACTERS + 1)
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(self.at(self._line), f"the line is over {MAX_ROW_CHARACTERS:,} characters")
        if not line:
            raise StopIteration
        return self._checked(line)


@contextmanager
def open_source(path: Path, encoding: str | None = None) -> Iterator[Source]:
    if path.is_dir():
        raise DataError(path, "it is a folder")
    if path.exists() and not path.is_file():
        raise DataError(path, "it is a pipe or a device; save it to a file, which can be read twice")
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise DataError(f"cannot read {path}", error.strerror or str(error)) from None
    # A file without a name makes xopen go by content. Browsers unpack a .gz and keep its name.
    with open(descriptor, "rb") as raw:
        try:
            yield Source(path, raw, encoding)
        except UnicodeError as error:
            raise DataError(path, str(error)) from None
