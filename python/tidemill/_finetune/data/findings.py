"""What a run must say about its data: each thing once, with how many rows it concerns and the first."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tidemill._cli.units import plural

# Findings quote names from the data, of which there may be any number.
_MOST_WARNINGS = 50


class Finding(NamedTuple):
    """An error refuses the data, once all of it has been counted."""

    level: Literal["note", "warning", "error"]
    what: str
    cure: str = ""


_MORE = Finding("warning", "still more is left out")


@dataclass
class Findings:
    """`corrected` says that version 1 may have made other tokens of the same data."""

    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    corrected: bool = False

    def add(self, finding: Finding, where: str) -> None:
        if (
            finding.level != "error"
            and finding.what not in self.entries
            and len(self.entries) >= _MOST_WARNINGS
        ):
            finding = _MORE
        entry = self.entries.setdefault(finding.what, finding._asdict() | {"rows": 0, "first": where})
        entry["rows"] += 1

    def lines(self, level: str) -> list[str]:
        return [
            f"{entry['what']} ({plural(entry['rows'], 'row')}, the first at {entry['first']})"
            + (f"; {entry['cure']}" if entry["cure"] else "")
            for entry in self.entries.values()
            if entry["level"] == level
        ]


@dataclass
class Place:
    """One row, for those who read a part of it. A `sparse` one has nulls for the keys of other rows."""

    where: str
    findings: Findings = field(default_factory=Findings)
    sparse: bool = False
    _said: set[Finding] = field(default_factory=set)

    def say(self, finding: Finding) -> None:
        if finding not in self._said:
            self._said.add(finding)
            self.findings.add(finding, self.where)

    def corrected(self) -> None:
        self.findings.corrected = True
