"""Which of a run's checkpoints stay, and in what form: --keep-best, --keep-weights and --differences."""

import bisect
import math
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tidemill import Error, _core
from tidemill._checkpoint.checkpointer import Checkpointer
from tidemill._checkpoint.handle import SaveHandle
from tidemill._cli.terminal import note, warn
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.metrics import best_line
from tidemill._finetune.options import KEEPING, Options
from tidemill._state.reader import Form, form_of


def inherit(options: Options, folder: RunFolder) -> Options:
    """Fills in the flags that were left out from the last command, so that what they kept is not deleted."""
    before = folder.flags() or _recorded(folder, options.mirror)
    if before.get("mirror") and not options.mirror:
        warn(f"the run had --mirror {before['mirror']}, which is not used unless you give that flag again")
    taken = {name: before[name] for name in KEEPING if getattr(options, name) is None and before.get(name)}
    for name, value in taken.items():
        flag = name.replace("_", "-")
        on, off = (flag, f"no-{flag}") if value is True else (f"{flag} {value}", f"{flag} 0")
        note(f"note: the run goes on with --{on}; --{off} turns that off")
    return replace(options, **taken)


def _recorded(folder: RunFolder, mirror: str | None) -> dict[str, Any]:
    """For checkpoints that were copied without their run.json, or that only the mirror has."""
    if not mirror and not folder.has_checkpoint():
        return {}
    # The resume reads the same record, and warns of damage then.
    with (
        Checkpointer(folder.checkpoints, mirror=mirror) as checkpointer,
        warnings.catch_warnings(action="ignore"),
    ):
        run = (checkpointer.load(only=["run"]) or {}).get("run")
    return dict(run.get("keeping", {})) if isinstance(run, dict) else {}


class RunCheckpointer(Checkpointer):
    """Ranks checkpoints by held-out loss, among those that were evaluated on today's held-out data."""

    def __init__(self, folder: RunFolder, options: Options, staging_bytes: int, **of_ranks: Any) -> None:
        super().__init__(
            folder.checkpoints,
            keep=options.keep,
            keep_best=options.keep_best,
            keep_weights=options.keep_weights,
            differences=bool(options.differences),
            staging_bytes=staging_bytes,
            mirror=options.mirror,
            **of_ranks,
        )
        self._wanted = options.keep_best or 0
        self._best: list[float] = []  # Lowest first.
        self._stale: list[float] = []  # Losses on other held-out data.
        self._unranked: dict[str, Any] = {}  # The best line of those saved without --keep-best.
        self._metrics = folder.metrics

    def lock_folder(self) -> None:
        """Unlike `lock`, it sends nothing to the mirror, since the run may yet roll back."""
        self._lock()

    def check_mirror_allows_rolling_back(self) -> None:
        """The next machine would resume from the later steps there, and --keep-best would rank them."""
        if self._mirror and not self._mirror.is_empty():
            raise Error(
                f"--from-step begins a new course, and the mirror {self._mirror.location.path} holds the old "
                "one; give an empty --mirror. To go back to a step that only this one has, first copy its "
                f"checkpoints into {self._location.path}"
            )

    def is_local(self, form: Form) -> bool:
        return form.path.startswith(f"{self._location.path}/")

    def forms(self) -> dict[int, Form]:
        """By step, of the checkpoints whose manifests can be read and that are not known to be damaged."""
        if self._mirror:
            return self._mirror.forms()
        forms, steps = {}, set(self.steps())
        for each in self._folder.checkpoints():
            if each.step in steps:
                with suppress(Error):
                    forms[each.step] = form_of(self._location.storage, each.path)
        return forms

    def rank_stored(self, held_out_since: int, step: int) -> None:
        """Comes before the first save of a run that goes on from `step`."""
        if not self._wanted:
            return
        forms = self.forms().items()
        losses = {at: form.metric for at, form in forms if at <= step and form.metric is not None}
        self._best = sorted(loss for at, loss in losses.items() if at > held_out_since)[: self._wanted]
        self._stale = [loss for at, loss in losses.items() if at <= held_out_since]
        unranked = {at for at, form in forms if form.metric is None}
        self._unranked = best_line(self._metrics, held_out_since, step, among=unranked)
        if self._stale:
            note(
                f"note: losses up to step {held_out_since} are on other held-out data, so --keep-best ranks "
                "the later steps anew; an earlier one stays only while its loss is lower than theirs"
            )

    def enter(self, loss: float | None) -> bool:
        """Whether a step with this held-out loss is among the best. It must then be saved."""
        if loss is None or not math.isfinite(loss) or loss >= self._loss_to_beat():
            return False
        bisect.insort(self._best, loss)
        del self._best[self._wanted :]
        return True

    def save_ranked(self, step: int, state: object, loss: float | None) -> SaveHandle:
        """Without --keep-best it stores no metric, which older releases could not read."""
        if not self._wanted:
            return self.save(step, state)
        limit, keeping = self._loss_to_beat(), self._keeping
        # The folder ranks all metrics together, so the stale ones must not take others' places.
        places = self._wanted + sum(stale <= limit for stale in self._stale)
        spared = [self._unranked["step"]] if self._unranked and self._unranked["eval_loss"] <= limit else []
        self._retention = _core.Retention(
            keeping.keep + len(spared), best=spared, keep_best=places, keep_weights=keeping.weights
        )
        return self.save(step, state, metric=loss if loss is not None and math.isfinite(loss) else None)

    def _loss_to_beat(self) -> float:
        if len(self._best) < self._wanted:
            return math.inf
        return self._best[-1] if self._best else -math.inf

    def finish(self, signals: list[int]) -> None:
        """Waits until older checkpoints are rewritten, or a signal comes. `close` then waits no more."""
        self._saver.join()
        if not signals and not self._upkeep.is_idle_within(1):
            note("rewriting older checkpoints; it is safe to stop")
        while not signals and not self._upkeep.is_idle_within(0.1):
            pass
        if self._mirror and not signals:
            note("waiting for the mirror")
            self._mirror.drain(lambda: bool(signals))  # `close` reports what it lacks.
        self._stopping = True
