"""Training with the state on disk: the step against its compute and its disk traffic, and a save's cost.

The disk's speed is measured in the same run, with direct I/O. DeepSpeed's NVMe offload is measured if it is
installed; it compiles its extensions, which needs ninja and libaio. `--large` instead trains a model whose
state is larger than most machines' memory, kills it and resumes it. That needs 55 GB of disk space.
"""

import argparse
import gc
import mmap
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench import report
from bench.engine.memory import GIB, NOTHING_KEPT, in_new_process, status
from bench.engine.workload import Batches, checkpointed_model, llama, race, random_batches, ratio
from tidemill import Checkpointer, Engine
from tidemill._core import HostOptimizer

MIB = 2**20
CONFIG = llama(1024, 2816, 12, 8192)
LARGE = llama(2048, 5632, 37, 32000)
LARGE_CAP = 8 * GIB
STREAMING = {"update": "streaming", "max_grad_norm": None}
MODES: dict[str, tuple[int, dict[str, Any]]] = {
    "moments, deferred": (1, {}),
    "everything, deferred": (4, {}),
    "everything, streaming": (4, STREAMING),
}


def direct_speeds(folder: Path, size: int = 2 * GIB, threads: int = 8) -> tuple[float, float]:
    """Bytes a second, reading and overwriting a file in requests of 1 MiB: the best of three passes."""
    descriptor = os.open(folder / "probe", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    memory = mmap.mmap(-1, threads * MIB, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(len(memory)))

    def share(call: Callable[..., int], thread: int) -> None:
        buffer = memoryview(memory)[thread * MIB : (thread + 1) * MIB]
        for offset in range(thread * MIB, size, threads * MIB):
            call(descriptor, [buffer], offset)

    try:
        os.posix_fallocate(descriptor, 0, size)
        with ThreadPoolExecutor(threads) as pool:
            passes = {
                call.__name__: partial(
                    lambda call: list(pool.map(partial(share, call), range(threads))), call
                )
                for call in (os.pwritev, os.preadv)
            }
            seconds = race(passes, 3)
    finally:
        os.close(descriptor)
        (folder / "probe").unlink()
    return size / min(seconds["preadv"]), size / min(seconds["pwritev"])


def moved_since(optimizer: HostOptimizer, before: Sequence[int]) -> list[int]:
    return [now - then for now, then in zip(optimizer.disk_traffic, before, strict=True)]


def traffic_seconds(moved: Sequence[float], speeds: Sequence[float]) -> float:
    return sum(size / speed for size, speed in zip(moved, speeds, strict=True))


def make_engine(folder: Path | None, tier: int = 0, **options: Any) -> Engine:
    """Every layer makes all its trips, as it would on a full GPU."""
    gc.collect()
    on_disk = {"offload_dir": folder, "_tiers": tier} if folder else {}
    engine = Engine.from_config(CONFIG, device="cpu", dtype="float32", **on_disk, **options)
    engine._runner.most = NOTHING_KEPT
    return engine


def run_steps(engine: Engine, batches: Batches, count: int) -> None:
    """Several in a row, so that each deferred update but the last overlaps the next step."""
    for _ in range(count):
        engine.step(batches)
    engine._state.optimizer.wait()


def steps(folder: Path, rounds: int) -> None:
    """Compute is the same step with the state in memory."""
    rows: list[tuple[Any, ...]] = []
    for name, (tier, options) in MODES.items():
        engines = {"memory": make_engine(None, **options), "disk": make_engine(folder, tier, **options)}
        optimizer = engines["disk"]._state.optimizer
        run_steps(engines["disk"], random_batches(1, 1, 8, CONFIG.vocab_size), 1)
        for tokens, count in ((2, 3), (128, 3), (1024, 1)):
            batches = random_batches(1, 1, tokens, CONFIG.vocab_size)
            speeds, before = direct_speeds(folder), optimizer.disk_traffic
            seconds = race(
                {key: partial(run_steps, each, batches, count) for key, each in engines.items()}, rounds
            )
            moved = [size / count / (rounds + 1) for size in moved_since(optimizer, before)]
            traffic = traffic_seconds(moved, speeds)
            bounds = [max(each, count * traffic) for each in seconds["memory"]]
            compute, step = (median(times) / count for times in seconds.values())
            rows.append(
                (name, tokens, sum(moved) / 1e9, compute, traffic, step, ratio(seconds["disk"], bounds))
            )
        del engines, optimizer
    print(f"The disk last read {speeds[0] / 1e9:.2f} GB/s and wrote {speeds[1] / 1e9:.2f} GB/s.")
    header = ["on disk", "tokens", "GB moved", "compute", "disk traffic", "step", "step / the larger"]
    report.table("Seconds a step, for a Llama of 171M parameters in float32", header, rows)
    for name, tokens, *_, over in rows:
        report.target(
            f"step over the larger of compute and traffic ({name}, {tokens} tokens)", over, at_most=1.15
        )


def updates(folder: Path, rounds: int) -> None:
    """With no step beside it, so that only the disk and the update's own work count."""
    rows = []
    batches = random_batches(1, 1, 2, CONFIG.vocab_size)
    for name, tier in (("moments", 1), ("everything", 4)):
        engine = make_engine(folder, tier)
        optimizer, speeds = engine._state.optimizer, direct_speeds(folder)
        run_steps(engine, batches, 2)
        rates, over = [], []
        for _ in range(3 * rounds):
            engine.step(batches)
            start, before = time.perf_counter(), optimizer.disk_traffic
            optimizer.wait()
            seconds = time.perf_counter() - start
            moved = moved_since(optimizer, before)
            rates.append(sum(moved) / seconds / 1e9)
            over.append(seconds / traffic_seconds(moved, speeds))
        rows.append((name, speeds[0] / 1e9, speeds[1] / 1e9, median(rates), median(over)))
        del engine, optimizer
    header = ["on disk", "disk reads", "disk writes", "update", "its time / the disk's"]
    report.table("The update alone, in GB/s", header, rows)
    report.target("update over its disk traffic", max(row[-1] for row in rows), at_most=1.15)


class Sleeper:
    """Layers that take time but no core, as on a GPU. Backward takes three times as long as forward."""

    def __init__(self, seconds: float, layers: int) -> None:
        self.forward_seconds = seconds / layers / 4
        self.slept = 0.0

    def embed(self) -> bool:
        return True

    def forward(self, _: int, times: int = 1) -> None:
        start = time.perf_counter()
        time.sleep(times * self.forward_seconds)
        self.slept += time.perf_counter() - start

    def backward(self, layer: int) -> None:
        self.forward(layer, 3)

    def loss(self) -> None:
        pass

    def embed_backward(self) -> None:
        pass


def simulated(folder: Path, rounds: int) -> None:
    """The schedule alone. The CPU device's copies and the update still share the cores."""
    rows: list[tuple[Any, ...]] = []
    for name, (tier, options) in MODES.items():
        engine = make_engine(folder, tier, **options)
        optimizer, speeds = engine._state.optimizer, direct_speeds(folder)
        run_steps(engine, random_batches(1, 1, 2, CONFIG.vocab_size), 1)
        traffic, over = 0.0, []
        for share in (0, 1, 5):
            layers = Sleeper(share * traffic, CONFIG.num_hidden_layers)
            step = partial(engine._pipeline.step, layers, 0, 256, 0, 2**30, 1e-5)
            step()  # So that every timed step meets the update of the one before.
            layers.slept, start, before = 0.0, time.perf_counter(), optimizer.disk_traffic
            for _ in range(rounds):
                step()
            seconds = time.perf_counter() - start
            traffic = traffic_seconds(moved_since(optimizer, before), speeds) / rounds
            over.append(seconds / max(layers.slept, rounds * traffic))
        rows.append((name, *over))
        del engine, optimizer, step
    header = ["on disk", "no compute", "as much as traffic", "five times as much"]
    report.table("Simulation, with layers that sleep: step / the larger of compute and traffic", header, rows)


def peak_while(action: Callable[[], object]) -> tuple[int, float]:
    """The peak resident memory, and the seconds."""
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    action()
    return status("VmHWM"), time.perf_counter() - start


def one_save(folder: Path, tier: int) -> tuple[float, ...]:
    engine = make_engine(folder / "state" if tier else None, tier)
    three_steps = partial(run_steps, engine, random_batches(1, 1, 128, CONFIG.vocab_size), 3)
    three_steps()
    alone, seconds_alone = peak_while(three_steps)
    with tempfile.TemporaryDirectory(dir=folder) as run, Checkpointer(run) as checkpointer:
        handle = checkpointer.save(1, {"engine": engine})
        beside, seconds_beside = peak_while(three_steps)
        rest, _ = peak_while(checkpointer.wait)
        _, restore = peak_while(lambda: checkpointer.restore({"engine": engine}))
    extra = (max(beside, rest) - alone) / MIB
    stats = handle.stats
    return extra, seconds_beside - seconds_alone, stats.stall_seconds, stats.durable_seconds, restore


def saving(folder: Path, _: int) -> None:
    tiers = {"nothing": 0, "moments": 1, "everything": 4}
    rows: list[tuple[Any, ...]] = [
        (name, *in_new_process(one_save, folder, tier)) for name, tier in tiers.items()
    ]
    header = ["on disk", "extra MiB", "seconds added", "of which stalled", "seconds to durable", "to restore"]
    report.table("One save of 2 GB beside three steps", header, rows)
    # The encoders and the file's writer have scratch of their own, whatever the state's size.
    report.target("extra MiB while saving state on disk", max(row[1] for row in rows[1:]), at_most=64)


def deepspeed_seconds(folder: Path, tokens: list[int], rounds: int) -> list[float]:
    """ZeRO-3 with the optimizer's state on NVMe, which there includes the masters and the gradients."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=0, world_size=1)
    import deepspeed

    offload: dict[str, Any] = {
        "device": "nvme",
        "nvme_path": str(folder),
        "pipeline_read": True,
        "pipeline_write": True,
    }
    offload["buffer_count"] = 16  # With the default, the pipelined swapper runs out.
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, "sub_group_size": 10**7, "offload_optimizer": offload},
        "aio": {"block_size": MIB, "queue_depth": 8, "intra_op_parallelism": 2},
    }
    model = checkpointed_model(CONFIG, "cpu", torch.float32)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]

    def step(batches: Batches) -> None:
        engine.backward(engine(**batches[0], use_cache=False).loss)
        engine.step()

    batches = {str(count): random_batches(1, 1, count, CONFIG.vocab_size) for count in tokens}
    seconds = race({key: partial(step, each) for key, each in batches.items()}, rounds)
    return [median(times) for times in seconds.values()]


def peer(folder: Path, rounds: int) -> None:
    if find_spec("deepspeed") is None:
        print("DeepSpeed is not installed, so it was not measured.")
        return
    tokens = [2, 128, 1024]
    with tempfile.TemporaryDirectory(dir=folder) as own:
        theirs = in_new_process(deepspeed_seconds, Path(own), tokens, rounds)
    engine = make_engine(folder, 4)
    batches = {str(count): random_batches(1, 1, count, CONFIG.vocab_size) for count in tokens}
    seconds = race({key: partial(run_steps, engine, each, 1) for key, each in batches.items()}, rounds)
    ours = map(median, seconds.values())
    rows = [(count, a, b, a / b) for count, a, b in zip(tokens, theirs, ours, strict=True)]
    header = ["tokens", "DeepSpeed, optimizer on disk", "tidemill, everything on disk", "ratio"]
    report.table("Seconds a step, with the whole update", header, rows)


def train_large(folder: Path, parent: Connection) -> None:
    """Saves after two steps, or resumes from there. After the fourth, it waits to be killed."""

    def timed(name: str, action: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = action()
        parent.send((name, time.perf_counter() - start, status("VmHWM"), getattr(result, "loss", None)))
        return result

    options = {"device": "cpu", "offload_dir": folder / "state", "host_memory": LARGE_CAP}
    engine = timed("start", lambda: Engine.from_config(LARGE, **options))
    batches = random_batches(4, 1, 64, LARGE.vocab_size)
    checkpointer = Checkpointer(folder / "checkpoints")
    if resumed := bool(checkpointer.steps()):
        timed("restore", lambda: checkpointer.restore({"engine": engine}))
    for step in range(engine.steps + 1, 5):
        timed(f"step {step}", partial(engine.step, [batches[step - 1]]))
        if step == 2:
            checkpointer.save(step, {"engine": engine})
    if not resumed:
        timed("rest of the checkpoint", checkpointer.wait)
    parent.send(None)
    while True:
        engine.step(batches[:1])


def large(folder: Path) -> None:
    rows = []
    context = multiprocessing.get_context("spawn")
    for run in ("first", "resumed"):
        ours, theirs = context.Pipe()
        process = context.Process(target=train_large, args=(folder, theirs))
        process.start()
        theirs.close()
        try:
            for name, seconds, peak, loss in iter(ours.recv, None):
                rows.append((run, name, seconds, peak / GIB, "" if loss is None else repr(loss)))
            time.sleep(1)  # Into the next update.
        finally:
            process.kill()
            process.join()
        (left,) = (folder / "state").iterdir()
        print(f"The {run} run was killed, and left {left.stat().st_size / 1e9:.1f} GB of state.", flush=True)
    report.table("A Llama of 2.03B parameters in float32", ["run", "", "seconds", "peak GiB", "loss"], rows)
    losses = [{row[-1] for row in rows if row[1] == f"step {step}"} for step in (3, 4)]
    report.target("resumed steps whose loss differs", sum(len(each) - 1 for each in losses), at_most=0)
    report.target("peak GiB", max(row[3] for row in rows), at_most=LARGE_CAP / GIB)


def main() -> None:
    parts = {"update": updates, "steps": steps, "simulated": simulated, "saving": saving, "peer": peer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--folder", help="on the drive to measure; the default is the temporary folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    print(report.machine("torch", "transformers", *["deepspeed"] * bool(find_spec("deepspeed"))))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.large:
            return large(Path(folder))
        for name in arguments.parts or parts:
            parts[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
