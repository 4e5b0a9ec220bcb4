"""Streams the rows of Parquet and Arrow files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from tidemill._finetune.data.columns import Columns, matters
from tidemill._finetune.data.files import DataError, Source
from tidemill._finetune.data.media import may_hold_media
from tidemill._finetune.data.rows import Row

_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
# Stands for a value that is not decoded.
_OPAQUE = b"."


def _wanted(schema: Any, named: Columns, source: Source) -> tuple[list[str], list[str]]:
    """The columns to decode, and those of bytes and times, of which only the name is needed."""
    columns = named.find(schema.names)
    if not columns:
        raise DataError(source.path, named.why_not(schema.names))
    decoded, opaque = [], []
    for column in schema:
        kind = str(column.type)
        if may_hold_media(column.name) or "bytes: binary" in kind or "sampling_rate" in kind:
            decoded.append(column.name)  # Only the rows that have a value are refused.
        elif column.name not in columns.names() and ("binary" in kind or "timestamp" in kind):
            opaque.append(column.name)
        elif column.name in columns.names() or matters(column.name) or "string" in kind or "json" in kind:
            decoded.append(column.name)
    return list(dict.fromkeys(decoded)), opaque


def _parquet_batches(stream: IO[bytes], named: Columns, source: Source) -> Iterator[tuple[Any, list[str]]]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    decoded, opaque = _wanted(file.schema_arrow, named, source)
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
        yield from ((batch, opaque) for batch in file.iter_batches(rows, [index], decoded, use_threads=False))


def _arrow_batches(stream: IO[bytes], named: Columns, source: Source) -> Iterator[tuple[Any, list[str]]]:
    import pyarrow.ipc

    if source.head.startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(stream)
    decoded, opaque = _wanted(reader.schema, named, source)
    for batch in batches:
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * len(batch) // max(batch.nbytes, 1))
        yield from ((batch.select(decoded).slice(at, rows), opaque) for at in range(0, len(batch), rows))


def _decoded(batch: Any, opaque: list[str], named: Columns, source: Source) -> Iterator[dict[str, Any]]:
    columns = {name: [_OPAQUE] * len(batch) for name in opaque}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = column.to_pylist()
        except (ValueError, OverflowError) as error:
            if name in (named.find(batch.schema.names) or named).names():
                raise DataError(source.path, f"cannot read the column {name!r}: {error}") from None
            columns[name] = [_OPAQUE] * len(batch)
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def table_rows(source: Source, named: Columns, format: str) -> Iterator[Row]:
    import pyarrow

    with ExitStack() as stack:
        stream = source.raw
        if source.compressed:  # These formats are read from their end, where a decompressor cannot seek.
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source.stream, stream)
        stream.seek(0)
        number = 0
        try:
            for batch, opaque in (_parquet_batches if format == "parquet" else _arrow_batches)(
                stream, named, source
            ):
                for row in _decoded(batch, opaque, named, source):
                    number += 1
                    yield Row(f"{source.path}, row {number}", row, sparse=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise DataError(source.path, f"cannot read it as {format.title()}: {error}") from None
