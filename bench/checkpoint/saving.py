"""The Checkpointer beside torch.save, safetensors and torch.distributed.checkpoint."""

import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

from bench.checkpoint import durable, limits
from bench.checkpoint.chart import chart
from bench.checkpoint.savers import (
    Dcp,
    DcpAsync,
    DcpProcess,
    Safetensors,
    Saver,
    Tidemill,
    TorchSave,
    drop_from_cache,
    join_group,
    timed,
)
from bench.checkpoint.workload import Workload, scratch_folder
from bench.report import RESULTS, gpu_parser, machine, record, table, target

COLUMNS = ["stall, long step", "stall, step at once", "to durable", "cold restore"]


def peers(work: Workload) -> list[type[Saver]]:
    return [TorchSave, Safetensors, Dcp, DcpAsync, *([DcpProcess] if work.device == "cpu" else [])]


def one_save(work: Workload, folder: Path, repeats: int) -> None:
    """The savers take turns, so that a slow spell of the disk hits them alike."""
    savers = [kind(folder / kind.__name__, work.model, work.optimizer) for kind in [*peers(work), Tidemill]]
    times: dict[str, dict[str, list[float]]] = {saver.name: defaultdict(list) for saver in savers}
    sizes = {}
    firsts = {saver.name: saver.first_save(work) for saver in savers}
    for repeat in range(1, repeats + 1):
        for saver in savers:
            row = times[saver.name]
            shutil.rmtree(saver.folder, ignore_errors=True)
            returned = timed(saver.save, 3 * repeat)
            row["to durable"].append(returned + timed(saver.wait))
            sizes[saver.name] = sum(path.stat().st_size for path in saver.folder.rglob("*")) / 1e9
            drop_from_cache(saver.folder)
            row["cold restore"].append(timed(saver.restore) + timed(work.settle))
            if not isinstance(saver, Tidemill):  # What the loop does next makes no difference to these.
                row["stall, long step"].append(returned)
                row["stall, step at once"].append(returned)
                continue
            for offset, (column, sequences) in enumerate(
                [("stall, step at once", 0), ("stall, long step", 1)], 1
            ):
                stall = timed(saver.save, 3 * repeat + offset)
                if sequences:
                    work.backward(2 if work.device == "cpu" else 64)
                row[column].append(stall + timed(saver.fence))
                work.update()
                saver.wait()
    for saver in savers:
        saver.close()
        shutil.rmtree(saver.folder)

    result = {name: {column: median(row[column]) for column in COLUMNS} for name, row in times.items()}
    table(
        f"One checkpoint from {work.device}, in seconds (median of {repeats})",
        ["", *COLUMNS, "GB", "first stall"],
        [[name, *row.values(), sizes[name], firsts[name]] for name, row in result.items()],
    )
    record(f"checkpoint-{work.device}", result)
    hardware = machine() + ("" if work.device == "cpu" else f" and one {torch.cuda.get_device_name()}")
    figures = {name: row | {"GB": sizes[name]} for name, row in result.items()}
    # safetensors stores the tensors' bytes and little else.
    (RESULTS / f"checkpoint-{work.device}.svg").write_text(chart(figures, sizes[Safetensors.name], hardware))
    ours = result.pop("tidemill")
    long_step, at_once, to_durable, restore = COLUMNS
    target(
        "stall in a long step / torch.save's", ours[long_step] / result["torch.save"][long_step], at_most=0.01
    )
    print(f"first stall / torch.save's: {firsts[Tidemill.name] / result['torch.save'][long_step]:.3f}")
    target(
        "stall at once / the fastest peer's",
        ours[at_once] / min(row[at_once] for row in result.values()),
        at_most=1,
    )
    if work.device != "cpu":
        target("stall at once / a raw pinned copy", ours[at_once] / work.raw_copy_seconds(), at_most=1)
    for column, bound in ((to_durable, 0.8), (restore, 1)):
        target(
            f"{column} / the fastest peer's",
            ours[column] / min(row[column] for row in result.values()),
            at_most=bound,
        )


def whole_run(work: Workload, folder: Path, steps: int, every: int, repeats: int) -> None:
    """The savers take turns, since a shared machine's speed drifts by more than some of them differ."""

    def run(saver: Saver) -> None:
        for step in range(1, steps + 1):
            work.backward(1)
            work.update()
            if step % every == 0:
                saver.save(step)
        saver.close()

    def measure(kind: type[Saver]) -> float:
        seconds = timed(run, kind(folder / "run", work.model, work.optimizer))
        shutil.rmtree(folder / "run", ignore_errors=True)
        return seconds

    kinds: list[type[Saver]] = [Saver, *peers(work), Tidemill]
    rounds = [{kind.name: measure(kind) for kind in kinds} for _ in range(repeats)]
    times = {kind.name: sorted(each[kind.name] for each in rounds) for kind in kinds}
    result = {name: median(seconds) for name, seconds in times.items()}
    table(
        f"A run of {steps} steps of 256 tokens, saving every {every}, until the last save is durable",
        ["", f"seconds, median of {repeats}", "least", "most"],
        [(name, result[name], seconds[0], seconds[-1]) for name, seconds in times.items()],
    )
    ours = result[Tidemill.name]
    fastest = min(result[kind.name] for kind in peers(work))
    target(f"run saving every {every} / the fastest peer's", ours / fastest, at_most=1)
    if every == 1:
        target("speed-up over blocking DCP, saving every step", result[Dcp.name] / ours, at_least=2.2)


def main() -> None:
    parser = gpu_parser(__doc__)
    parts = ["limits", "save", "durable", "run"]
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--every", type=int, nargs="+", default=[3, 1])
    args = parser.parse_args()
    print(machine("torch", "safetensors"))
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as name:
        folder = Path(name)
        if "limits" in args.parts:
            limits.memory(folder / "memory")
            limits.scaling(folder / "scaling")
        if {"save", "durable", "run"} & set(args.parts):
            work = Workload(args.device, small=args.small)
            work.start()
            if work.device == "cpu":
                join_group(folder)
            if "save" in args.parts:
                one_save(work, folder, args.repeats)
            if "durable" in args.parts:
                durable.compare(work, folder, args.repeats)
            for every in args.every if "run" in args.parts else ():
                whole_run(work, folder, args.steps, every, args.repeats)


if __name__ == "__main__":
    main()
