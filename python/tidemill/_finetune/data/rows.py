"""Streams the rows of JSON and CSV files, and the blocks of plain text."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidemill._finetune.data.columns import Columns, fold
from tidemill._finetune.data.files import MAX_ROW_CHARACTERS, DataError, Source, Text
from tidemill._finetune.data.messages import is_message

BLOCK_CHARACTERS = 1 << 16
_HEADER_LINES = 20
_WRAPPERS = ("data", "train", "rows", "examples")
_FORMATS = {
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "csv": "csv",
    "tsv": "csv",
    "parquet": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
}


class Row(NamedTuple):
    where: str
    value: Any
    sparse: bool = False


class Beside(NamedTuple):
    """In place of a row's value: what a JSON object holds beside its list of rows."""

    columns: dict[str, Any]


def format_by_name(name: str) -> str | None:
    """None for plain text, and for a name that says nothing. Notepad appends .txt to any name."""
    stem = re.sub(r"(\.txt)?(\.(gz|zstd?|xz|bz2))?$", "", name.lower(), count=1)
    return _FORMATS.get(stem.rpartition(".")[2]) if "." in stem else None


def format_of(source: Source) -> str:
    """Goes by content where it can, because shards often have no suffix."""
    if source.head.startswith(b"PAR1"):
        return "parquet"
    if source.head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    head, named = source.text_head(), format_by_name(source.path.name)
    if named in ("parquet", "arrow") and head:
        raise DataError(source.path, f"it is not in the {named.title()} format; give its own with --format")
    if named == "json" or re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head):
        return "json"
    return "csv" if named == "csv" else "text"


class _JsonScanner:
    """Takes one value at a time from a file of any size, and knows the line it is on."""

    # A mark in the middle of a file is what `cat a.jsonl b.jsonl` leaves.
    _GAP = re.compile(r"[\s,\ufeff]*")

    def __init__(self, text: Text) -> None:
        self._text = text
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._at = 0
        self.line = 1
        self.consumed = 0

    def _refill(self) -> bool:
        more = self._text.read(max(BLOCK_CHARACTERS, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self.consumed += end - self._at
        self._at = end

    def skip(self) -> None:
        self._move_to(self._at + 1)

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        while True:
            gap = self._GAP.match(self._buffer, self._at)
            self._move_to(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        where = self._text.at(self.line)
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # An escape or a keyword that the buffer cuts fails a few characters before the end.
                cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if cut and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise DataError(where, f"the row is over {MAX_ROW_CHARACTERS:,} characters") from None
                if cut and self._refill():
                    continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                found = self._buffer[error.pos : error.pos + 20]
                place = (repr(found) if found else "the end") + (f" on line {line}" * (line != self.line))
                raise DataError(
                    where, f"not valid JSON: {error.msg.removesuffix(' at')} at {place}"
                ) from None
            except (RecursionError, ValueError):
                raise DataError(where, "the row is nested too deeply, or has a number too long") from None
            self._move_to(end)
            return value


def _is_message(value: Any, named: Columns) -> bool:
    """A row of text may have a role among its other columns."""
    return is_message(value) and (not named.find(value) or (len(value) == 2 and not named.names()))


def json_rows(text: Text, named: Columns) -> Iterator[Row]:
    """One value a line, indented values one after another, an array of them, or {"data": [...]}.

    An array of messages is one row, a chat.
    """
    scanner = _JsonScanner(text)
    in_array = False
    chat, opened_at = Row("", []), 0
    while start := scanner.peek():
        if start == ("]" if in_array else "["):
            if chat.value:
                yield chat
            chat, opened_at = Row(text.at(scanner.line), []), scanner.consumed
            in_array = not in_array
            scanner.skip()
            continue
        where, value = text.at(scanner.line), scanner.value()
        lists = [key for key in _WRAPPERS if isinstance(value, dict) and isinstance(value.get(key), list)]
        if in_array and (chat.value or _is_message(value, named)):
            if scanner.consumed - opened_at > MAX_ROW_CHARACTERS:
                raise DataError(chat.where, f"the row is over {MAX_ROW_CHARACTERS:,} characters")
            chat.value.append(value)
        elif len(lists) == 1 and not named.find(value):
            yield from (Row(f"{where}, row {number}", row) for number, row in enumerate(value[lists[0]], 1))
            # Such a file may hold its other splits too.
            if rest := {key: item for key, item in value.items() if key != lists[0]}:
                yield Row(where, Beside(rest))
        else:
            yield Row(where, value)
    if in_array:
        raise DataError(text.at(scanner.line), "the JSON array is never closed; the file is cut short")


def _find_header(lines: list[str], named: Columns, text: Text) -> tuple[int, dict[str, Any], list[str]]:
    """The first line that names usable columns under some separator. Titles above it are passed over."""
    widest: list[str] = []
    for index, line in enumerate(lines):
        splits: list[tuple[list[str], dict[str, Any]]] = []
        for separator in ",;\t|":
            # A space after the separator is layout only if the header has it too. Otherwise it is text.
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            splits.append((next(csv.reader([line], **dialect), []), dialect))
        for cells, dialect in sorted(splits, key=lambda split: -len(split[0])):
            # A line as wide as this one is a header that we do not know, and this is data under it.
            above = (
                next(csv.reader([title], **dialect), []) for title in lines[:index] if title[:4] != "sep="
            )
            if named.find(cells) and all(sum(bool(c.strip()) for c in row) < len(cells) for row in above):
                return index, dialect, cells
            if len(widest) < min(len(cells), 2):
                widest = cells
    raise DataError(text.at(1), named.why_not(widest))


def csv_rows(text: Text, named: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(itertools.islice(text, _HEADER_LINES))
    if not "".join(top).strip():
        return
    index, dialect, header = _find_header(top, named, text)
    for name in (named.find(header) or named).names():
        if [fold(cell) for cell in header].count(fold(name)) > 1:
            raise DataError(text.at(index + 1), f"two columns are named {name!r}")
    reader = csv.reader(itertools.chain(top[index + 1 :], text), strict=True, **dialect)
    while True:
        where = text.at(index + 2 + reader.line_num)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(where, f'not valid CSV ({error}); a quote inside a value is written ""') from None
        if cells is None:
            return
        # `cat a.csv b.csv` repeats the header, and a table copied from a chat ends with its code fence.
        if "".join(cells).strip() in ("", "```") or list(map(fold, cells)) == list(map(fold, header)):
            continue
        if "".join(cells[len(header) :]).strip():
            raise DataError(
                where,
                f"{len(cells)} values under {len(header)} columns; "
                f"a value that holds {dialect['delimiter']!r} needs quotes around it",
            )
        yield Row(where, dict(itertools.zip_longest(header, cells[: len(header)])))


def cut_point(text: str, limit: int) -> int:
    """Where to cut at or before `limit`: before a space between words, where tokenizers split anyway."""
    for pattern in (r"(?s).*\S(?= \S)", r"(?s).*\n(?=\S)"):
        if match := re.compile(pattern).match(text, limit // 2, limit):
            return match.end()
    return limit


def text_blocks(text: Text) -> Iterator[str]:
    """The whole file in consecutive blocks, less the blank lines at its start and end."""
    held = ""
    started = False
    while more := text.read(BLOCK_CHARACTERS):
        held += more
        if not started:
            held = re.sub(r"\A\s*\n", "", held)
        if len(held.rstrip()) > BLOCK_CHARACTERS or len(held) > MAX_ROW_CHARACTERS:
            end = cut_point(held, max(len(held.rstrip()) - 1, BLOCK_CHARACTERS))
            yield held[:end]
            held, started = held[end:], True
    if held.strip() or started:
        yield held.rstrip()
