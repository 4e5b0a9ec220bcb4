"""The Engine's peak memory through loading, steps, a checkpoint, resuming in a new process, and export."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import LlamaConfig

from bench import report
from bench.engine.workload import llama, random_batches
from tidemill import Checkpointer, Engine
from tidemill._engine.hf.export import export
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import resolve
from tidemill._engine.memory import Most
from tidemill._finetune.options import Setup
from tidemill._finetune.planning import Planner

Result = TypeVar("Result")
GIB = 2**30
TOKENS = 64
STAGING = 64 << 20
# These are measurements of what a run needs. It would otherwise also spend memory that is to spare.
NOTHING_KEPT = Most(0, 0)
MODES: dict[str, tuple[int, dict[str, Any]]] = {
    "streaming, bf16": (12, {"dtype": "bfloat16", "update": "streaming", "max_grad_norm": None}),
    "deferred, bf16": (14, {"dtype": "bfloat16"}),
    "deferred, float32": (16, {"dtype": "float32"}),
}


def status(key: str) -> int:
    found = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_model(folder: Path, config: LlamaConfig) -> int:
    shapes = {weight.name: weight.shape for weight in Skeleton(config).weights}
    noise = 0.02 * torch.randn(2 * max(shape.numel() for shape in shapes.values()))

    def read(name: str) -> torch.Tensor:
        shape, start = shapes[name], int(torch.randint(len(noise) // 2, ()))
        return torch.ones(shape) if len(shape) == 1 else noise[start : start + shape.numel()].view(shape)

    export(folder, config, read, dtype="bfloat16")
    return sum(shape.numel() for shape in shapes.values())


def train(folder: Path, options: dict[str, Any]) -> tuple[float, list[tuple[str, float]]]:
    """Saves after two steps, or resumes from there. Gives the third step's loss, and what took how long."""
    times = []

    def timed(name: str, action: Callable[[], Result]) -> Result:
        start = time.perf_counter()
        result = action()
        times.append((name, time.perf_counter() - start))
        return result

    engine = timed("load", lambda: Engine.from_pretrained(folder / "model", device="cpu", **options))
    engine._runner.most = NOTHING_KEPT
    batches = random_batches(3, 1, TOKENS, engine.config.vocab_size)
    with Checkpointer(folder / "checkpoints", staging_bytes=STAGING) as checkpointer:
        resumed = bool(checkpointer.steps())
        if resumed:
            timed("restore", lambda: checkpointer.restore({"engine": engine}))
        else:
            timed("two steps", lambda: [engine.step([batch]) for batch in batches[:2]])
            checkpointer.save(2, {"engine": engine})
        loss = timed("third step", lambda: engine.step(batches[2:])).loss
        timed("rest of the checkpoint", checkpointer.wait)
    if resumed:
        timed("export", lambda: engine.save_pretrained(folder / "out", dtype="bfloat16"))
    return loss, times


def planned_bytes(folder: Path, options: dict[str, Any]) -> tuple[float, float]:
    """What `tidemill plan` prints for this process: in all, and apart from the per-parameter state."""
    update = options.get("update", "deferred")
    setup = Setup(
        model=str(folder / "model"),
        seq_len=TOKENS,
        batch_size=1,
        micro_batch_size=1,
        freeze=[],
        device="cpu",
        dtype=options["dtype"],
        update=update,
        device_memory=None,
        host_memory=None,
        staging_memory=STAGING,
        fuse=True,
        compile=False,
    )
    plan = Planner(setup, resolve(setup.model).config).plan(TOKENS)
    total = plan.host_bytes + plan.staging_bytes
    return total, total - plan.state_bytes - (plan.gradient_bytes if update == "deferred" else 0)


@dataclass
class Measurement:
    planned: float
    buffers: float
    loss: float
    times: list[tuple[str, float]]
    peak: int


def measure(folder: Path, options: dict[str, Any]) -> Measurement:
    return Measurement(*planned_bytes(folder, options), *train(folder, options), status("VmHWM"))


def host_memory(config: LlamaConfig, modes: list[str], scratch: Path | None) -> None:
    rows = []
    for mode in modes:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            parameters = write_model(Path(folder, "model"), config)
            first, resumed = (in_new_process(measure, Path(folder), MODES[mode][1]) for _ in range(2))
        if first.loss != resumed.loss:
            raise SystemExit(f"the resumed run's loss is {resumed.loss}, not {first.loss}")
        print(
            f"{mode}: "
            + "; ".join(f"{name} {seconds:.1f} s" for name, seconds in first.times + resumed.times)
        )
        peak = max(first.peak, resumed.peak)
        rest = (peak - first.buffers) / parameters
        rows.append((mode, peak / GIB, first.planned / GIB, first.buffers / GIB, rest))
    header = [
        "",
        "peak, GiB",
        "planned, GiB",
        "of that, libraries and buffers",
        "peak less those, bytes a parameter",
    ]
    report.table(f"Peak resident memory, {parameters / 1e6:.0f}M parameters", header, rows)
    for mode, *_, each in rows:
        report.target(f"bytes a parameter, {mode}", each, at_most=MODES[mode][0])


def device_memory(layers: int, rows: int, cap: int | None) -> tuple[float, float]:
    """In MiB: the pipeline's buffers, and how far the process's peak lies above its size after the step."""
    config = llama(64, 128, layers, 32000)
    engine = Engine.from_config(config, device="cpu", device_memory=cap)
    engine._runner.most = NOTHING_KEPT
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    engine.step(random_batches(rows, 1, 512, config.vocab_size))
    return engine._pipeline.device_bytes / 2**20, (status("VmHWM") - status("VmRSS")) / 2**20


def growth() -> None:
    cases = [(4, 2, None), (32, 2, None), (4, 2, 64 << 20), (32, 2, 64 << 20), (4, 16, None)]
    results = [device_memory(*case) for case in cases]
    report.table(
        "The CPU device's memory in MiB, with a vocabulary of 32,000",
        ["layers", "tokens", "device_memory", "buffers", "PyTorch's working tensors"],
        [
            (layers, 512 * rows, cap >> 20 if cap else "none", *result)
            for (layers, rows, cap), result in zip(cases, results, strict=True)
        ],
    )
    report.target("buffers under a cap, at 8 times the depth", results[3][0] / results[2][0], at_most=1)
    report.target("working tensors at 8 times the tokens", results[4][1] / results[0][1], at_most=1.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--large", action="store_true", help="1.4B parameters: 19 GiB of memory, 20 GB of disk"
    )
    parser.add_argument("--scratch", type=Path, help="where the files go; it must not be held in memory")
    arguments = parser.parse_args()
    print(report.machine("torch", "transformers"))
    if arguments.large:
        host_memory(llama(2048, 5632, 25, 32000), ["streaming, bf16"], arguments.scratch)
    else:
        host_memory(llama(768, 2048, 12, 16384), list(MODES), arguments.scratch)
        growth()


if __name__ == "__main__":
    main()
