"""Streams the examples of data files, whatever their format."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from tidemill._finetune.data import rows, tables
from tidemill._finetune.data.cells import Cells
from tidemill._finetune.data.columns import Columns, Reading
from tidemill._finetune.data.examples import Document, Empty, Example
from tidemill._finetune.data.files import DataError, Text, open_source
from tidemill._finetune.data.findings import Findings, Place
from tidemill._finetune.data.leftovers import report_unused
from tidemill._finetune.data.preference_cells import PreferenceCells
from tidemill._finetune.data.preference_columns import NEEDED, PreferenceColumns
from tidemill._finetune.data.sources import Shards


def _documents(text: Text) -> Iterator[Document]:
    blocks = rows.text_blocks(text)
    block, starts = next(blocks, None), True
    while block is not None:
        following = next(blocks, None)
        yield Document(str(text.path), "plain text", block, starts, following is None, is_row=False)
        block, starts = following, False


def _from_rows(source: Iterator[rows.Row], named: Columns, findings: Findings) -> Iterator[Example]:
    find, chosen = lru_cache(64)(named.find), bool(named.names())
    for where, row, sparse in source:
        place = Place(where, findings, sparse)
        if isinstance(row, rows.Beside):
            report_unused(row.columns, [], place)
            continue
        if row is None or row == {}:
            continue
        if isinstance(row, str):
            row = {named.text or "text": row}
        elif isinstance(row, list):
            row = {named.messages or "messages": row}
            place.corrected()
        elif not isinstance(row, dict):
            raise DataError(where, f"a row should be an object with named columns, but is {str(row)[:60]}")
        columns = find(tuple(row))
        if columns is None:
            raise DataError(where, named.why_not(row))
        try:
            cells = PreferenceCells if isinstance(columns, PreferenceColumns) else Cells
            example = cells(row, columns, place).read(named=chosen)
        except RecursionError:
            raise DataError(where, "the row is nested too deeply") from None
        yield example


def _read_file(
    path: Path, reading: Reading, findings: Findings, on_progress: Callable[[int], None]
) -> Iterator[Example]:
    with open_source(path, reading.encoding) as source:
        format, named = reading.format or rows.format_of(source), reading.columns
        examples: Iterator[Example]
        if format in ("parquet", "arrow"):
            examples = _from_rows(tables.table_rows(source, named, format), named, findings)
        elif format == "text":
            if isinstance(named, PreferenceColumns):
                raise DataError(path, f"it is read as plain text, and {NEEDED}; give its --format")
            if named.names():
                raise DataError(path, "it is read as plain text, which has no columns; give its --format")
            examples = _documents(Text(source))
        else:
            read = rows.csv_rows if format == "csv" else rows.json_rows
            examples = _from_rows(read(Text(source), named), named, findings)
        for example in examples:
            on_progress(source.position())
            yield example


def read_examples(
    shards: Shards, reading: Reading, findings: Findings, on_progress: Callable[[int], None] = lambda _: None
) -> Iterator[Example]:
    """Raises if no shard has an example. `on_progress` gets the bytes read so far."""
    found, done = False, 0

    def advance(position: int) -> None:
        on_progress(done + position)

    for path in shards.files:
        for example in _read_file(path, reading, findings, advance):
            found = found or not isinstance(example, Empty)
            yield example
        done += path.stat().st_size
    if not found:
        reasons = findings.lines("error") or [
            "it is empty, or no row has text to learn from",
            *findings.lines("warning")[:1],
        ]
        raise DataError(shards.name, ": ".join(reasons))


def check_start(shards: Shards, reading: Reading) -> None:
    """Reads up to the first usable example, so that most mistakes show before a model is fetched."""
    next(example for example in read_examples(shards, reading, Findings()) if not isinstance(example, Empty))
