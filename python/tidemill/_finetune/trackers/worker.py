"""The process in which a tracker's library runs. relay.py starts it, and describes the messages."""

import json
import os
import pkgutil
import re
import signal
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from tidemill._finetune.trackers.relay import CLOSE_SECONDS
from tidemill._finetune.trackers.tracker import Point, Service, Status

_SERVICES = {"wandb": "wandb_run:WandbRun", "mlflow": "mlflow_run:MlflowRun"}
_POINTS_AT_ONCE = 50  # One request to MLflow takes at most 1,000 values.
_SECONDS_BETWEEN_SENDS = 1.0
_MOST_CHARACTERS = 300


def _without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


class _Inbox:
    """Reads on a thread, so that it notices the end of training even while the library hangs."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.points: deque[Point] = deque()
        self.status: Status = "failed"  # Unless training lives to say otherwise.
        self.ended = threading.Event()
        threading.Thread(target=self._read, args=[pipe], daemon=True).start()

    def _read(self, pipe: IO[bytes]) -> None:
        for text in pipe:
            if not text.endswith(b"\n"):
                break
            if isinstance(message := json.loads(text), str):
                self.status = message  # type: ignore[assignment]
            else:
                self.points.append(Point(*message))
        self.ended.set()
        # If training was killed, nobody else will end this process.
        signal.alarm(int(CLOSE_SECONDS[self.status]) + 1)


class _Answers:
    """Takes over standard output, and sends what the library prints there to standard error."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        os.dup2(2, 1)

    def send(self, kind: str, value: object = None) -> None:
        with suppress(BrokenPipeError):  # Training was killed, and its last points are still worth sending.
            os.write(self._pipe, json.dumps([kind, value]).encode() + b"\n")

    def send_error(self, kind: str, error: Exception) -> None:
        with suppress(OSError):  # The disk may be full.
            sys.stderr.write(_without_passwords("".join(traceback.format_exception(error))))
        self.send(kind, _without_passwords(str(error) or type(error).__name__)[:_MOST_CHARACTERS])


def _forward(inbox: _Inbox, service: Service, answers: _Answers) -> None:
    """Keeps what cannot be sent for the next try, and warns once for each outage."""
    failing = last = False
    while not last:
        last = inbox.ended.wait(_SECONDS_BETWEEN_SENDS)
        try:
            while count := min(len(inbox.points), _POINTS_AT_ONCE):
                service.log([inbox.points[index] for index in range(count)])
                for _ in range(count):
                    inbox.points.popleft()
                failing = False
        except Exception as error:
            if last:
                raise
            if not failing:
                answers.send_error("delayed", error)
            failing = True


def main() -> None:
    # A scheduler signals every process of a job, and training then still has a step and a status to report.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    answers = _Answers()
    name, folder, known, resumed, settings = json.loads(sys.stdin.buffer.readline())
    inbox = _Inbox(sys.stdin.buffer)
    try:
        try:
            kind: type[Service] = pkgutil.resolve_name(f"{__package__}.{_SERVICES[name]}")
        except ImportError as error:
            answers.send_error("missing", error)
            return
        service = kind(Path(folder), known, resumed, settings)
        answers.send("started", [service.identity, _without_passwords(service.place)])
        _forward(inbox, service, answers)
        service.finish(inbox.status)
        answers.send("closed")
    except Exception as error:
        answers.send_error("failed", error)


if __name__ == "__main__":
    try:
        main()
    finally:
        # MLflow's exit handler would mark an open run as finished.
        os._exit(0)
