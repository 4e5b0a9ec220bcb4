"""The plugin beside Lightning's own saving, in one process and with FSDP2 on two ranks."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from bench.frameworks import compare
from tidemill.integrations.lightning import TidemillCheckpointIO


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.inner = compare.pretrained()

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            for module in (*self.inner.model.layers, self.inner):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.inner(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)


def train(plugin: Callable[[], Any] | None, folder: Path, clock: compare.Clock) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if ranks > 1 else "auto",
        plugins=[plugin()] if plugin else [],
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=compare.SAVE_EVERY, save_top_k=-1)],
        max_steps=compare.STEPS,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.save_checkpoint = clock.saving()(trainer.save_checkpoint)  # type: ignore[method-assign]
    model, rows = Model(), compare.rows()
    with clock.running():
        trainer.fit(model, torch.utils.data.DataLoader(rows, compare.ROWS))  # type: ignore[arg-type]


def main() -> None:
    ours, blocking = functools.partial(train, TidemillCheckpointIO), functools.partial(train, None)
    theirs = {"torch.save": blocking, "AsyncCheckpointIO": functools.partial(train, AsyncCheckpointIO)}
    compare.compare("Lightning", ["lightning"], theirs, ours)
    # A sharded checkpoint goes around AsyncCheckpointIO.
    compare.compare("Lightning with FSDP2", ["lightning"], {"DCP": blocking}, ours, ranks=2)


if __name__ == "__main__":
    main()
