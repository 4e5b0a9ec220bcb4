"""Kinds of flag that several commands take."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import typer

from tidemill._cli import units
from tidemill._cli.terminal import print_table, say

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")]
SavedPath = Annotated[
    str, typer.Argument(metavar="PATH", help="A file, a checkpoint, a folder of them, or the URL of one.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=256, metavar="N", help="[default: the cores, up to 9]")
]
# Click's UsageError, which exits 2. Typer does not export it, and newer versions carry their own Click.
UsageError: Any = typer.BadParameter.__base__


def default(text: str) -> Any:
    """A default as a user would type it, for a flag that is `parsed`."""
    return text


def parsed(parse: Callable[[str], object], metavar: str, help: str) -> Any:
    """A flag whose text, or default, goes through `parse`, which raises ValueError with the reason."""

    def parser(text: object) -> object:
        try:
            return parse(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(parser=parser, metavar=metavar, help=help)


size = partial(parsed, units.parse_size, "SIZE")
speed = partial(parsed, units.parse_speed, "SPEED")
duration = partial(parsed, units.parse_duration, "TIME")


def count(help: str, *, at_least: int = 1) -> Any:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and at_least <= int(text) < 2**32):
            raise ValueError(f"expected a whole number from {at_least} to {2**32 - 1}, found {text!r}")
        return int(text)

    return parsed(parse, "N", help)


def number(help: str, *, zero: bool = False, below: float = math.inf) -> Any:
    """A finite number above zero, or from zero with `zero`."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (0 < value < below or (zero and value == 0)):
            limit = f" and below {below:g}" if below < math.inf else ""
            raise ValueError(f"expected a number {'from' if zero else 'above'} 0{limit}, found {text!r}")
        return value

    return parsed(parse, "X", help)


def print_assumptions(values: Iterable[tuple[str, str]]) -> None:
    say("", "Assumptions")
    print_table(((f"  --{name.replace('_', '-')}", value) for name, value in values), align="<<")


@contextmanager
def arithmetic() -> Iterator[None]:
    """Decorates a command that calculates with whatever numbers it is given."""
    try:
        yield
    except (OverflowError, ZeroDivisionError):
        raise UsageError("one of the numbers is too large or too small to calculate with") from None


def choice(help: str, *choices: str, aliases: dict[str, str] | None = None) -> Any:
    def parse(text: str) -> str:
        word = text.strip().lower()
        word = (aliases or {}).get(word, word)
        if word not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, found {text!r}")
        return word

    return parsed(parse, "|".join(choices), help)
