"""A tracker whose library runs in a process of its own, which worker.py is.

These libraries print, prompt, raise signals, and wait for a server without end, even at exit. No setting
turns all of that off, but a process without a terminal can do none of it to training.

Each message is a line of JSON. The worker gets the start's arguments, then points, and last the status. It
answers with `[kind, value]`.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple

from tidemill import Error
from tidemill._cli.terminal import note, one_line, to_json, warn
from tidemill._cli.units import format_duration
from tidemill._finetune.trackers.tracker import Identity, Point, Status
from tidemill._storage.publish import naming, publishing

_START_SECONDS = 120.0  # Longer than W&B's own limit, whose error says more.
# A scheduler's kill follows its signal in seconds.
CLOSE_SECONDS: dict[Status, float] = {"finished": 60.0, "stopped": 10.0, "failed": 10.0}


class _Words(NamedTuple):
    title: str
    cure: str


_WORDS = {
    "wandb": _Words("W&B", "run `wandb login` and check the WANDB_ variables, or set WANDB_MODE=offline"),
    "mlflow": _Words("MLflow", "check MLFLOW_TRACKING_URI and the other MLFLOW_ variables, or unset them"),
}


class Relay:
    """`name` is that of the library, its flag and its extra. Only starting raises, and `add` never waits."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._title, self._cure = _WORDS[name]
        self._identities = folder / "trackers.json"
        self._output = folder / f"{name}.log"
        self._outbox: SimpleQueue[str | None] = SimpleQueue()
        self._answers: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self._worker: subprocess.Popen[bytes] | None = None
        self._running = False

    def start(self, resumed: int, settings: Mapping[str, Any]) -> None:
        self._known = self._read_identities().get(self._name, {})
        # A path need not be UTF-8, and both libraries refuse text that is not.
        text = json.dumps(json.loads(to_json(dict(settings))), ensure_ascii=False).encode(errors="replace")
        self._post([self._name, str(self._folder.absolute()), self._known, resumed, json.loads(text)])
        with naming(self._output), self._output.open("ab") as output:
            # Without -P, a folder named wandb or mlflow in the working directory could pass for the package.
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        for job, pipe in ((self._send, self._worker.stdin), (self._listen, self._worker.stdout)):
            threading.Thread(target=job, args=[pipe], daemon=True).start()

    def wait_until_started(self) -> None:
        kind, value = self._next_answer(_START_SECONDS)
        if kind == "missing":
            raise Error(f"--{self._name} needs its package ({value}): pip install 'tidemill[{self._name}]'")
        if kind != "started":
            anew = f". For a new {self._title} run, remove {self._identities}" if self._known else ""
            raise Error(f"cannot start {self._title}: {value}; {self._cure}{anew}")
        self._running = True
        identity, place = value
        if self._known and self._known.get("id") != identity["id"]:
            warn(f"the earlier steps are in the {self._title} run {self._known.get('id')}, not in this one")
        if identity != self._known:
            # The name of the draft is one that RunFolder.sweep removes.
            with publishing(self._identities, ".run.") as new:
                new.write_text(to_json(self._read_identities() | {self._name: identity}, indent=2) + "\n")
        note(f"{self._title}: {place}")

    def add(self, step: int, values: dict[str, float]) -> None:
        while self._running and not self._answers.empty():
            self._report(*self._answers.get())
        if self._running:
            self._post(Point(step, time.time(), values))

    def close(self, status: Status) -> None:
        if self._worker is None:
            return
        self._post(status)
        self._outbox.put(None)
        deadline = time.monotonic() + CLOSE_SECONDS[status]
        while self._running:
            self._report(*self._next_answer(deadline - time.monotonic()))
        # The worker has not been waited for, so its number is still its own.
        with suppress(ProcessLookupError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        self._worker.wait()
        self._worker = None

    def _report(self, kind: str, value: Any) -> None:
        if kind == "delayed":
            warn(f"cannot log to {self._title}: {value}. Training goes on, and the figures are sent later")
            return
        self._running = False
        if kind != "closed":
            warn(
                f"gave up on {self._title}: {value}. Its run may lack steps and the final status; "
                f"metrics.jsonl has every step, and {self._output} has the library's messages"
            )

    def _read_identities(self) -> dict[str, Identity]:
        with suppress(ValueError):
            found = json.loads(self._identities.read_bytes()) if self._identities.exists() else {}
            if isinstance(found, dict) and all(isinstance(each, dict) for each in found.values()):
                return found
        raise Error(f"{self._identities} is damaged; remove it, and {self._title} starts a new run")

    def _post(self, message: object) -> None:
        self._outbox.put(json.dumps(message))

    def _next_answer(self, seconds: float) -> tuple[str, Any]:
        try:
            return self._answers.get(timeout=max(seconds, 0))
        except Empty:
            return "failed", f"it did not answer within {format_duration(max(round(seconds), 1))}"

    def _send(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:  # `_listen` reports a worker that has died.
            while (text := self._outbox.get()) is not None:
                pipe.write(f"{text}\n".encode())
                pipe.flush()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for text in pipe:
                with suppress(ValueError, TypeError):  # Python's start-up hooks may print too.
                    kind, value = json.loads(text)
                    self._answers.put(
                        (kind, one_line(value).rstrip(".") if isinstance(value, str) else value)
                    )
        self._answers.put(("failed", "its process ended"))
