"""Tells from a run's first steps whether the GPU waits for the host, and which batch size would hide that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

# These allocate, compile and touch memory for the first time.
_WARM_UP_STEPS = 3
_MEASURED_STEPS = 5
_SHARE_WORTH_A_NOTE = 0.1

Timings = Mapping[str, float]


@dataclass(kw_only=True)
class WaitAdvisor:
    """`examples` is how many there are to train on, and so the largest batch that there can be."""

    device_type: str
    streaming: bool
    batch_size: int
    examples: int
    _steps: list[Timings] = field(default_factory=list)

    def add(self, timings: Timings) -> str | None:
        """Takes each step's `StepResult.timings`, and returns advice at most once."""
        enough = _WARM_UP_STEPS + _MEASURED_STEPS
        # On the CPU the update shares the cores with the layers, so no batch size hides it.
        if self.device_type == "cpu" or len(self._steps) == enough:
            return None
        self._steps.append(timings)
        return self._advice(self._steps[_WARM_UP_STEPS:]) if len(self._steps) == enough else None

    def _advice(self, steps: list[Timings]) -> str | None:
        waiting = median(map(_share_spent_waiting, steps))
        seconds = {name: median(step[name] for step in steps) for name in steps[0]}
        if waiting < _SHARE_WORTH_A_NOTE or min(seconds["forward"], seconds["backward"]) <= 0:
            return None
        # The host's work is the same for any batch, while the pass that it runs beside grows with the batch.
        growth = {
            "AdamW on the host": seconds["update"] / seconds["backward" if self.streaming else "forward"],
            # Forward is the shorter pass, and has at least half of the uploads.
            "its weights": seconds["upload"] / 2 / seconds["forward"],
            "its gradients to reach the host": seconds["download"] / seconds["backward"],
        }
        cause = max(growth, key=growth.__getitem__)
        if growth[cause] <= 1:
            return None
        found = f"the GPU spends {waiting:.0%} of each step waiting, mostly for {cause}"
        needed = math.ceil(min(self.batch_size, self.examples) * growth[cause])
        if needed > self.examples:
            return f"{found}; hiding that takes {needed} examples a step, more than the data has"
        return f"{found}; to hide that, start a new run with --batch-size {needed} or more"


def _share_spent_waiting(step: Timings) -> float:
    # An update that waits for a checkpoint holds up the GPU too, but a larger batch is not the cure for that.
    return (step["transfer_wait"] + max(step["update_wait"] - step["checkpoint_wait"], 0)) / step["total"]
