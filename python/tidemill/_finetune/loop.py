"""The steps of a run, with its evaluations and checkpoints."""

import hashlib
import time
from dataclasses import astuple, dataclass, field
from itertools import takewhile
from typing import Any

import torch

from tidemill import Error
from tidemill._checkpoint.handle import SaveStats
from tidemill._cli.terminal import note, progress, warn
from tidemill._cli.units import format_duration
from tidemill._engine.computing import EvalResult, StepResult
from tidemill._engine.engine import Engine
from tidemill._finetune.inputs import Inputs
from tidemill._finetune.keeping import RunCheckpointer
from tidemill._finetune.metrics import Metrics
from tidemill._finetune.options import Options
from tidemill._finetune.record import Record
from tidemill._finetune.schedule import Schedule
from tidemill._finetune.summary import FIGURES, Saved, size
from tidemill._finetune.team import Team
from tidemill._finetune.waiting import WaitAdvisor

_MOST_SKIPS_IN_A_ROW = 20
# Named here, so that what metrics.jsonl promises does not follow the Engine's internals.
_TIMINGS = ("forward", "loss", "backward", "transfer_wait", "update_wait", "other")


def step_seed(seed: int, step: int, rank: int = 0) -> int:
    """Dropout draws from a seed of its own in each step, so that resuming needs no generator's state."""
    name = f"{seed} {step}" + f" {rank}" * (rank > 0)
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def _of_all_ranks(stats: list[SaveStats]) -> SaveStats:
    return SaveStats(
        raw_bytes=sum(each.raw_bytes for each in stats),
        stored_bytes=sum(each.stored_bytes for each in stats),
        stall_seconds=max(each.stall_seconds for each in stats),
        durable_seconds=max(each.durable_seconds for each in stats),
    )


@dataclass(kw_only=True)
class Loop:
    """Only rank 0 has `metrics`, and only its `record` and `export` are saved."""

    options: Options
    team: Team
    engine: Engine
    inputs: Inputs
    schedule: Schedule
    checkpointer: RunCheckpointer
    metrics: Metrics | None
    record: Record
    export: dict[str, Any]
    signals: list[int]
    saved: list[Saved] = field(default_factory=list)
    _writing: list[tuple[int, Any]] = field(default_factory=list)
    _skips: int = 0
    _last: dict[str, Any] = field(default_factory=dict)
    _advisor: WaitAdvisor = field(init=False)

    def __post_init__(self) -> None:
        self._advisor = WaitAdvisor(
            device_type=self.engine.device.type,
            streaming=self.options.update == "streaming",
            batch_size=self.options.batch_size,
            examples=self.inputs.training_examples,
        )

    def run(self, step: int) -> int:
        """Trains on from `step` until the end or a signal. Returns the step reached, which is durable."""
        steps = self.schedule.steps
        if step == 0 and (held := self._evaluate()):
            note(f"held-out loss before training: {held['loss']:.4f}{self._metrics_text(held, ', ')}")
        self.team.first(lambda: self.checkpointer.rank_stored(self.record["held_out_since"], step))
        last_save = time.monotonic()
        saved_step = step
        with progress("training", steps, start=step) as update:
            while step < steps and not self.signals:
                step += 1
                line = self._last = self._step(step)
                speed = f"{line['tokens_per_second']:,.0f} tokens/s"
                metrics = self._metrics_text(line, "  ").lstrip()
                update(step, f"step {step}/{steps}  loss {line['loss']:.4f}  {speed}", metrics)
                due = self.checkpointer.enter(line.get("eval_loss"))
                due |= self.options.save_every.due(step, time.monotonic() - last_save)
                ended = sum(1 for _ in takewhile(lambda each: each[1].done(), self._writing))
                # Rank 0's clock and ranking count. The ranks learn of signals here too.
                dues, endeds = zip(*self.team.each([due, ended]), strict=True)
                self._collect(min(endeds))
                if dues[0]:
                    self._save(step)
                    last_save, saved_step = time.monotonic(), step
        if saved_step != step:
            self._save(step)
        self._collect(len(self._writing))
        return step

    def _step(self, step: int) -> dict[str, Any]:
        began = time.perf_counter()
        batch = self.inputs.step(step)
        torch.manual_seed(step_seed(self.options.seed, step, self.team.rank))
        prepared = time.perf_counter()
        lr = self.schedule.rate(step)
        result = self.engine.step(batch.micro_batches, lr=lr, loss=batch.loss)
        seconds = time.perf_counter() - began
        line = {
            "step": step,
            "epoch": self.inputs.order.after(step).epoch,
            **self._figures(result),
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens": batch.tokens,
            "target_tokens": result.label_tokens,
            "skipped": result.skipped,
            "seconds": round(seconds, 6),
            "tokens_per_second": round(batch.tokens / seconds, 2),
            "timings": {"data": round(prepared - began, 6)}
            | {name: round(result.timings[name], 6) for name in _TIMINGS},
        }
        every = self.options.eval_every
        if (step == self.schedule.steps or (every and step % every == 0)) and (held := self._evaluate()):
            line |= {f"eval_{name}": value for name, value in held.items()}
            note(f"step {step}: held-out loss {held['loss']:.4f}{self._metrics_text(held, ', ')}")
        if self.metrics:
            self.metrics.add_step(line)

        self._skips = self._skips + 1 if result.skipped else 0
        if result.skipped:
            warn(f"step {step} was skipped: {result.skip_reason}")
        elif advice := self._advisor.add(result.timings):
            note(f"note: {advice}")
        if self._skips >= min(_MOST_SKIPS_IN_A_ROW, self.schedule.steps):
            cure = "try a lower --lr or --dtype float32"
            raise self.team.failure(Error(f"the last {self._skips} steps were all skipped; {cure}"))
        return line

    def _evaluate(self) -> dict[str, float]:
        """Empty without held-out data, or after a signal, since a scheduler's kill follows in seconds."""
        totals: dict[str, float] = {}
        weight = 0
        for batch in self.inputs.evaluation():
            self.team.each()
            if self.signals:
                return {}
            result = self.engine.evaluate(batch.micro_batches, loss=batch.loss)
            for name, mean in self._figures(result).items():
                totals[name] = totals.get(name, 0.0) + mean * batch.weight
            weight += batch.weight
        return {name: total / weight for name, total in totals.items()}

    def _figures(self, result: StepResult | EvalResult) -> dict[str, float]:
        return {"loss": result.loss} | {name: result.metrics[name] for name in self.inputs.objective.metrics}

    def _metrics_text(self, figures: dict[str, Any], separator: str) -> str:
        return "".join(f"{separator}{name} {figures[name]:.4f}" for name in self.inputs.objective.metrics)

    def _save(self, step: int) -> None:
        position = self.inputs.order.after(step)._asdict()
        reached = {"step": position.pop("step"), "position": position}
        losses = {name: self._last.get(name) for name in ("loss", "eval_loss")}
        state: dict[str, Any] = {"engine": self.engine}
        if self.metrics:
            self.metrics.sync()
            state |= {"run": self.record | reached | losses, "export": self.export}
        self._writing.append((step, self.checkpointer.save_ranked(step, state, losses["eval_loss"])))

    def _collect(self, count: int) -> None:
        """Waits for that many of the oldest saves and reports them, or raises if one has failed."""
        for _ in range(count):
            step, handle = self._writing.pop(0)
            self.team.together(handle.wait)
            stats = _of_all_ranks([SaveStats(*each) for each in self.team.each(astuple(handle.stats))])
            figures = {name: getattr(stats, name) for name in FIGURES}
            self.saved.append({"step": step} | figures)
            if self.metrics:
                self.metrics.add_checkpoint(step, figures)
            durable, stall = (format_duration(figures[f"{name}_seconds"]) for name in ("durable", "stall"))
            note(f"step {step} saved: {size(figures)}; durable after {durable}, stall {stall}")
