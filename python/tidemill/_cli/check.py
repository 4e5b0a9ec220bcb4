"""Reads every byte of a file or a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tidemill import _core
from tidemill._archive import members
from tidemill._cli.saved import Saved
from tidemill._cli.terminal import counting
from tidemill._core import CorruptionError, Error
from tidemill._state import tree


@dataclass
class Verdict:
    path: str
    step: int | None
    status: str = (
        "ok"  # Or "damaged"; or "unreadable" for an I/O error or a newer format, which prove nothing.
    )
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
