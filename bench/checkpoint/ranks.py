"""Two ranks of FSDP2 beside DCP async_save, and the cost of committing many ranks' indexes."""

import os
import shutil
import tempfile
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from bench.checkpoint.savers import DcpAsync, DcpProcess, Tidemill, join_group, timed
from bench.checkpoint.workload import Workload, scratch_folder
from bench.report import machine, table, target
from tidemill import _core

REPEATS = 5
TENSORS = 1000


def one_rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))
    join_group(folder, rank, 2)
    work = Workload()
    fully_shard(work.model, mesh=init_device_mesh("cpu", (2,)))
    work.start()
    # DCP's background collectives need a group that training does not use.
    savers = [
        kind(folder / kind.__name__, work.model, work.optimizer, dist.new_group())
        for kind in (DcpAsync, DcpProcess, Tidemill)
    ]
    stalls: dict[str, list[float]] = {saver.name: [] for saver in savers}
    durables: dict[str, list[float]] = {saver.name: [] for saver in savers}

    def slowest(seconds: float) -> float:
        both = torch.tensor(seconds)
        dist.all_reduce(both, dist.ReduceOp.MAX)
        return both.item()

    firsts = {saver.name: slowest(saver.first_save(work)) for saver in savers}
    for repeat in range(1, REPEATS + 1):
        for saver in savers:
            if rank == 0:
                for old in saver.folder.glob("0*"):
                    shutil.rmtree(old)
            dist.barrier()
            stall = timed(saver.save, 2 * repeat)
            durables[saver.name].append(slowest(stall + timed(saver.wait)))
            if isinstance(saver, Tidemill):  # The peer's stall is over when its call returns.
                stall = timed(saver.save, 2 * repeat + 1)
                work.backward(1)
                stall += timed(saver.fence)
                work.update()
                saver.wait()
            stalls[saver.name].append(slowest(stall))
    if rank == 0:
        *peers, ours = rows = [(median(stalls[each.name]), median(durables[each.name])) for each in savers]
        table(
            f"Two ranks of FSDP2, the slower one, in seconds (median of {REPEATS})",
            ["", "stall, long step", "to durable", "first stall"],
            [(saver.name, *row, firsts[saver.name]) for saver, row in zip(savers, rows, strict=True)],
        )
        for saver, theirs in zip(savers, peers, strict=False):
            target(f"stall / {saver.name}'s", ours[0] / theirs[0], at_most=0.1)
            target(f"to durable / {saver.name}'s", ours[1] / theirs[1], at_most=0.6)
    dist.destroy_process_group()


def commit_seconds(path: Path, ranks: int) -> float:
    """One process writes each rank's file in turn, so the ranks are simulated; the commit is the real one."""
    storage = _core.Storage.local()
    folder = _core.Folder(storage, str(path))
    draft = folder.begin(0)
    snapshotter = _core.Snapshotter("none", 1, 0, 1, False)
    shard = torch.zeros(1, 4)
    reports = []
    for rank in range(ranks):
        request = _core.Request()
        for index in range(TENSORS):
            request.add(f"model/layers.{index}.weight", shard.data_ptr(), "float32", (1, 4), (), -1, False)
            request.share_last((ranks, 4), (rank, 0), True)
        part = _core.RankPart(storage, draft, 0, rank)
        snapshotter.save(request, part.sink(), False).result()
        reports.append(part.report())
    return timed(folder.commit, draft, reports)


def main() -> None:
    print(machine("torch"))
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as name:
        seconds = {ranks: commit_seconds(Path(name) / str(ranks), ranks) for ranks in (64, 256, 1024)}
        table(
            f"The commit of simulated ranks, each with a shard of {TENSORS} tensors",
            ["ranks", "seconds", "milliseconds a rank"],
            [(ranks, each, 1000 * each / ranks) for ranks, each in seconds.items()],
        )
        torch.multiprocessing.spawn(one_rank, (Path(name),), nprocs=2)


if __name__ == "__main__":
    main()
