"""Where a run's figures go: metrics.jsonl, and TensorBoard if asked."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tidemill._cli.terminal import to_json
from tidemill._storage.publish import naming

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


class _Log:
    """A file that grows by whole records, even when the disk fills up."""

    def __init__(self, path: Path, length: int) -> None:
        self._path, self._length = path, length
        with naming(path):
            self._file = path.open("ab", buffering=0)
            self._file.truncate(length)

    def write(self, record: bytes) -> None:
        with naming(self._path):
            try:
                done = 0
                while done < len(record):
                    done += self._file.write(record[done:])
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._length)
                raise
        self._length += len(record)

    def sync(self) -> None:
        with naming(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with naming(self._path):
            self._file.close()


class _Plots:
    """TensorBoard's own writer has a thread, which dies with a traceback on a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter(_Log(folder / name, 0))
        self._add(0, file_version="brain.Event:2")
        self._add(first_step, session_log={"status": "START"})  # Hides older events from this step on.

    def _add(self, step: int, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())

    def add(self, step: int, values: dict[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def close(self) -> None:
        self._records.close()


class Metrics:
    """Forgets every step after `resumed`, since those will be taken again."""

    def __init__(self, path: Path, resumed: int, tensorboard: Path | None) -> None:
        self._log = _Log(path, scan(path, resumed)[0])
        self._plots = _Plots(tensorboard, resumed + 1) if tensorboard else None

    def add_step(self, line: dict[str, Any]) -> None:
        self._log.write(to_json(line).encode() + b"\n")
        self._plot(line["step"], {tag: line[name] for name, tag in _PLOTS.items() if name in line})
        self._plot(line["step"], {f"step_seconds/{name}": took for name, took in line["timings"].items()})

    def add_checkpoint(self, step: int, figures: dict[str, float]) -> None:
        self._plot(step, {f"checkpoint/{name}": value for name, value in figures.items()})

    def _plot(self, step: int, values: dict[str, float]) -> None:
        if self._plots:
            self._plots.add(step, values)

    def sync(self) -> None:
        """Comes before a save: no checkpoint may outlive the lines of its steps."""
        self._log.sync()

    def close(self) -> None:
        self._log.close()
        if self._plots:
            self._plots.close()
