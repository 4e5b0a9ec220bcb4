"""Two ranks with a core each, on the CPU and over gloo, beside one process and FSDP2 with CPU offload."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import LlamaConfig

from bench import report
from bench.checkpoint.savers import join_group
from bench.engine.workload import (
    TorchTrainer,
    checkpointed_model,
    llama,
    race,
    random_batches,
    ratio,
    whole_step,
)
from tidemill import Engine
from tidemill._engine.memory import Most

RANKS = 2


def fsdp2(config: LlamaConfig, *, recompute: bool) -> TorchTrainer:
    model = checkpointed_model(config, "cpu", torch.float32)
    if not recompute:
        model.gradient_checkpointing_disable()
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    return TorchTrainer(model, "cpu")


def engine(config: LlamaConfig, *, recompute: bool, **options: Any) -> Engine:
    torch.manual_seed(0)
    made = Engine.from_config(config, device="cpu", threads=1, **options)
    # No layer is resident, so each is gathered as often as FSDP2 gathers it.
    made._runner.most = Most(0 if recompute else None, 0)
    return made


def in_turn(step: Callable[[], object] | None) -> None:
    """A turn lasts until the slower rank has ended."""
    if step:
        step()
    dist.barrier()


def held_and_uploaded(made: Engine, batches: Any) -> tuple[int, int]:
    """The bytes of the host state, and those that a step copies to the device."""
    before = made._pipeline.uploaded_bytes
    whole_step(made, batches)
    return made._state.optimizer.state_bytes, made._pipeline.uploaded_bytes - before


def one_rank(rank: int, folder: Path, arguments: argparse.Namespace) -> None:
    config, length = (llama(64, 128, 3, 256), 16) if arguments.small else (llama(512, 1408, 8, 8192), 512)
    batches = random_batches(RANKS, 2, length, config.vocab_size)
    tokens, mine = RANKS * 2 * length, batches[rank::RANKS]
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])  # Before any thread that works is made.
    join_group(folder, rank, RANKS)

    rows = []
    for name, recompute in (("recomputed", True), ("kept", False)):
        shared = engine(config, recompute=recompute, group=dist.group.WORLD)
        alone = engine(config, recompute=recompute)
        steps = {
            "one": partial(whole_step, alone, batches) if rank == 0 else None,
            "two": partial(whole_step, shared, mine),
            "fsdp2": partial(fsdp2(config, recompute=recompute).step, mine),
            # Cores that share a cache, or are threads of one, do not give twice the speed even to this.
            "apart": partial(whole_step, alone, mine),
        }
        dist.barrier()
        seconds = race({key: partial(in_turn, step) for key, step in steps.items()}, arguments.rounds)
        rates = [tokens / median(times) for times in seconds.values()]
        rows.append((name, *rates, *(ratio(seconds[peer], seconds["two"]) for peer in ("one", "fsdp2"))))

    shares: list[Any] = [None] * RANKS
    dist.all_gather_object(shares, held_and_uploaded(shared, mine))
    if rank == 0:
        print_results(rows, shares, held_and_uploaded(alone, batches), tokens)
    dist.barrier()
    dist.destroy_process_group()


def print_results(rows: list[Any], shares: list[Any], whole: tuple[int, int], tokens: int) -> None:
    header = ["activations", "one process", "two ranks", "FSDP2", "two apart", "against one", "against FSDP2"]
    report.table(f"Tokens/s in float32, {tokens:,} tokens a step, a core for each process", header, rows)
    sizes = [("one process", *whole), *((f"rank {rank}", *each) for rank, each in enumerate(shares))]
    report.table("Bytes", ["", "host state", "uploaded in a step"], sizes)
    for name, *_, scaling, lead in rows:
        report.target(f"two ranks' tokens/s against one's, activations {name}", scaling, at_least=1.7)
        report.target(f"tokens/s against FSDP2 with CPU offload, activations {name}", lead, at_least=1)
    for index, name in enumerate(("state", "host-to-device bytes")):
        largest = max(each[index] for each in shares)
        report.target(
            f"a rank's {name} against half of one process's", RANKS * largest / whole[index], at_most=1.1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to rehearse")
    arguments = parser.parse_args()
    if len(os.sched_getaffinity(0)) < RANKS:
        return report.unmeasured("two ranks", "there is only one core")
    print(report.machine("torch", "transformers"))
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(one_rank, (Path(name), arguments), nprocs=RANKS)


if __name__ == "__main__":
    main()
