"""How memory and time grow: over many saves, with bytes, and with the number of tensors."""

import re
import shutil
from pathlib import Path
from statistics import median

import torch

import tidemill
from bench.checkpoint.savers import drop_from_cache, timed
from bench.report import table, target

MIB = 1 << 20


def _status(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def _reset_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def memory(folder: Path) -> None:
    staging = 32
    weights = [torch.nn.Parameter(torch.randn(1024, 2048)) for _ in range(4)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    state = {"weights": weights, "optimizer": optimizer}
    base = _reset_peak()
    peaks = {}
    with tidemill.Checkpointer(folder, keep=2, staging_bytes=staging * MIB) as ckpt:
        for step in range(1, 201):
            ckpt.save(step, state)
            optimizer.step()
            peaks[step] = _status("VmHWM") - base
    base = _reset_peak()
    ckpt.restore(state)
    restoring = _status("VmHWM") - base
    table(
        f"Extra memory in MiB: 96 MiB of state, {staging} MiB of staging, a save every step",
        ["peak by save 20", "peak by save 200", "peak in restore"],
        [[peaks[20], peaks[200], restoring]],
    )
    target("extra memory beyond staging, MiB", peaks[200] - staging, at_most=64)
    target("extra memory in restore, MiB", restoring, at_most=64)


def scaling(folder: Path) -> None:
    def measure(count: int, elements: int) -> tuple[float, float]:
        state = {f"t{index}": tensor for index, tensor in enumerate(torch.randn(count, elements))}
        saves, restores = [], []
        for _ in range(3):
            shutil.rmtree(folder, ignore_errors=True)
            with tidemill.Checkpointer(folder) as ckpt:
                saves.append(timed(lambda: ckpt.save(0, state).wait()))
                drop_from_cache(folder)
                restores.append(timed(ckpt.restore, state))
        return median(saves), median(restores)

    cases = {
        "128 MiB in 32 tensors": (32, MIB),
        "1,280 MiB in 320 tensors": (320, MIB),
        "10,000 tensors of 1 KiB": (10_000, 256),
        "100,000 tensors of 1 KiB": (100_000, 256),
    }
    times = [measure(*case) for case in cases.values()]
    table(
        "Growth, in seconds",
        ["state", "to durable", "cold restore"],
        [(a, *b) for a, b in zip(cases, times, strict=True)],
    )
    for what, (small, large) in (("bytes", times[:2]), ("tensors", times[2:])):
        save, restore = (after / before for before, after in zip(small, large, strict=True))
        print(f"ten times the {what}: {save:.1f} times as long to save, {restore:.1f} to restore")
