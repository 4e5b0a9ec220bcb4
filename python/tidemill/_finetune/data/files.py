"""Opens a data file as it was saved: gzipped or not, in any Unicode encoding, with any line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self, cast

from tidemill import Error

MAX_ROW_CHARACTERS = 16 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x1f\x8b": "gzipped twice",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the file)",
}

# Undecodable bytes become a lone surrogate, which no decoder yields otherwise. Raising at once would lose
# the line, since the decoder runs a buffer ahead of the reader.
_UNDECODABLE = "\udfff"
codecs.register_error("tidemill.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


class DataError(Error):
    def __init__(self, where: object, cause: str) -> None:
        super().__init__(f"{where}: {cause}")


def _encoding_of(head: bytes, stated: str | None) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if stated:
        return stated
    # UTF-16 without a mark shows by the zero halves of spaces, punctuation and Latin letters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 16 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


class Source:
    """One open file. `stream` is its content, after gunzip."""

    def __init__(self, path: Path, raw: IO[bytes]) -> None:
        self.path = path
        self._raw = raw
        self.gzipped = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        self.stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if self.gzipped else raw
        self.head = self.stream.read(4096)
        self.stream.seek(0)
        self.readers: list[IO[str]] = []

    def position(self) -> int:
        """How many bytes of the file on disk have been read."""
        return self._raw.tell()

    def text_head(self, encoding: str | None) -> str:
        """The start of the content, decoded. Refuses what is not text."""
        head = self.head.decode(_encoding_of(self.head, encoding), "ignore")
        kind = next((kind for magic, kind in _UNREADABLE.items() if self.head.startswith(magic)), None)
        if kind or len(re.findall(r"[\x00-\x08]", head)) > 4 + len(head) // 100:
            raise DataError(
                self.path, f"it is {kind or 'binary'}; save it as text, JSONL, JSON, CSV or Parquet"
            )
        return head


class Text:
    """Decoded content with "\\n" for every line end. Iterating gives lines."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        encoding = _encoding_of(source.head, encoding)
        self.path = source.path
        self._encoding = encoding.removesuffix("-sig").upper()
        self._reader = io.TextIOWrapper(source.stream, encoding, errors="tidemill.mark", newline=None)
        self._line = 1
        # The wrapper closes the stream when it is collected, and the source still needs it.
        source.readers.append(self._reader)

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
def open_source(path: Path) -> Iterator[Source]:
    try:
        if path.is_dir():
            raise DataError(path, "it is a folder; name each file in it with a flag of its own")
        if path.exists() and not path.is_file():
            raise DataError(path, "it is a pipe or a device; save it to a file, which can be read twice")
        raw = path.open("rb")
    except OSError as error:
        raise DataError(f"cannot read {path}", error.strerror or str(error)) from None
    with raw:
        try:
            yield Source(path, raw)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise DataError(path, f"the gzip stream is damaged or cut short ({error})") from None
        except UnicodeError as error:
            raise DataError(path, str(error)) from None
