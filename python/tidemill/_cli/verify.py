"""`tidemill verify`: reads every byte, and names what is damaged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Annotated

import typer

from tidemill import _core
from tidemill._archive import checking
from tidemill._cli import flags
from tidemill._cli.saved import Saved, find, visit
from tidemill._cli.terminal import counting, print_json, say
from tidemill._cli.units import format_size, plural
from tidemill._core import CorruptionError, Error, Gone
from tidemill._state.reader import sizes

_PIN = "base-of-"  # In a base's folder, before the name of a checkpoint that may need it.


@dataclass
class Verdict:
    path: str
    step: int | None
    status: str = "ok"  # Or "damaged"; or "unreadable" for an I/O error or a newer format: no proof.
    stored_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    base: str | None = None  # Where the model was that an archive is stored against.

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


def check(saved: Saved, base: str | None = None) -> Verdict:
    """Goes on past damage, so that every damaged file and tensor is named."""
    unopened = Verdict(saved.path, saved.step)
    with unopened.noting_errors():
        return saved.read(partial(_check, base=base))
    return unopened


def _check(reader: _core.Reader, base: str | None) -> Verdict:
    verdict = Verdict(reader.path, reader.step)
    record = None
    with verdict.noting_errors():
        record = checking.base_record(reader)
    readable = []
    for rank in range(reader.ranks):
        with verdict.noting_errors():
            verdict.stored_bytes += reader.file_bytes(rank)
            readable.append(rank)
    total = sizes(reader)[0] if record else verdict.stored_bytes
    with counting(f"verifying {reader.path.rpartition('/')[2]}", total) as advance:
        for rank in readable:
            with verdict.noting_errors():
                if record:
                    verdict.base = record.path
                    problems = checking.damage(reader, record, base, advance)
                else:
                    problems = _core.verify(reader, rank, advance)
                for problem in problems:
                    verdict.add(problem, damage=True)
    with verdict.noting_errors():
        if verdict.problems:
            reader.expect_unchanged()
    return verdict


def _causes(verdict: Verdict) -> Iterator[str]:
    """The damaged or missing files that its problems name. A missing base is named by its folder."""
    parent = verdict.path.rpartition("/")[0]
    file = re.escape(parent) + r"/(?:[^/]+/\.\./)?[^/]+/(?:manifest|rank-\d+(?:\.[0-9a-f]{16})?)\.tide"
    for problem in verdict.problems if verdict.status == "damaged" else ():
        if missing := re.search(r"it needs the checkpoint (\S+), which is not in", problem):
            yield f"{parent}/{missing[1]}"
        else:
            yield next(iter(re.findall(file, problem)), verdict.path)


def _dependents(saved: Saved) -> Iterator[Verdict]:
    """Checks those beside one checkpoint that may need it, directly or through others."""
    parent, paths = saved.path.rpartition("/")[0], [saved.path]
    for base in paths:
        for name in saved.storage.names(base):
            path = f"{parent}/{name.removeprefix(_PIN)}"
            if name.startswith(_PIN) and path not in paths and saved.storage.is_checkpoint(path):
                paths.append(path)
                with suppress(Gone):
                    yield check(Saved(saved.storage, path, is_file=False))


def _losses(verdicts: list[Verdict], found: list[Saved]) -> dict[str, list[str]]:
    """The checkpoints that each damaged or missing file takes with it."""
    lost: dict[str, list[str]] = {}
    for verdict in verdicts:
        for cause in dict.fromkeys(_causes(verdict)):
            lost.setdefault(cause, []).append(verdict.path)
    if lost and found[0].folder is None and not found[0].is_file:
        for verdict in _dependents(found[0]):
            for cause in lost.keys() & _causes(verdict):
                lost[cause].append(verdict.path)
    return lost


def verify(
    path: flags.SavedPath,
    json: flags.Json = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For an archive from pack --base: check its base too.")
    ] = None,
) -> None:
    """Read every byte of a file, a checkpoint or a folder of them. Exits with 1 if any is damaged."""
    found, verdicts = find(path), []
    for verdict in visit(found, partial(check, base=base)):
        verdicts.append(verdict)
        if not json:
            size = "" if verdict.problems else f" ({format_size(verdict.stored_bytes)})"
            say(f"{verdict.status}: {verdict.path}{size}", *(f"  {each}" for each in verdict.problems))
            if verdict.base and base is None:
                say(f"  needs its base, which was in {verdict.base}; --base checks that too")
    ok = not any(verdict.problems for verdict in verdicts)
    lost = _losses(verdicts, found)
    if json:
        damage = [{"path": cause, "checkpoints": paths} for cause, paths in lost.items()]
        print_json({"ok": ok, "checked": [asdict(verdict) for verdict in verdicts], "damage": damage})
    else:
        for cause, paths in lost.items():
            # A file that costs only its own checkpoint has been named above.
            if any(not f"{cause}/".startswith(f"{each}/") for each in paths):
                say(f"{cause} takes {plural(len(paths), 'checkpoint')} with it:", *(f"  {p}" for p in paths))
    if not ok:
        raise typer.Exit(1)
