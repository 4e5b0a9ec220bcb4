"""A run in Weights & Biases. Only the worker's process imports this."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import wandb

from tidemill._finetune.trackers.tracker import Identity, Point, Status

# W&B itself gives 255 to a run that Ctrl-C stopped.
_EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}


class WandbRun:
    def __init__(self, folder: Path, known: Identity, resumed: int, settings: dict[str, Any]) -> None:
        self._folder, self._resumed, self._settings = folder, resumed, settings
        self.identity = known
        self._reopened = False
        self._open()

    def _open(self) -> None:
        # The WANDB_ variables and the files of `wandb init`. An argument of `init` would override them.
        chosen, known = wandb.setup().settings, self.identity
        self._run = run = wandb.init(
            id=chosen.run_id or known.get("id"),
            entity=chosen.entity or known.get("entity") or None,
            project=chosen.project or known.get("project") or "tidemill",
            name=chosen.run_name or (None if known else self._folder.name),
            dir=os.environ.get("WANDB_DIR") or self._folder,
            resume="allow",
            # This process prints nothing of interest, and its code is not the user's.
            settings=wandb.Settings(console="off", save_code=False),
        )
        run.config.update(self._settings, allow_val_change=True)
        # W&B drops a row whose own step is not the highest so far, so ours is a value like any other.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        run.summary.update({"status": "running", "resumed_from": self._resumed})
        if run.disabled:
            self.identity, self.place = known or {"id": run.id}, "nothing is logged, since it is disabled"
            return
        self.identity = {"id": run.id, "entity": run.entity or "", "project": run.project}
        self.place = f"offline, in {Path(run.dir).parent}" if run.offline else run.url

    def _surviving_sigterm(self, action: Callable[[], None]) -> None:
        """W&B has a process of its own, which quits when a scheduler signals every process of the job."""
        try:
            action()
        except Exception:
            if self._reopened:
                raise
            self._reopened = True
            with suppress(Exception, SystemExit):  # It exits with the code of that process.
                wandb.teardown(_EXIT_CODES["stopped"])
            self._open()
            action()

    def log(self, points: list[Point]) -> None:
        for point in points:
            self._surviving_sigterm(partial(self._log, point))

    def _log(self, point: Point) -> None:
        self._run.log({"step": point.step} | point.values)

    def finish(self, status: Status) -> None:
        self._surviving_sigterm(lambda: self._run.summary.update({"status": status}))
        self._run.finish(exit_code=_EXIT_CODES[status])
        wandb.teardown()
