"""What the ranks of test_lightning_sharded.py run, and those of the test of FSDPStrategy on a GPU."""

import contextlib
import logging
import os
import threading
import warnings
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tidemill
from integration_support import assert_same
from tidemill import _core
from tidemill.integrations.lightning import TidemillCheckpointIO, load_from_checkpoint

EPOCHS = 4
SCORES = [5.0, 3.0, 4.0, 1.0]


def ranks():
    return int(os.environ["LOCAL_WORLD_SIZE"])  # Lightning deletes WORLD_SIZE after a run.


class CpuFSDP(FSDPStrategy):
    """Lightning insists on a GPU only for the class itself, and FSDP1 runs on the CPU if it is told to."""

    def _setup_model(self, model):
        # FSDP1 frees or reuses what it has moved to the CPU, taking that for a copy.
        torch.Tensor.cpu = torch.Tensor.clone
        FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        return super()._setup_model(wrapped)


def on_one_gpu(state_dict_type):
    devices = [torch.device("cuda", 0)] * ranks()
    return FSDPStrategy(
        parallel_devices=devices, process_group_backend="gloo", state_dict_type=state_dict_type
    )


STRATEGIES = {
    "fsdp1 full": lambda: CpuFSDP(state_dict_type="full"),
    "fsdp1 sharded": lambda: CpuFSDP(state_dict_type="sharded"),
    "gpu full": lambda: on_one_gpu("full"),
    "gpu sharded": lambda: on_one_gpu("sharded"),
    "fsdp2 full": lambda: ModelParallelStrategy(ranks(), 1, save_distributed_checkpoint=False),
    "tensor sharded": lambda: ModelParallelStrategy(1, ranks()),
    "tensor full": lambda: ModelParallelStrategy(1, ranks(), save_distributed_checkpoint=False),
    "fsdp2 sharded": lambda: ModelParallelStrategy(ranks(), 1),
}


class Model(lightning.LightningModule):
    """Has tied weights, a tensor that leaves a rank nothing, and groups that reorder the parameters."""

    def __init__(self, seed=0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(seed)
        self.up, self.down, self.again = (torch.nn.Linear(*each) for each in [(48, 65), (65, 48), (65, 48)])
        self.side = torch.nn.Linear(48, 48)
        self.again.weight = self.down.weight
        self.scale = torch.nn.Parameter(torch.rand(1))

    def configure_model(self):
        if self.device_mesh is None:
            return
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"side": ColwiseParallel(output_layouts=Replicate())}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)
        else:
            for module in (self.up, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, batch):
        hidden = torch.nn.functional.dropout(self.up(self.side(batch)), 0.1)
        return self.down(hidden) + self.scale * self.again(hidden)

    def training_step(self, batch, index):
        replica = self.trainer.distributed_sampler_kwargs["rank"]
        torch.manual_seed(100 * self.current_epoch + 10 * index + replica)  # Lightning saves no RNG.
        self.log("score", SCORES[self.current_epoch])
        return (self(batch) - batch).square().mean()

    def configure_optimizers(self):
        groups = [
            {"params": [each for each in self.parameters() if each.dim() == dim][::-1]} for dim in (2, 1)
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit(kind, folder, *, plugin=True, epochs=EPOCHS, resume=None, seed=0, callbacks=(), last=True):
    logging.disable(logging.WARNING)
    os.environ["WORLD_SIZE"] = str(ranks())
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", category=UserWarning, module="tidemill")
    best = ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=2, save_last=last)
    trainer = lightning.Trainer(
        accelerator="cuda" if kind.startswith("gpu") else "cpu",
        devices="auto" if kind.startswith("gpu") else ranks(),
        strategy=STRATEGIES[kind](),
        plugins=[TidemillCheckpointIO()] if plugin else [],
        callbacks=[best, *callbacks],
        max_epochs=epochs,
        accumulate_grad_batches=2,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    rows = torch.randn(8, 48, generator=torch.Generator().manual_seed(0))
    trainer.fit(Model(seed), torch.utils.data.DataLoader(rows, 2, shuffle=True), ckpt_path=resume)
    return trainer


def outcome(trainer):
    """This rank's shards."""
    optimizer = trainer.optimizers[0]
    found = [each for group in optimizer.param_groups for each in group["params"]]
    found += [value for each in found if each.numel() for _, value in sorted(optimizer.state[each].items())]
    local = [getattr(each, "_local_tensor", each).detach().clone() for each in found]
    return local, optimizer.param_groups[0]["lr"]


def resume_on_a_gpu(folder):
    for kind in ("gpu full", "gpu sharded"):
        expected = outcome(fit(kind, folder / kind, epochs=3))
        assert expected[0][0].is_cuda and tidemill.load(folder / kind / "last.ckpt")["epoch"] == 2
        resumed = fit(kind, folder / "on", epochs=3, resume=folder / kind / "epoch=1.ckpt", seed=1)
        assert_same(outcome(resumed), expected)


def resume_tensor_parallel(folder):
    expected = outcome(fit("tensor full", folder / "full", epochs=3))
    fit(
        "tensor sharded", folder / "sharded", epochs=2, resume=folder / "full" / "epoch=1.ckpt", seed=1
    ).save_checkpoint(folder / "own.ckpt")
    assert_same(
        outcome(fit("tensor sharded", folder / "on", epochs=3, resume=folder / "own.ckpt", seed=2)), expected
    )


def fit_and_drop(kind, folder):
    fit(kind, folder)


def check(kind, folder):
    plain = fit(kind, folder / "theirs", plugin=False)
    expected = outcome(plain)

    def save_own(trainer, _):
        if trainer.current_epoch == 2:
            trainer.save_checkpoint(folder / "own.ckpt")
            assert not tidemill._checkpoint.pending.unsettled
            assert tidemill.load(folder / "own.ckpt")["global_step"] == 2

    whole = fit(kind, folder / "ours", callbacks=[LambdaCallback(on_train_epoch_start=save_own)])
    assert tidemill.load(folder / "ours" / "last.ckpt")["epoch"] == EPOCHS - 1  # On every rank, at once.
    assert_same(outcome(whole), expected)
    assert sorted(os.listdir(folder / "ours")) == sorted(os.listdir(folder / "theirs"))
    assert (folder / "ours" / "last.ckpt").is_dir() == kind.endswith("sharded")
    assert_same(outcome(fit(kind, folder / "on", resume=folder / "ours" / "epoch=1.ckpt", seed=1)), expected)
    if kind.endswith("sharded"):
        assert_same(outcome(fit(kind, folder / "killed", resume="last", seed=1)), expected)

    # Begun by Lightning, and then from `last.ckpt` of the other kind, which gives way.
    other = f"{kind.split()[0]} {'full' if kind.endswith('sharded') else 'sharded'}"
    fit(kind, folder / "mixed", plugin=False, epochs=1)
    fit(kind, folder / "mixed", resume="last", seed=1, epochs=2)
    dist.barrier()
    assert not (folder / "mixed" / "last.ckpt" / "meta.pt").exists()
    assert_same(outcome(fit(other, folder / "mixed", resume="last", seed=1)), expected)
    dist.barrier()
    assert sorted(os.listdir(folder / "mixed")) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]

    weights = plain.strategy.lightning_module_state_dict() if kind.endswith("full") else None
    if weights:  # On rank 0.
        assert_same(
            dict(load_from_checkpoint(Model, folder / "mixed" / "last.ckpt").state_dict()), dict(weights)
        )
        assert_same(
            dict(load_from_checkpoint(Model, folder / "ours" / "last.ckpt").state_dict()), dict(weights)
        )
    whole.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    if kind != "fsdp1 full":
        with pytest.raises(tidemill.Error, match="has no optimizer state"):
            fit(kind, folder / "never", resume=folder / "weights.ckpt")
    if kind == "fsdp2 sharded":
        check_lazy(folder / "lazy")


class Gate:
    """A save's group, which holds the writer back before it creates its file."""

    flowing = threading.Event()

    def __init__(self, real):
        self.rank, self.gather, self._real = real.rank, real.gather, real

    def broadcast(self, message):
        assert self.flowing.wait(60), "the save was waited for"
        return self._real.broadcast(message)


def check_lazy(folder):
    """The second epoch's checkpoint is written only after the third has been trained."""
    saves = []

    def at_start(trainer, _):
        if trainer.current_epoch == 1:
            trainer.strategy.checkpoint_io.wait()
            Gate.flowing.clear()
        saves.append(trainer.strategy.checkpoint_io._last)

    def at_end(trainer, _):
        if trainer.current_epoch == 2:
            assert saves[-1].stats.lazy and not saves[-1].done()
            Gate.flowing.set()

    Gate.flowing.set()
    real, hooks = _core.Group, LambdaCallback(on_train_epoch_start=at_start, on_train_epoch_end=at_end)
    with mock.patch.object(_core, "Group", lambda exchanges: real(Gate(exchanges))):
        fit("fsdp2 sharded", folder, epochs=3, callbacks=[hooks], last=False)
    held, usual = (tidemill.load(each / "epoch=1.ckpt") for each in (folder, folder.parent / "ours"))
    for key in ("state_dict", "optimizer_states"):
        assert_same(held[key], usual[key])


def reshard(kind, folder):
    """Resumes on another number of ranks, takes no step, and saves again."""
    fit(kind, folder / "resharded", resume=folder / "ours" / "last.ckpt", seed=1).save_checkpoint(
        folder / "again.ckpt"
    )
