"""`tidemill verify`: reads every byte, and names what is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import typer

from tidemill import _core
from tidemill._archive import members
from tidemill._cli import flags
from tidemill._cli.saved import Saved, find, visit
from tidemill._cli.terminal import counting, print_json, say
from tidemill._cli.units import format_size
from tidemill._core import CorruptionError, Error, Gone
from tidemill._state import tree


@dataclass
class Verdict:
    path: str
    step: int | None
    status: str = "ok"  # Or "damaged"; or "unreadable" for an I/O error or a newer format: no proof.
    stored_bytes: int = 0
    problems: list[str] = field(default_factory=list)

    def add(self, problem: str, *, damage: bool) -> None:
        self.status = "damaged" if damage or self.status == "damaged" else "unreadable"
        self.problems.append(problem)

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Gone:
            raise
        except Error as error:
            self.add(str(error), damage=isinstance(error, CorruptionError))


def check(saved: Saved) -> Verdict:
    """Goes on past damage, so that every damaged file and tensor is named."""
    unopened = Verdict(saved.path, saved.step)
    with unopened.noting_errors():
        return saved.read(_check)
    return unopened


def _check(reader: _core.Reader) -> Verdict:
    verdict = Verdict(reader.path, reader.step)
    readable = []
    for rank in range(reader.ranks):
        with verdict.noting_errors():
            verdict.stored_bytes += reader.file_bytes(rank)
            readable.append(rank)
    with counting(f"verifying {reader.path.rpartition('/')[2]}", verdict.stored_bytes) as advance:
        for rank in readable:
            with verdict.noting_errors():
                for problem in _core.verify(reader, rank, advance):
                    verdict.add(problem, damage=True)
    with verdict.noting_errors():
        if reader.step is None and tree.is_archive(reader.metadata(0)):
            members.parse(reader)
        if verdict.problems:
            reader.expect_unchanged()
    return verdict


def verify(path: flags.SavedPath, json: flags.Json = False) -> None:
    """Read every byte of a file, a checkpoint or a folder of them. Exits with 1 if any is damaged."""
    verdicts = []
    for verdict in visit(find(path), check):
        verdicts.append(verdict)
        if not json:
            size = "" if verdict.problems else f" ({format_size(verdict.stored_bytes)})"
            say(f"{verdict.status}: {verdict.path}{size}", *(f"  {each}" for each in verdict.problems))
    ok = not any(verdict.problems for verdict in verdicts)
    if json:
        print_json({"ok": ok, "checked": [asdict(verdict) for verdict in verdicts]})
    if not ok:
        raise typer.Exit(1)
