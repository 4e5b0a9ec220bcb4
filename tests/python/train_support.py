"""Ways to interrupt a run in this process, and to put a tiny model's state on disk."""

import signal

from tidemill._engine import offload
from tidemill._finetune.planning import Planner
from tidemill._finetune.scores import plan


def signal_after(monkeypatch, owner, method, calls):
    real, count = getattr(owner, method), iter(range(1, 1000))

    def call(*arguments):
        real(*arguments)
        if next(count) == calls:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(owner, method, call)


def put_all_on_disk(monkeypatch):
    """A tiny model takes less memory than the disk's buffers, so no plan would."""

    def forcing(real):
        def planned(self, *arguments):
            real(self, *arguments)
            shares = self.memory.shares
            forced = offload.measure(shares, 4, streaming=False, tiers=[offload.WEIGHTS] * len(shares))
            self.budget = self.budget._replace(offload=forced)

        return planned

    monkeypatch.setattr(Planner, "_divide_memory", forcing(Planner._divide_memory))
    monkeypatch.setattr(plan.ScoringPlan, "__init__", forcing(plan.ScoringPlan.__init__))
