"""`save_state` beside Accelerate's own, in one process and with FSDP2 on two ranks."""

import functools
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin

from bench.frameworks import compare
from bench.frameworks.cpu_fsdp import allow_fsdp_on_the_cpu
from tidemill.integrations.accelerate import TidemillAccelerator


def train(kind: Any, is_sharded: bool, folder: Path, clock: compare.Clock) -> None:
    plugin = None
    if is_sharded:
        allow_fsdp_on_the_cpu()
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="SHARDED_STATE_DICT"
        )
    accelerator = kind(cpu=True, fsdp_plugin=plugin)
    model, rows = compare.pretrained(), compare.rows()
    loader: Any = torch.utils.data.DataLoader(rows, compare.ROWS)  # type: ignore[arg-type]
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5), loader)
    with clock.running():
        for step, batch in zip(range(1, compare.STEPS + 1), loader, strict=False):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step % compare.SAVE_EVERY == 0:
                with clock.saving():
                    accelerator.save_state(str(folder / f"step_{step}"))
        accelerator.end_training()


def main() -> None:
    for title, ranks in (("Accelerate", 1), ("Accelerate with FSDP2", 2)):
        theirs, ours = (
            functools.partial(train, kind, ranks > 1) for kind in (Accelerator, TidemillAccelerator)
        )
        compare.compare(title, ["accelerate"], {"save_state": theirs}, ours, ranks)


if __name__ == "__main__":
    main()
