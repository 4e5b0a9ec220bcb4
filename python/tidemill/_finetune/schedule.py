"""The learning rate of each step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Schedule:
    kind: str
    peak: float
    floor: float
    warmup: int
    steps: int

    def rate(self, step: int) -> float:
        """Steps count from 1. Zero falls on step 0 and `floor` one past the end, so no step is wasted."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        if self.kind == "constant":
            return self.peak
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        share = 1 - done if self.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.floor + (self.peak - self.floor) * share
