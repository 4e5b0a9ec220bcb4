"""The steps of a run, with its evaluations and checkpoints."""

import hashlib
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from tidemill import Error
from tidemill._checkpoint.signals import StopSignals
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
from tidemill._finetune.waiting import WaitAdvisor

_MOST_SKIPS_IN_A_ROW = 20
# Named here, so that what metrics.jsonl promises does not follow the Engine's internals.
_TIMINGS = ("forward", "loss", "backward", "transfer_wait", "update_wait", "other")


@contextmanager
def deferred_signals(work: str = "step") -> Iterator[list[int]]:
    """Collects SIGTERM and SIGINT in the list."""

    def announce(number: int) -> None:
        again = "; Ctrl-C again stops now" if number == signal.SIGINT else ""
        # A handler can interrupt a print, and Python's streams refuse to be re-entered.
        with suppress(RuntimeError):
            note(f"stopping once this {work} is saved{again}")

    with closing(StopSignals([signal.SIGTERM, signal.SIGINT], announce)) as signals:
        yield signals.received


def step_seed(seed: int, step: int) -> int:
    """Dropout draws from a seed of its own in each step, so that resuming needs no generator's state."""
    return int.from_bytes(hashlib.sha256(f"{seed} {step}".encode()).digest()[:8], "little")


@dataclass(kw_only=True)
class Loop:
    options: Options
    engine: Engine
    inputs: Inputs
    schedule: Schedule
    checkpointer: RunCheckpointer
    metrics: Metrics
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
        self.checkpointer.rank_stored(self.record["held_out_since"], step)
        last_save = time.monotonic()
        saved_step = step
        with progress("training", steps, start=step) as update:
            while step < steps and not self.signals:
                step += 1
                line = self._last = self._step(step)
                speed = f"{line['tokens_per_second']:,.0f} tokens/s"
                metrics = self._metrics_text(line, "  ")
                update(step, f"step {step}/{steps}  loss {line['loss']:.4f}{metrics}  {speed}")
                self._collect(wait=False)
                among_best = self.checkpointer.enter(line.get("eval_loss"))
                if among_best or self.options.save_every.due(step, time.monotonic() - last_save):
                    self._save(step)
                    last_save, saved_step = time.monotonic(), step
        if saved_step != step:
            self._save(step)
        self._collect(wait=True)
        return step

    def _step(self, step: int) -> dict[str, Any]:
        began = time.perf_counter()
        batch = self.inputs.step(step)
        torch.manual_seed(step_seed(self.options.seed, step))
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
        self.metrics.add_step(line)

        self._skips = self._skips + 1 if result.skipped else 0
        if result.skipped:
            warn(f"step {step} was skipped: {result.skip_reason}")
        elif advice := self._advisor.add(result.timings):
            note(f"note: {advice}")
        if self._skips >= min(_MOST_SKIPS_IN_A_ROW, self.schedule.steps):
            raise Error(f"the last {self._skips} steps were all skipped; try a lower --lr or --dtype float32")
        return line

    def _evaluate(self) -> dict[str, float]:
        """Empty without held-out data, or after a signal, since a scheduler's kill follows in seconds."""
        totals: dict[str, float] = {}
        weight = 0
        for batch in self.inputs.evaluation():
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
        self.metrics.sync()
        position = self.inputs.order.after(step)._asdict()
        reached = {"step": position.pop("step"), "position": position}
        losses = {name: self._last.get(name) for name in ("loss", "eval_loss")}
        state = {"engine": self.engine, "run": self.record | reached | losses, "export": self.export}
        self._writing.append((step, self.checkpointer.save_ranked(step, state, losses["eval_loss"])))

    def _collect(self, *, wait: bool) -> None:
        """Reports the checkpoints that have become durable, and raises if one has failed."""
        while self._writing and (wait or self._writing[0][1].done()):
            step, handle = self._writing.pop(0)
            handle.wait()
            figures = {name: getattr(handle.stats, name) for name in FIGURES}
            self.saved.append({"step": step} | figures)
            self.metrics.add_checkpoint(step, figures)
            durable, stall = (format_duration(figures[f"{name}_seconds"]) for name in ("durable", "stall"))
            note(f"step {step} saved: {size(figures)}; durable after {durable}, stall {stall}")
