"""Which checkpoint a command goes on from, and what may have changed since that was saved."""

from typing import Any

from tidemill import Error
from tidemill._cli.terminal import note, warn
from tidemill._finetune import record as records
from tidemill._finetune.data.order import Position, held_count
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.keeping import RunCheckpointer
from tidemill._finetune.options import Options
from tidemill._finetune.record import Record


class Course:
    """`before` is that checkpoint's record, and None at the start of a run. `now` is this command's record,
    which fills up as the command goes: `check` compares as much as it holds so far.
    """

    def __init__(self, options: Options, checkpointer: RunCheckpointer, now: Record) -> None:
        self._options, self._checkpointer, self._now = options, checkpointer, now
        self._data: Dataset | None = None
        self.changes: list[str] = []
        self.before = self._load(None)
        self.is_new = self.before is None
        self._newest_step = self.before["step"] if self.before else 0
        self.rolls_back = False
        self.check()

    def _load(self, step: int | None) -> Record | None:
        saved = self._checkpointer.load(step, only=["run"])
        if saved:
            records.require_ours(saved["run"], self._options.out)
        return saved["run"] if saved else None

    def load_config(self) -> str:
        assert self.before
        return str(
            self._checkpointer.load(self.before["step"], only=[("engine", "config")])["engine"]["config"]
        )

    def _roll_back_request(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in ("from_step", "dtype")}

    def _roll_back_if_asked(self) -> None:
        """A scheduler that repeats the command after a preemption must not roll the run back again."""
        step, out = self._options.from_step, self._options.out
        if step is None or self.rolls_back:
            return
        if (
            self.before
            and self.before.get("rolled_back") == self._roll_back_request()
            and not self._differences()
        ):
            return
        if step and step not in self._checkpointer.steps():
            raise self.cannot_go_back(f"{out} has no checkpoint of it")
        if step and step in self._thinned_steps():
            raise self.cannot_go_back("--keep-weights has thinned it, so it holds no optimizer state")
        self.before, self.rolls_back = self._load(step) if step else None, True

    def _thinned_steps(self) -> set[int]:
        return {step for step, form in self._checkpointer.forms().items() if form.thinned}

    def cannot_go_back(self, cause: object) -> Error:
        step, whole = self._options.from_step, set(self._checkpointer.steps()) - self._thinned_steps()
        others = ", ".join(str(each) for each in [0, *sorted(whole)] if each != step)
        return Error(
            f"cannot go back to step {step}: {cause}. Choose from {others}, or leave out --from-step"
        )

    def _reading_was_corrected(self) -> bool:
        """Whether the data is what a run of version 1 began with, though it now gives other tokens."""
        before, data = self.before, self._data
        if not before or not data or "position" in before or before["data_digest"] == data.corpus.digest:
            return False
        if names := self._old_cache_names():
            return data.corpus.version_1_key in names
        return data.corpus.report.findings.corrected

    def _old_cache_names(self) -> list[str]:
        assert self.before and self._data
        caches = self._data.corpus.version_1_caches()
        return [path.stem for path, digest in caches.items() if digest == self.before["data_digest"]]

    def _differences(self) -> list[str]:
        assert self.before
        found = records.setting_changes(self.before, self._now)
        return (
            found if self._reading_was_corrected() else found + records.data_changes(self.before, self._now)
        )

    def check(self, data: Dataset | None = None) -> None:
        self._data = data or self._data
        self._roll_back_if_asked()
        self._compare()

    def _compare(self) -> None:
        self.changes = []
        if self.before is None:
            return
        out = self._options.out
        if fixed := records.fixed_changes(self.before, self._now):
            raise Error(
                f"cannot resume {out}: {'; '.join(fixed)}. That cannot change within a run, even with "
                "--accept-changes. Undo that, or choose another --out"
            )
        self.changes = self._differences()
        if self.changes and not self._options.accept_changes:
            raise Error(
                f"cannot resume {out}: {'; '.join(self.changes)}. Pass --accept-changes to go on like that, "
                "undo it, or choose another --out"
            )

    def fall_back(self, step: int) -> None:
        """For when the tensors of `before` turned out damaged, and an older checkpoint was restored."""
        self.before = self._load(step)
        self._compare()

    @property
    def keeps_its_data(self) -> bool:
        if self.before is None:
            return False
        return not records.data_changes(self.before, self._now) or self._reading_was_corrected()

    @property
    def holds_out_rows(self) -> bool:
        """A run of version 1 goes on holding out examples, or it would be tested on what it learnt."""
        return self.before is None or self.before.get("held_out_by") == "row"

    def position(self) -> Position:
        before = self.before
        if before is None:
            return Position()
        if "position" in before:
            return Position(before["step"], **before["position"])
        examples, settings = before["data_size"]["examples"], before["hyperparameters"]
        size, batch = examples - held_count(examples, settings["eval_fraction"]), settings["batch_size"]
        epochs, steps = divmod(before["step"] - 1, -(-size // batch))
        return Position(before["step"], epochs + 1, min((steps + 1) * batch, size), size)

    def warmup_steps(self, steps: int) -> int:
        """A share of the run stays a share of its first length: a longer run must not warm up again."""
        if self.before and self.before["hyperparameters"]["warmup"] == str(self._options.warmup):
            return int(self.before["warmup_steps"])
        return self._options.warmup.steps(steps)

    def carry_over(self) -> None:
        """Completes `now` with the run's history."""
        assert self._data
        before, now, report = self.before or {}, self._now, self._data.corpus.report
        step, changes = before.get("step", 0), list(self.changes)
        if self.rolls_back and self._newest_step > step:
            changes.insert(0, f"rolled back from step {self._newest_step}")
        if self._reading_was_corrected():
            changes.append("a corrected reading changed the data's tokens")
        now["changes"] = [*before.get("changes", []), *[{"step": step, "changes": changes}] * bool(changes)]
        if self._options.from_step is not None:
            now["rolled_back"] = self._roll_back_request()
        else:
            now["rolled_back"] = None if self.changes else before.get("rolled_back")
        now["stop_tokens"] = list(dict.fromkeys([*before.get("stop_tokens", []), *report.stop_tokens]))
        # The model still knows the template when its data no longer has chats.
        plain = before.get("plain_template", False) and self._data.chat_template is None
        now["plain_template"] = plain or report.plain_template
        now["held_out_by"] = "row" if self.holds_out_rows else "example"
        now["eval_digest"] = self._data.held.digest if self._data.held else None
        incomparable = self._holds_out_other_data() or (before and records.has_other_loss(before, now))
        now["held_out_since"] = step if incomparable else before.get("held_out_since", 0)

    def _holds_out_other_data(self) -> bool:
        """Losses on it then do not compare with the earlier ones."""
        before, now = self.before, self._now
        if before is None:
            return False
        old, new = (record["hyperparameters"]["eval_fraction"] for record in (before, now))
        if old or new:
            return bool(old != new or before["data_digest"] != now["data_digest"])
        if "eval_digest" in before:
            return bool(before["eval_digest"] != now["eval_digest"])
        held = self._data.held if self._data else None
        old_caches = [path.stem for path in held.version_1_caches()] if held else []
        return bool(held and old_caches and held.version_1_key not in old_caches)

    def announce(self) -> None:
        before, options = self.before, self._options
        if before is None:
            return
        if options.from_step is not None and not self.rolls_back:
            note(
                f"note: the run has been rolled back to step {options.from_step} with these settings "
                "already, so it resumes; other hyperparameters, data or --dtype would roll it back again"
            )
        if self._reading_was_corrected():
            doubt = (
                "" if self._old_cache_names() else ". Its cache is gone, so changed data would look the same"
            )
            warn(
                "the run began with a version of tidemill whose reading of this data has been corrected, so "
                f"the tokens change ({records.size_changes(before, self._now)}). It goes on with the new "
                f"ones, which `tidemill preview` shows{doubt}"
            )
        if changes := "; ".join(self.changes):
            note(f"note: going on from step {before['step']} with the optimizer's state, though {changes}")
        if options.objective == "dpo" and before["hyperparameters"].get("objective") != "dpo":
            warn(
                f"DPO's reference is {options.model}, not the model of step {before['step']}, so what has "
                "been learnt so far counts as reward. To start from that model as the reference, export it "
                "and give it as --model, with another --out"
            )
        _, epoch, taken, size = self.position()
        keys = ("seed", "eval_fraction", "data_weight")
        reordered = any(
            before["hyperparameters"].get(key, []) != self._now["hyperparameters"][key] for key in keys
        )
        if taken < size and (reordered or before["data_size"] != self._now["data_size"]):
            warn(
                f"the last {1 - taken / size:.0%} of epoch {epoch} comes from a new shuffle, so that epoch "
                "may repeat some examples and miss others; each later one is whole"
            )
        if options.eval_fraction and self._holds_out_other_data():
            warn("--eval-fraction may now hold out rows that have been trained on; --eval-data avoids that")
        records.note_changes(before, self._now)
