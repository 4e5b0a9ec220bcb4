"""`tidemill verify`: reads every byte, and names what is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import typer

from tidemill import _core
from tidemill._archive import members
from tidemill._cli import flags
from tidemill._cli.saved import Saved, find
from tidemill._cli.terminal import counting, print_json, printable
from tidemill._cli.units import format_size
from tidemill._core import CorruptionError, Error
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
        except Error as error:
            self.add(str(error), damage=isinstance(error, CorruptionError))


def check(saved: Saved) -> Verdict:
    """Goes on past damage, so that every damaged file and tensor is named."""
    verdict = Verdict(saved.path, saved.step)
    with verdict.noting_errors():
        reader = saved.open()
        verdict.step = reader.step
        readable = []
        for rank in range(reader.ranks):
            with verdict.noting_errors():
                verdict.stored_bytes += reader.file_bytes(rank)
                readable.append(rank)
        with counting(f"verifying {saved.path.rpartition('/')[2]}", verdict.stored_bytes) as advance:
            for rank in readable:
                with verdict.noting_errors():
                    for problem in _core.verify(reader, rank, advance):
                        verdict.add(problem, damage=True)
        if saved.is_file and tree.is_archive(reader.metadata(0)):
            members.parse(reader)
    return verdict


def verify(path: flags.SavedPath, json: flags.Json = False) -> None:
    """Read every byte of a file, a checkpoint or a folder of them. Exits with 1 if any is damaged."""
    verdicts = []
    for each in find(path):
        verdict = check(each)
        if verdict.problems and each.path not in (now.path for now in find(path)):
            continue  # A run that is still going has pruned it.
        verdicts.append(verdict)
        if not json:
            size = "" if verdict.problems else f" ({format_size(verdict.stored_bytes)})"
            print(f"{verdict.status}: {verdict.path}{size}", flush=True)
            for problem in verdict.problems:
                print(f"  {printable(problem)}")
    ok = bool(verdicts) and not any(verdict.problems for verdict in verdicts)
    if json:
        print_json({"ok": ok, "checked": [asdict(verdict) for verdict in verdicts]})
    if not ok:
        raise typer.Exit(1)
