"""The programs that wrote tests/fixtures/frameworks, which the tests run again to resume from it.

The fixtures depend on every number here. Each program runs on two ranks, and returns this rank's values at
the checkpoint and one step after it. A run that resumes starts from other weights.
"""

from frameworks import deepspeed_cpu  # isort: skip

import os
import warnings

import deepspeed
import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from tidemill.integrations.accelerate import TidemillAccelerator
from tidemill.integrations.deepspeed import DeepSpeedCheckpoints
from tidemill.integrations.lightning import TidemillCheckpointIO

ROWS = torch.arange(24.0).reshape(8, 3) / 8


def linear(resume):
    model = torch.nn.Linear(3, 2)
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(torch.arange(1, each.numel() + 1).reshape(each.shape) / (-2 if resume else 4))
    return model


def values(optimizer):
    (group,) = optimizer.param_groups
    found = list(group["params"])
    found += [value for each in group["params"] for _, value in sorted(optimizer.state[each].items())]
    local = (torch.as_tensor(getattr(each, "_local_tensor", each)) for each in found)
    return [group["lr"], *(number for each in local for number in each.flatten().tolist())]


def with_accelerate(folder, resume):
    accelerator, model = TidemillAccelerator(cpu=True), linear(resume)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model,
        optimizer,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        torch.utils.data.DataLoader(ROWS),
    )

    def step(batch):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return values(optimizer)

    if resume:
        accelerator.load_state(folder / "accelerate")
        batches = iter(accelerator.skip_first_batches(loader, 1))
    else:
        step(next(batches := iter(loader)))
        accelerator.save_state(folder / "accelerate")
        accelerator.wait_for_checkpoints()
    return [values(optimizer), step(next(batches))]


def with_deepspeed(folder, resume):
    deepspeed_cpu.start()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "allgather_bucket_size": 100},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}},
    }
    model = linear(resume)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    checkpoints = DeepSpeedCheckpoints(engine)

    def step():
        engine.backward(engine(ROWS).square().mean())
        engine.step()

    def now():
        return [engine.global_steps, *model.weight.flatten().tolist(), *values(engine.optimizer.optimizer)]

    if resume:
        assert engine.load_checkpoint(folder / "deepspeed")[1]["epoch"] == 3
    else:
        step()
        engine.save_checkpoint(folder / "deepspeed", client_state={"epoch": 3})
        checkpoints.wait()
    saved = now()
    step()
    return [saved, now()]


class Module(lightning.LightningModule):
    def __init__(self, resume):
        super().__init__()
        self.linear = linear(resume)

    def configure_model(self):
        fully_shard(self.linear, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.linear(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


def with_lightning(folder, resume):
    warnings.simplefilter("ignore")
    seen, path = [], folder / "lightning.ckpt"

    def note(trainer, _):
        if trainer.global_step:
            seen.append([trainer.global_step, *values(trainer.optimizers[0])])
        if trainer.global_step == 1 and not resume:
            trainer.save_checkpoint(path)

    notes = LambdaCallback(on_train_start=note, on_train_epoch_end=note)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=ModelParallelStrategy(2, 1),
        plugins=[TidemillCheckpointIO()],
        callbacks=[notes],
        max_epochs=2,
        barebones=True,
    )
    trainer.fit(Module(resume), torch.utils.data.DataLoader(ROWS, 8), ckpt_path=path if resume else None)
    return seen


PROGRAMS = {"accelerate": with_accelerate, "deepspeed": with_deepspeed, "lightning": with_lightning}
