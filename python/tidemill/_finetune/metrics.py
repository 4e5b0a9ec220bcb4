"""Where a run's figures go: metrics.jsonl, and the trackers that were asked for."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tidemill._cli.terminal import to_json
from tidemill._finetune.append_log import AppendLog
from tidemill._finetune.trackers.relay import Relay
from tidemill._finetune.trackers.tensorboard import TensorBoard
from tidemill._finetune.trackers.tracker import Status, Tracker

_PLOTS = {
    "loss": "loss/train",
    "eval_loss": "loss/eval",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "tokens_per_second": "throughput/tokens_per_second",
}


def whole_lines(texts: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Passes over what a kill or a power cut has left of a line."""
    for text in texts:
        try:
            line = json.loads(text)
            if not (isinstance(line["step"], int) and text.endswith(b"\n")):
                continue
        except (ValueError, KeyError, TypeError):
            continue
        yield line


def scan(path: Path, step: int) -> tuple[int, dict[str, Any]]:
    """The length of the file up to the end of that step's line, and the last line within it."""
    length, last = 0, {}
    if path.exists():
        with path.open("rb") as file:
            for line in whole_lines(file):
                if line["step"] <= step:
                    length, last = file.tell(), line
    return length, last


def best_line(path: Path, after: int, step: int, among: Container[int] | None = None) -> dict[str, Any]:
    """Of the steps past `after` and up to `step`, the first with the lowest held-out loss. Empty if none."""
    if not path.exists():
        return {}
    with path.open("rb") as file:
        lines = (line for line in whole_lines(file) if after < line["step"] <= step)
        lines = (line for line in lines if among is None or line["step"] in among)
        evaluated = (line for line in lines if line.get("eval_loss") is not None)
        return min(evaluated, key=lambda line: line["eval_loss"], default={})


class Metrics:
    """Forgets every step after `resumed`, since those will be taken again. W&B and MLflow cannot forget.

    `settings` are the run's flags, for W&B and MLflow to show. `close` gives them `status`, so set that once
    the run has finished or stopped: a run that an exception ends has then failed. `extra` names the
    objective's own figures.
    """

    def __init__(
        self,
        path: Path,
        resumed: int,
        tensorboard: Path | None,
        *,
        wandb: bool = False,
        mlflow: bool = False,
        settings: Mapping[str, Any] | None = None,
        extra: Iterable[str] = (),
    ) -> None:
        self._tags = _PLOTS | {key: f"objective/{key}" for name in extra for key in (name, f"eval_{name}")}
        self.status: Status = "failed"
        self._trackers: list[Tracker] = []
        with ExitStack() as self._opened:
            # These come first, so that no line is forgotten if one cannot start.
            relays = [Relay(name, path.parent) for name, on in (("wandb", wandb), ("mlflow", mlflow)) if on]
            for relay in relays:
                self._keep(relay)
                relay.start(resumed, settings or {})
            for relay in relays:
                relay.wait_until_started()
            self._log = AppendLog(path, scan(path, resumed)[0])
            self._opened.callback(self._log.close)
            if tensorboard:
                self._keep(TensorBoard(tensorboard, resumed + 1))
            self._opened = self._opened.pop_all()

    def _keep(self, tracker: Tracker) -> None:
        self._trackers.append(tracker)
        self._opened.callback(lambda: tracker.close(self.status))

    def add_step(self, line: dict[str, Any]) -> None:
        self._log.write(to_json(line).encode() + b"\n")
        timings = {f"step_seconds/{name}": took for name, took in line["timings"].items()}
        figures = {tag: line[name] for name, tag in self._tags.items() if name in line}
        self._plot(line["step"], figures | timings)

    def add_checkpoint(self, step: int, figures: dict[str, float]) -> None:
        self._plot(step, {f"checkpoint/{name}": value for name, value in figures.items()})

    def _plot(self, step: int, values: dict[str, float]) -> None:
        for tracker in self._trackers:
            tracker.add(step, values)

    def sync(self) -> None:
        """Comes before a save: no checkpoint may outlive the lines of its steps."""
        self._log.sync()

    def close(self) -> None:
        self._opened.close()
