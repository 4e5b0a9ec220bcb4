"""What the commands print. Results go to standard output; notes and progress go to standard error.

All of it passes through this module and has its control characters escaped, because a name in it may come
from somebody else's file.
"""

import json
import logging
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from tidemill._cli.units import format_duration
from tidemill._storage.publish import naming

STANDARD_OUTPUT = "standard output"
_SECONDS_BETWEEN_LINES = 5.0
_silence = threading.Event()


def printable(text: str) -> str:
    """Escapes control characters, newlines among them, marks of writing direction, and undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(*lines: str) -> None:
    """Prints results. Each argument is one line, whatever it holds."""
    if _silence.is_set():
        return
    with naming(STANDARD_OUTPUT):
        print("\n".join(map(printable, lines)), flush=True)


def note(message: str) -> None:
    if _silence.is_set():
        return
    # Ctrl-C also ends the `tee` that a run is piped into, and that must not keep the run from saving.
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


@contextmanager
def silenced() -> Iterator[None]:
    """For a rank that would only repeat what rank 0 prints. An error is printed after it has left this."""
    _silence.set()
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        _silence.clear()


def one_line(message: object) -> str:
    return " ".join(line.strip(" \t\r") for line in str(message).split("\n") if line.strip(" \t\r"))


@contextmanager
def escaping_libraries() -> Iterator[None]:
    """Covers the warnings and the log messages of other packages, which quote paths too."""
    make_record = logging.getLogRecordFactory()

    def make_escaped(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*arguments, **named)
        with suppress(TypeError, ValueError):  # A wrong format is for logging to report.
            record.msg, record.args = "\n".join(map(printable, record.getMessage().split("\n"))), ()
        return record

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(one_line(message))
        logging.setLogRecordFactory(make_escaped)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null, and paths become strings."""
    return json.dumps(_finite(value), indent=indent, default=str)


def print_json(value: object) -> None:
    say(*to_json(value, indent=2).split("\n"))


def print_table(rows: Iterable[Sequence[str]], *, align: str) -> None:
    """Prints columns. `align` has a `<` or a `>` for each."""
    rows = [[*map(printable, row), *[""] * (len(align) - len(row))] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        say("  ".join(cells).rstrip())


class Update(Protocol):
    def __call__(self, done: float, detail: str = "", more: str = "") -> None: ...


@contextmanager
def progress(title: str, total: float, *, start: float = 0) -> Iterator[Update]:
    """Yields an `Update`. A terminal gets a bar, with `more` below it, and a log a line every few seconds."""
    began = time.monotonic()
    draws = sys.stderr.isatty() and not _silence.is_set()
    with (_bar if draws else _lines)(printable(title), total, start) as show:

        def update(done: float, detail: str = "", more: str = "") -> None:
            parts = [detail or f"{done / max(total, 1):.0%}"]
            if start < done < total:
                left = (time.monotonic() - began) * (total - done) / (done - start)
                parts.append(f"{format_duration(math.ceil(left))} left")
            show(done, printable("  ".join(parts)), printable(more))

        yield update


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """`progress` for work that reports the bytes done since its last report."""
    done = 0
    with progress(title, total) as update:

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            update(done)

        yield advance


@contextmanager
def _lines(title: str, total: float, start: float) -> Iterator[Callable[[float, str, str], None]]:
    last = time.monotonic()

    def show(done: float, text: str, more: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            note(f"{title}: {text}  {more}".rstrip())

    yield show


@contextmanager
def _bar(title: str, total: float, start: float) -> Iterator[Callable[[float, str, str], None]]:
    from rich.console import Console, RenderableType
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.text import Text

    class Bar(Progress):
        def get_renderables(self) -> Iterator[RenderableType]:
            yield from super().get_renderables()
            yield from (Text(task.fields["more"]) for task in self.tasks if task.fields["more"])

    # Without markup=False a file name with brackets would be read as a style.
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[text]}", markup=False),
    )
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with Bar(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=int(start), text="", more="")
        yield lambda done, text, more: bar.update(task, completed=done, text=text, more=more)
