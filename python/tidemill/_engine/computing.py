"""The Engine's steps, evaluations and log-probabilities."""

import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from tidemill import _core, _gpu
from tidemill._core import Error
from tidemill._engine import gathering, objectives, timings
from tidemill._engine.agreement import Counts, added, on_host
from tidemill._engine.batches import (
    InputLimits,
    MicroBatch,
    MicroBatches,
    in_runs,
    read_micro_batches,
)
from tidemill._engine.fusion import room_for_graphs
from tidemill._engine.objectives import Computed, LossFunction, Objective
from tidemill._engine.options import number
from tidemill._engine.peers import OUT_OF_MEMORY, OutOfMemoryElsewhere, Peers
from tidemill._engine.runner import Runner
from tidemill._engine.stateful import Stateful


@dataclass(frozen=True)
class StepResult:
    loss: float
    # Before clipping.
    grad_norm: float
    tokens: int
    label_tokens: int
    skipped: bool
    skip_reason: str | None
    timings: dict[str, float]
    # The sums of what the loss function reported.
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class EvalResult:
    loss: float
    tokens: int
    label_tokens: int
    metrics: dict[str, float] = field(default_factory=dict, hash=False)


class Computing(Stateful):
    """A part of `Engine`, which sets these attributes."""

    device: torch.device
    _limits: InputLimits
    _ranks: Peers
    _runner: Runner
    _trace: deque[_core.Span]

    def step(
        self, micro_batches: MicroBatches, lr: float | None = None, *, loss: LossFunction | None = None
    ) -> StepResult:
        """Runs forward and backward on each micro-batch, accumulates the gradients and makes one update.

        Args:
            micro_batches: Dicts of [rows, tokens] integers: `input_ids`, `labels` (not shifted, and -100 for
                no loss), and optionally `attention_mask` and `position_ids`.
            lr: The learning rate for this step only.
            loss: In place of the mean cross-entropy, minimises the sum of `loss(log_probs, batch)` over the
                micro-batches, which may then have other keys. See docs/objectives.md.
        Returns:
            The `loss`, `grad_norm`, token counts, `timings` and the loss function's `metrics`. If the
            gradient or that function's value was not finite, `skipped` is true and the weights are unchanged.
        Raises:
            Error: A micro-batch is malformed, no token has a label, or the device is out of memory.
        Example:
            loss = engine.step([{"input_ids": ids, "labels": ids}]).loss
        """
        batches, failure = [], None
        try:  # Before the ranks meet, since a generator may itself call the Engine.
            rate = self._options.lr if lr is None else number("lr", lr)
            objective = _objective(loss)
            batches = list(read_micro_batches(micro_batches, self._limits, scored=loss is not None))
        except BaseException as error:
            failure = error
        with self._collective("step"):
            if failure is not None:
                raise failure
            counts = Counts.total(self._ranks.each(Counts.of(batches), equal={"lr": rate, **_kind(loss)}))
            counts.require_labels("step")
            gathering.share_inexact(self._state, self._ranks)
            labelled = [batch for batch in batches if batch.label_tokens]
            with self._computing("step", training=True) as stream:
                optimizer = self._state.optimizer
                start = optimizer.now()
                outcome, computed = self._runner.step(labelled, objective, stream, rate, counts.label_tokens)
                if not outcome.applied:
                    self._require_whole("finish the step, whose gradient is not finite")
                value, metrics = on_host(computed)
                culprit = "gradient" if loss is None or math.isfinite(value) else "loss"
                return StepResult(
                    loss=value,
                    grad_norm=outcome.grad_norm,
                    tokens=counts.tokens,
                    label_tokens=counts.label_tokens,
                    skipped=not outcome.applied,
                    skip_reason=None if outcome.applied else f"the {culprit} is not finite",
                    timings=timings.summarise(self._take_spans(), optimizer.now() - start),
                    metrics=metrics,
                )

    def evaluate(self, micro_batches: MicroBatches, *, loss: LossFunction | None = None) -> EvalResult:
        """Returns the mean cross-entropy as `loss`, without dropout or the router loss, and token counts.

        `micro_batches` and the errors are those of `step`. An iterable is read as evaluation goes. Given a
        function as `loss`, it returns the sums of that function's values and `metrics` instead.

        Example:
            loss = engine.evaluate([{"input_ids": ids, "labels": ids}]).loss
        """
        with self._collective("evaluate"):
            seen, sums = [], []
            for run, computed in self._runs(micro_batches, _objective(loss)):
                seen.append(Counts.of(run))
                value, metrics = on_host(computed)
                sums.append((value * (seen[-1].label_tokens if loss is None else 1), metrics))
            every = self._ranks.each([Counts.total(seen), added(sums)], equal=_kind(loss), last=True)
        counts = Counts.total(counts for counts, _ in every)
        counts.require_labels("evaluate")
        value, metrics = added(sums for _, sums in every)
        value /= counts.label_tokens if loss is None else 1
        return EvalResult(value, counts.tokens, counts.label_tokens, metrics)

    @torch.inference_mode(False)
    def log_probs(self, micro_batches: MicroBatches) -> list[torch.Tensor]:
        """Returns each label's log-probability, without dropout or a gradient.

        Args:
            micro_batches: As for `step` with `loss=`. `score_ids`, of shape [rows, tokens, k], asks for those
                tokens' log-probabilities in place of each label's.
        Returns:
            For each micro-batch, a float32 tensor on the CPU, of the shape of its `labels` or `score_ids`.
            It has 0 where there is no label, and for an example's first token, which nothing predicts.
        Raises:
            Error: A micro-batch is malformed, or the device is out of memory.
        Example:
            by_row = engine.log_probs([{"input_ids": ids, "labels": ids}])[0].sum(-1)
        """
        found = []
        with self._collective("compute log-probabilities"):
            for run, computed in self._runs(micro_batches, objectives.log_probs):
                width = max(
                    (batch.score_ids.shape[1] for batch in run if batch.score_ids is not None), default=1
                )
                parts = _fetch(computed, 0, run, torch.empty(0, width, dtype=torch.float32, device="cpu"))
                found += [
                    objectives.aligned(objectives.scored(part, batch), batch)
                    for part, batch in zip(parts, run, strict=True)
                ]
        return found

    def _top_log_probs(
        self, micro_batches: MicroBatches, count: int
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Like `log_probs`, for the likeliest tokens at each label: their int32 ids, and their values."""
        found: list[tuple[torch.Tensor, torch.Tensor]] = []
        with self._collective("find the likeliest tokens"):
            for run, computed in self._runs(micro_batches, partial(objectives.top_log_probs, count)):
                ids, values = (
                    map(
                        objectives.aligned,
                        _fetch(computed, index, run, torch.empty(0, count, dtype=dtype, device="cpu")),
                        run,
                    )
                    for index, dtype in enumerate((torch.int32, torch.float32))
                )
                found += zip(ids, values, strict=True)
        return found

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of the latest steps to `path`. Raises Error unless made with `trace=True`.

        Example:
            engine.write_trace("trace.json")  # Open it in Perfetto or chrome://tracing.
        """
        if not self._options.trace:
            raise Error("cannot write a trace: make the Engine with trace=True")
        with self._exclusive():
            self._state.optimizer.wait()
            self._take_spans()
            timings.write_trace(path, self._trace)

    def _runs(
        self, micro_batches: MicroBatches, objective: Objective
    ) -> Iterator[tuple[list[MicroBatch], Computed]]:
        """Sends the model through the device once for each group of micro-batches, without a gradient."""
        scored = objective is not objectives.mean_cross_entropy
        batches = read_micro_batches(micro_batches, self._limits, scored=scored)
        runs = in_runs(batches, self._runner.evaluation_tokens())
        while True:
            run, computed = next(runs, None), Computed()
            labelled = [batch for batch in run or () if batch.label_tokens]
            # A rank that has no more to do still holds its share of the model.
            going, wanted = zip(*self._ranks.each([run is not None, bool(labelled)]), strict=True)
            if not any(going):
                return
            if any(wanted):
                gathering.share_inexact(self._state, self._ranks)
                with self._computing("evaluate", training=False, depth=1) as stream:
                    computed = self._runner.evaluate(labelled, objective, stream)
                    self._take_spans()
            if run:
                yield run, computed

    def _collective(self, action: str) -> AbstractContextManager[None]:
        with self._exclusive():
            return self._ranks.call(action, hold_interrupts=True)

    @contextmanager
    def _computing(self, action: str, *, training: bool, depth: int = 0) -> Iterator[int]:
        """Gives the stream to compute on, whatever modes the caller has set."""
        on_gpu = self.device.type == "cuda"
        with (
            self._exclusive(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.cuda.device(self.device) if on_gpu else nullcontext(),
            room_for_graphs(),
        ):
            self._require_whole(action)
            if on_gpu:
                # Before the work, so that a warning turned into an error cannot hide a step's result.
                _gpu.warn(_core.take_gpu_warnings(self.device.index), stacklevel=5 + depth)
            self._templates.set_mode(training=training)
            try:
                yield torch.cuda.current_stream().cuda_stream if on_gpu else 0
            except OUT_OF_MEMORY as error:
                where = error if isinstance(error, OutOfMemoryElsewhere) else self.device
                raise Error(
                    f"cannot {action}: {where} is out of memory; use smaller micro-batches, or "
                    "fewer tokens a step"
                ) from error

    def _take_spans(self) -> list[_core.Span]:
        spans = self._state.optimizer.take_spans()
        self._trace.extend(spans)
        return spans


def _objective(loss: LossFunction | None) -> Objective:
    if loss is None:
        return objectives.mean_cross_entropy
    if not callable(loss):
        raise Error(f"loss= takes a function of (log_probs, batch), found {loss!r}")
    return partial(objectives.users_loss, loss)


def _kind(loss: LossFunction | None) -> dict[str, str]:
    return {"the loss": "cross-entropy" if loss is None else "a function"}


def _fetch(computed: Computed, index: int, run: list[MicroBatch], empty: torch.Tensor) -> list[torch.Tensor]:
    """Each micro-batch's rows of one of the scores, on the host, and `empty` for one without labels."""
    parts = objectives.by_batch(computed.scores[index].cpu() if computed.scores else empty, run)
    return [part if len(part) else empty for part in parts]
