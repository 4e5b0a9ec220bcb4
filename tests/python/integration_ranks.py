"""Runs under torchrun for test_two_ranks.py. One launch serves every check, since starting costs seconds."""

import copy
import runpy
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tidemill
from integration_support import EXAMPLES, assert_same, flip_a_bit
from tidemill.integrations.dcp import TidemillReader, TidemillWriter
from tidemill.integrations.lightning import TidemillCheckpointIO
from tiny_trainer import BEST, AtStep, outcome, scripted_scores, tiny_trainer


def whole(seed):
    torch.manual_seed(seed)
    return {"uneven": torch.randn(701, 1001), "one row": torch.randn(1, 3), "copied": torch.randn(50, 50)}


def spread(values, uneven):
    mesh = init_device_mesh("cpu", (2,))
    placements = {"uneven": uneven, "one row": Shard(0), "copied": Replicate()}
    return {name: distribute_tensor(value, mesh, [placements[name]]) for name, value in values.items()}


def gathered(state):
    return {name: value.full_tensor() for name, value in state.items()}


def dcp_reshards(folder, url):
    for path, save in (
        (folder / "dcp", dcp.save),
        (f"{url}/dcp", lambda *a, **k: dcp.async_save(*a, **k).result()),
    ):
        own = f"rank {dist.get_rank()}"
        save({"model": spread(whole(1), Shard(0)), own: own}, storage_writer=TidemillWriter(path))
        state = {"model": spread(whole(2), Shard(1)), "rank 1": None}
        dcp.load(state, storage_reader=TidemillReader(path))
        assert_same(gathered(state["model"]), whole(1))
        assert state["rank 1"] == "rank 1"
    state = spread(whole(2), Shard(0))
    dcp.load(state, storage_reader=TidemillReader(folder / "from one"))
    assert_same(gathered(state), whole(3))


def dcp_commits_nothing_if_one_rank_fails(folder, url):
    state = {"model": spread(whole(2), Shard(0)), **({"bad": lambda: 0} if dist.get_rank() else {})}
    with pytest.raises(CheckpointException, match=r"nothing was saved .*rank 1"):
        dcp.save(state, storage_writer=TidemillWriter(folder / "dcp"))
    assert sorted(path.name for path in (folder / "dcp").iterdir()) == [".lock", "000001-step-0"]


def dcp_caches_plans(folder, url):
    """Only rank 1's plan changes at step 2, and only rank 0's at step 4."""
    for step, save in enumerate([dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()] * 3):
        added = {f"of {rank}": torch.tensor(step) for rank in range(2) if step >= 4 - 2 * rank}
        own = {name: value for name, value in added.items() if name == f"of {dist.get_rank()}"}
        save(
            spread(whole(step), Shard(0)) | own,
            storage_writer=TidemillWriter(folder / "cached", step=step),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
        )
        assert_same(tidemill.load(folder / f"cached/{step + 1:06}-step-{step}"), whole(step) | added)


def dcp_loads_a_checkpointers(folder, url):
    rank = dist.get_rank()
    own = {"position": rank, "noise": torch.full([rank + 1], rank), "same": 7}
    with tidemill.Checkpointer(folder / "checkpointer", group=dist.group.WORLD) as ckpt:
        ckpt.save(1, {"model": spread(whole(1), Shard(0)), f"stage {rank}": torch.tensor(rank), **own})
    state = {"position": None, "noise": torch.full([rank + 1], 9), "same": None}
    state |= {"model": spread(whole(2), Shard(1)), f"stage {1 - rank}": torch.tensor(9)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "each of the")
        dcp.load(state, storage_reader=TidemillReader(folder / "checkpointer"))
    assert_same(gathered(state.pop("model")), whole(1))
    assert_same(state, own | {f"stage {1 - rank}": torch.tensor(1 - rank)})


def dcp_example(folder, url):
    main = runpy.run_path(str(EXAMPLES / "dcp_storage.py"))["main"]
    for _ in range(2):
        main(str(folder / "example"))
    assert tidemill.Checkpointer(folder / "example").steps() == [10, 12]


def checkpointer_on_s3(folder, url):
    with tidemill.Checkpointer(f"{url}/run", keep=1, group=dist.group.WORLD) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"model": spread(whole(step), Shard(0)), "rank": dist.get_rank()})
        state = {"model": spread(whole(0), Shard(1)), "rank": None}
        assert ckpt.restore(state) == 2
    assert_same(gathered(state["model"]), whole(2))
    assert state["rank"] == dist.get_rank()


def trainer_resumes(folder, url):
    """From step 4, which is inside the second epoch."""

    def make(seed, **arguments):
        trainer = tiny_trainer(folder / "trainer", seed=seed, data_seed=0, ddp_backend="gloo", **arguments)
        torch.manual_seed(100 * seed + dist.get_rank())  # Each rank has its own dropout.
        return trainer

    first = make(0, max_steps=6)
    first.train()
    assert isinstance(first.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    if dist.get_rank() == 0:
        flip_a_bit(folder / "trainer/checkpoint-6/rank-1.tide")
    dist.barrier()
    resumed = make(1, max_steps=6, save_total_limit=2)
    with pytest.warns(UserWarning, match="passing over the damaged checkpoint"):
        resumed.train(resume_from_checkpoint=True)
    assert_same(outcome(resumed), outcome(first))


def trainer_loads_the_best_model(folder, url):
    best = []
    remember = AtStep({2: lambda: best.append(copy.deepcopy(trainer.model.state_dict()))})
    given = {"callbacks": [remember], "compute_metrics": scripted_scores([9, 1])}
    trainer = tiny_trainer(
        folder / "best", max_steps=4, save_total_limit=1, ddp_backend="gloo", given=given, **BEST
    )
    trainer.train()
    assert_same(trainer.model.state_dict(), best[0])


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        return (self.layer(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def lightning_resumes(folder, url):
    def fit(name, epochs, ckpt_path=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            callbacks=[ModelCheckpoint(folder / name, save_last=True)],
            plugins=[TidemillCheckpointIO()],
            logger=False,
            enable_progress_bar=False,
        )
        model = Regression()
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 64), 2), ckpt_path=ckpt_path)
        dist.barrier()
        return model.state_dict()

    fit("lightning", 2)
    assert_same(fit("lightning", 3, "last"), fit("lightning whole", 3))
    assert sorted(path.name for path in (folder / "lightning").iterdir())[-2:] == [
        "epoch=2-step=6.ckpt",
        "last.ckpt",
    ]


CHECKS = (
    dcp_reshards,
    dcp_commits_nothing_if_one_rank_fails,
    dcp_caches_plans,
    dcp_loads_a_checkpointers,
    dcp_example,
    checkpointer_on_s3,
    trainer_resumes,
    trainer_loads_the_best_model,
    lightning_resumes,
)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in CHECKS:
        check(Path(sys.argv[1]), sys.argv[2])
        dist.barrier()
        print(f"passed: {check.__name__}\n", end="", flush=True)
    dist.destroy_process_group()
