"""Runs steps and evaluations within the device's memory, and holds less there if it runs out."""

import gc
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import torch

from tidemill import _core
from tidemill._engine.agreement import Collectives
from tidemill._engine.batches import MicroBatch
from tidemill._engine.hf.templates import Templates
from tidemill._engine.memory import DEVICE_SHARE, Budget, Footprint, Load, MemoryModel, Most
from tidemill._engine.objectives import Computed, Objective
from tidemill._engine.options import Options
from tidemill._engine.passes import CheckedPasses, IdlePasses, Passes
from tidemill._engine.peers import OUT_OF_MEMORY, OutOfMemoryElsewhere
from tidemill._engine.random_state import RandomState

# Evaluation sends the model through the device once for each run of micro-batches, of up to this many tokens.
_EVALUATION_TOKENS = {"cpu": 8192, "cuda": 65536}
# The next attempt's share of what the failed one had planned to use.
_RETREAT = 0.85


def device_limit(options: Options, device: torch.device) -> int:
    if options.device_memory or device.type == "cpu":
        return options.device_memory or 2**62
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
    return int(DEVICE_SHARE * torch.cuda.mem_get_info(device)[0])


class Runner:
    def __init__(
        self,
        templates: Templates,
        pipeline: _core.Pipeline,
        optimizer: _core.HostOptimizer,
        memory: MemoryModel,
        options: Options,
        limit: int,
    ) -> None:
        self._templates, self._pipeline, self._optimizer = templates, pipeline, optimizer
        self._memory, self._update, self._limit = memory, options.update, limit
        self._ranks = options._ranks
        # Its `device` falls below `limit` when a step runs out of memory.
        host = options._budget or Budget(_core.available_memory(), None, None, runtime=0)
        self._budget = host._replace(device=limit)
        # Its `resident` only falls too, so that steps of changing sizes do not move weights in and out.
        self.most = Most()
        self.latest: Footprint | None = None

    def step(
        self, batches: Sequence[MicroBatch], objective: Objective, stream: int, rate: float, label_tokens: int
    ) -> tuple[_core.StepOutcome, Computed]:
        """`label_tokens` and the result are those of all ranks."""
        self._memory.require_room(self.load(batches).tokens, self._limit)
        budget, random = self._budget, RandomState(self._templates.device)
        while True:
            load = self.load(batches)
            plan = self._agree_on(load, budget)
            try:
                with self._ranks.attempt():
                    result = self._attempt(batches, objective, stream, rate, label_tokens, plan, budget)
                break
            except OUT_OF_MEMORY as error:
                # A streaming step cannot start again once it has updated a layer.
                if self._optimizer.torn:
                    raise
                self._ranks.try_again()
                lower = budget if isinstance(error, OutOfMemoryElsewhere) else self._retreat(load, plan)
                if lower is None:
                    raise
            gc.collect()  # The error's frames held the attempt's tensors.
            random.restore()
            if lower is not budget:
                message = (
                    f"{self._templates.device} ran out of memory, so tidemill starts the step again with less"
                )
                warnings.warn(f"{message} on it. To avoid the delay, lower device_memory", stacklevel=3)
            budget = lower
        self._budget, self.latest = budget, plan
        self.most = self.most._replace(resident=len(plan.placement.resident))
        return result

    def evaluate(self, batches: Sequence[MicroBatch], objective: Objective, stream: int) -> Computed:
        """Resident weights stay, unless they are in the way."""
        working = self._memory.working_bytes(self.load(batches))
        needed = working + 2 * self._memory.input_bytes(self.load(batches).tokens)
        fitting = list(self._templates.resident or ()) if needed <= self._unspent(self._budget) else []
        resident = self._ranks.each(fitting)
        self._ranks.connect()
        if fitting and all(each == fitting for each in resident):
            with suppress(*OUT_OF_MEMORY):
                return self._ranks.together(lambda: self._evaluate(batches, objective, stream, working))
            self._ranks.try_again()
            gc.collect()
        self._templates.keep_weights(())
        return self._evaluate(batches, objective, stream, working)

    def evaluation_tokens(self) -> int:
        fitting = (self._limit - self._memory.slot_bytes) // (4 * self._memory.input_bytes(1))
        return min(_EVALUATION_TOKENS[self._templates.device.type], fitting)

    def load(self, batches: Sequence[MicroBatch]) -> Load:
        counts = [batch.targets.numel() for batch in batches] or [1]
        rows = [batch for batch in batches if not batch.lengths]
        seq_len = max((batch.targets.shape[1] for batch in rows), default=0)
        window = self._memory.sizes.sliding_window
        masked = any(batch.needs_dense_mask for batch in rows) or (window is not None and seq_len >= window)
        return Load(sum(counts), max(counts), seq_len, masked, self._templates.fused)

    def _plan(self, load: Load, budget: Budget) -> Footprint:
        return Footprint(self._memory, load, budget, self._update, self.most)

    def _agree_on(self, load: Load, budget: Budget) -> Footprint:
        """Resident layers are gathered less often, so all ranks keep those of the one with the least room."""
        plan = self._plan(load, budget)
        fewest = min(self._ranks.each(len(plan.placement.resident)))
        self._ranks.connect()
        if fewest == len(plan.placement.resident):
            return plan
        return Footprint(self._memory, load, budget, self._update, self.most._replace(resident=fewest))

    def _retreat(self, load: Load, failed: Footprint) -> Budget | None:
        """A budget under which the step holds less than it did, if there is one."""
        cap = failed.spent_bytes
        while cap > self._memory.slot_bytes:
            cap = int(_RETREAT * cap)
            budget = self._budget._replace(device=cap)
            if self._plan(load, budget).spent_bytes < failed.spent_bytes:
                return budget
        return None

    def _attempt(
        self,
        batches: Sequence[MicroBatch],
        objective: Objective,
        stream: int,
        rate: float,
        label_tokens: int,
        plan: Footprint,
        budget: Budget,
    ) -> tuple[_core.StepOutcome, Computed]:
        spilled, kept, resident, self._templates.slicer.by_slice = plan.placement
        self._clear_cache_for(plan.kept_weight_bytes, plan.input_bytes)
        self._templates.keep_weights(resident)
        passes = self._passes(batches, objective, kept_layers=kept, label_tokens=label_tokens)
        room = max(0, self._unspent(budget) - plan.working_bytes - plan.kept_activation_bytes)
        layers, others = self._with_others(passes)
        self._ranks.updating = self._update == "streaming"
        with closing(passes):
            outcome = self._pipeline.step(layers, stream, passes.input_bytes, spilled, room, rate, others)
        return outcome, (others or passes).computed

    def _evaluate(
        self, batches: Sequence[MicroBatch], objective: Objective, stream: int, working: int
    ) -> Computed:
        passes = self._passes(batches, objective, training=False)
        self._clear_cache_for(0, 2 * passes.input_bytes)
        room = max(0, self._unspent(self._budget) - working)
        layers, others = self._with_others(passes)
        with closing(passes):
            self._pipeline.evaluate(layers, stream, passes.input_bytes, room, others)
        return passes.computed

    def _passes(self, batches: Sequence[MicroBatch], objective: Objective, **how: Any) -> Passes:
        kind = Passes if batches else IdlePasses
        return kind(self._templates, self._pipeline, self._memory.sizes, batches, objective, **how)

    def _with_others(self, passes: Passes) -> tuple[Passes | CheckedPasses, Collectives | None]:
        ranks = self._ranks
        if ranks.alone:
            return passes, None
        return CheckedPasses(passes, ranks.interrupts.check), Collectives(ranks, lambda: passes.computed)

    def _unspent(self, budget: Budget) -> int:
        """What the weights and gradients leave of the budget."""
        return (budget.device or 0) - self._memory.slot_bytes - self._resident_bytes()

    def _resident_bytes(self) -> int:
        return sum(map(self._memory.weight_bytes, self._templates.resident or ()))

    def _clear_cache_for(self, resident_bytes: int, input_bytes: int) -> None:
        """The pipeline allocates beside PyTorch, whose cache may hold all that the GPU has free."""
        device = self._templates.device
        growth = max(0, resident_bytes - self._resident_bytes())
        growth += max(0, input_bytes - self._pipeline.input_capacity)
        if device.type != "cuda" or not growth:
            return
        # Filling the cache again takes longer than many a step.
        allowed = self._limit - self._pipeline.device_bytes - torch.cuda.memory_reserved(device)
        if growth > min(allowed, torch.cuda.mem_get_info(device)[0] // 2):
            torch.cuda.empty_cache()
