"""What a run asks of a tracker, and what the worker's process asks of a tracker's library."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

Status = Literal["finished", "stopped", "failed"]
# What finds the same run again, such as its id.
Identity = dict[str, str]


class Tracker(Protocol):
    """Steps come in any order: a checkpoint's figures are late, and a resumed run takes steps again."""

    def add(self, step: int, values: dict[str, float]) -> None: ...
    def close(self, status: Status) -> None: ...


class Point(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Service(Protocol):
    """One run in W&B or MLflow. Any call may raise, hang or print. `log` is tried again if it raises."""

    identity: Identity
    place: str  # Where people find the run.

    def __init__(self, folder: Path, known: Identity, resumed: int, settings: dict[str, Any]) -> None: ...
    def log(self, points: list[Point]) -> None: ...
    def finish(self, status: Status) -> None: ...
