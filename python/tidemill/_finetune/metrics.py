"""Where a run's figures go: metrics.jsonl, and TensorBoard if asked."""

import json
import os
from pathlib import Path
from typing import Any

from tidemill._cli.terminal import to_json

_PLOTS = {
    "loss": "loss/train",
    "eval_loss": "loss/eval",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "tokens_per_second": "throughput/tokens_per_second",
}


def scan(path: Path, step: int) -> tuple[int, dict[str, Any]]:
    """The length of the file up to the end of that step's line, and the last line within it."""
    length, last = 0, {}
    if path.exists():
        with path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                    if line["step"] <= step and text.endswith(b"\n"):
                        length, last = file.tell(), line
                except (ValueError, KeyError, TypeError):
                    continue
    return length, last


class Metrics:
    """Forgets every step after `resumed`, since those will be taken again."""

    def __init__(self, path: Path, resumed: int, tensorboard: Path | None) -> None:
        self._file = path.open("ab")
        self._file.truncate(scan(path, resumed)[0])
        self._plots = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._plots = SummaryWriter(str(tensorboard), purge_step=resumed + 1, flush_secs=10)

    def add_step(self, line: dict[str, Any]) -> None:
        self._file.write(to_json(line).encode() + b"\n")
        self._file.flush()
        self._plot(line["step"], {tag: line[name] for name, tag in _PLOTS.items() if name in line})
        self._plot(line["step"], {f"step_seconds/{name}": time for name, time in line["timings"].items()})

    def add_checkpoint(self, step: int, figures: dict[str, float]) -> None:
        self._plot(step, {f"checkpoint/{name}": value for name, value in figures.items()})

    def _plot(self, step: int, values: dict[str, float]) -> None:
        if self._plots:
            for tag, value in values.items():
                self._plots.add_scalar(tag, value, step)

    def sync(self) -> None:
        """Comes before a save: no checkpoint may outlive the lines of its steps."""
        os.fsync(self._file.fileno())
        if self._plots:
            self._plots.flush()

    def close(self) -> None:
        self._file.close()
        if self._plots:
            self._plots.close()
