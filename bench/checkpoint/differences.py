"""What `differences=True` does to a save's stall, its time to durable, restores and memory.

The states are synthetic: normal values that take a random walk. So every tile gains from a difference,
which is the worst case for the time of a restore.
`codec.differences` measures the sizes on real training.
"""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import tidemill
from bench.checkpoint.limits import _reset_peak, _status
from bench.checkpoint.savers import drop_from_cache, timed
from bench.checkpoint.workload import scratch_folder
from bench.report import machine, table, target
from tidemill._checkpoint.handle import SaveHandle

SAVES, TENSORS, SHAPE, REPEATS = 16, 16, (2048, 2048), 3
State = dict[str, torch.Tensor]
# The dtype that is saved, and the size of a step.
KINDS = {
    "float32": (torch.float32, 1e-4),
    "bf16": (torch.bfloat16, 1e-4),
    "bf16, few values change": (torch.bfloat16, 3e-7),
}


class Run:
    def __init__(self, folder: Path, kind: str, differences: bool) -> None:
        self.folder = folder
        self._dtype, self._stride = KINDS[kind]
        self._ckpt = tidemill.Checkpointer(folder, differences=differences)
        self._random = torch.Generator().manual_seed(0)
        self._weights = {f"w{index}": self._noise(0.02) for index in range(TENSORS)}
        self._handles: list[SaveHandle] = []
        self.rewriting_seconds = self.rewriting_memory = 0.0

    def _noise(self, size: float) -> torch.Tensor:
        return torch.randn(SHAPE, generator=self._random) * size

    def _next_state(self) -> State:
        self._weights = {name: each + self._noise(self._stride) for name, each in self._weights.items()}
        return {name: each.to(self._dtype) for name, each in self._weights.items()}

    def save_twice(self) -> None:
        """The second save begins in the middle of the rewriting that the first has set off."""
        states = [self._next_state(), self._next_state()]
        base = _reset_peak()
        for state in states:
            self._handles.append(self._ckpt.save(len(self._handles), state))
            self._handles[-1].wait()
            time.sleep(0.05)
        self.rewriting_seconds += timed(self._ckpt.wait)
        if len(self._handles) > 4:  # By then the staging memory has its full size.
            self.rewriting_memory = max(self.rewriting_memory, _status("VmHWM") - base)

    def saves(self) -> tuple[float, float]:
        """The stall and the time to durable of those that met the rewriting."""
        stats = [handle.stats for handle in self._handles[3::2]]
        return median(each.stall_seconds for each in stats), median(each.durable_seconds for each in stats)

    def cold_restore(self, step: int, into: State) -> float:
        drop_from_cache(self.folder)
        return timed(self._ckpt.restore, into, step)

    def close(self) -> None:
        self._ckpt.close()
        shutil.rmtree(self.folder)


def measure(scratch: Path, kind: str) -> None:
    runs = [Run(scratch / name, kind, name == "differences") for name in ("plain", "differences")]
    for _ in range(SAVES // 2):
        for run in runs:
            run.save_twice()
    into = {f"w{index}": torch.zeros(SHAPE, dtype=KINDS[kind][0]) for index in range(TENSORS)}
    restores: list[list[float]] = [[], []]
    for step in range(SAVES):
        rounds = [[run.cold_restore(step, into) for run in runs] for _ in range(REPEATS)]
        for times, its in zip(restores, zip(*rounds, strict=True), strict=True):
            times.append(median(its))
    rows = [
        [
            *run.saves(),
            median(times[-2:]),
            max(times),
            sum(file.stat().st_size for file in run.folder.rglob("*.tide")) / 1e9,
            run.rewriting_seconds / (SAVES - 2),
        ]
        for run, times in zip(runs, restores, strict=True)
    ]
    megabytes = sum(each.nbytes for each in into.values()) / 1e6
    table(
        f"{kind}: {SAVES} checkpoints of {megabytes:.0f} MB, in seconds",
        ["", "stall", "to durable", "restore the newest", "slowest restore", "stored, GB", "rewriting one"],
        [[run.folder.name, *row] for run, row in zip(runs, rows, strict=True)],
    )
    plain, different = rows
    # Two equal runs differ by up to a fifth on a shared machine.
    for column, name in enumerate(["stall", "time to durable", "restoring the newest"]):
        target(f"{kind}: {name}, with / without", different[column] / plain[column], at_most=1.2)
    target(f"{kind}: slowest restore / a plain one", different[3] / median(restores[0]), at_most=3)
    target(f"{kind}: extra memory while saving and rewriting, MiB", runs[1].rewriting_memory, at_most=64)
    for run in runs:
        run.close()


def main() -> None:
    print(machine("torch"))
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        for kind in KINDS:
            measure(Path(scratch), kind)


if __name__ == "__main__":
    main()
