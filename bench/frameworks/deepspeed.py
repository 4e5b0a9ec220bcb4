"""DeepSpeed's ZeRO stages 2 and 3 on two ranks, with its own checkpoint engines and with tidemill."""

import os
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench.frameworks import compare
from bench.frameworks.compare import ROWS, SAVE_EVERY, STEPS, Clock
from tidemill.integrations.deepspeed import DeepSpeedCheckpoints

RANKS = 2
# A second process writes, and the next step waits for it. The writer of the type "fast" needs a GPU.
# Only with "replica" does every rank have such a process, to write its shard.
DECOUPLED = {"writer": {"type": "python", "decoupled": True, "data_parallel": "replica"}}


def _engine(stage: int, way: str) -> Any:
    os.environ.update(DS_ACCELERATOR="cpu", CROSS_RANK="0", CROSS_SIZE="1")  # As its own launcher does.
    import deepspeed

    model = compare.pretrained()
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 20_000_000},
        "checkpoint": DECOUPLED if way == "decoupled" else {},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    # Its optional collectives in shared memory would have to be compiled.
    with mock.patch.object(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def run(stage: int, way: str, folder: Path, clock: Clock) -> None:
    engine = _engine(stage, way)
    ours = DeepSpeedCheckpoints(engine) if way == "tidemill" else None
    engine._commit_decoupled_checkpoint = clock.waiting()(engine._commit_decoupled_checkpoint)
    rows = [row["input_ids"] for row in compare.rows()[engine.global_rank :: RANKS]]
    with clock.running():
        for step in range(1, STEPS + 1):
            tokens = torch.stack(rows[(step - 1) * ROWS : step * ROWS])
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
            if step % SAVE_EVERY == 0:
                torch.distributed.barrier()  # Or DeepSpeed's stall would include the ranks' skew.
                with clock.saving():
                    engine.save_checkpoint(str(folder))
        if ours:
            ours.close()
        elif way == "decoupled":
            engine._commit_decoupled_checkpoint()
    engine.destroy()


if __name__ == "__main__":
    for zero in (2, 3):
        theirs = {
            "DeepSpeed": partial(run, zero, "default"),
            "DeepSpeed, decoupled": partial(run, zero, "decoupled"),
        }
        compare.compare(
            f"DeepSpeed ZeRO-{zero}", ["deepspeed"], theirs, partial(run, zero, "tidemill"), RANKS
        )
