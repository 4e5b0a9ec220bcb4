"""What a small save costs in a folder that keeps 5,000 checkpoints, beside one that keeps 50."""

import itertools
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import tidemill
from bench.checkpoint.workload import scratch_folder
from bench.report import machine, table, target

FEW, MANY = 50, 5000
# Enough for the mean to include the saves that list the large folder again.
SAVES = 100


def mean_milliseconds(folder: Path, kept: int, options: dict[str, Any]) -> float:
    """Until durable and pruned. Copies of one checkpoint stand in for the earlier saves."""
    state = {"w": torch.zeros(10)}
    with tidemill.Checkpointer(folder) as ckpt:
        first = ckpt.save(1, state).wait()
    for step in range(2, kept + 1):
        shutil.copytree(first, folder / f"{step:06}-step-{step}")
    steps = itertools.count(kept + 1)
    with tidemill.Checkpointer(folder, **options) as ckpt:
        ckpt.save(next(steps), state).wait()
        seconds = 0.0
        for step in itertools.islice(steps, SAVES):
            start = time.perf_counter()
            path = ckpt.save(step, state).wait()
            ckpt.wait()
            seconds += time.perf_counter() - start
            if kept == FEW and options.get("keep") != kept:
                shutil.rmtree(path)  # Or the small folder would triple.
    shutil.rmtree(folder)
    return seconds / SAVES * 1000


def main() -> None:
    print(machine("torch"))
    policies = {
        "keep=None": lambda kept: {},
        "keep=N": lambda kept: {"keep": kept},
        "keep=3, keep_every=1": lambda kept: {"keep": 3, "keep_every": 1},
    }
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        rows = {
            name: [mean_milliseconds(Path(scratch, "run"), kept, options(kept)) for kept in (FEW, MANY)]
            for name, options in policies.items()
        }
    table(
        f"One small save, in milliseconds (mean of {SAVES})",
        ["", f"N = {FEW} kept", f"N = {MANY:,} kept"],
        [(name, *row) for name, row in rows.items()],
    )
    for name, (few, many) in rows.items():
        target(f"{name}: {MANY:,} kept / {FEW} kept", many / few, at_most=3)


if __name__ == "__main__":
    main()
