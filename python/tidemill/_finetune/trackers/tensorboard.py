"""Curves as TensorBoard's event files."""

import os
import socket
import time
from pathlib import Path

from tidemill._finetune.append_log import AppendLog
from tidemill._finetune.trackers.tracker import Status


class TensorBoard:
    """TensorBoard's own writer has a thread, which dies with a traceback on a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter(AppendLog(folder / name, 0))
        self._add(0, file_version="brain.Event:2")
        self._add(first_step, session_log={"status": "START"})  # Hides older events from this step on.

    def _add(self, step: int, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())

    def add(self, step: int, values: dict[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def close(self, status: Status) -> None:
        self._records.close()
