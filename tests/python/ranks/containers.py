"""Optimizers with a layout of their own, on several ranks. The first job saves, and each one restores."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import tidemill
from checkpoint.training import fingerprint
from ranks.job import grouped
from ranks.plain_ranks import join

FLAT = dcp.StateDictOptions(flatten_optimizer_state_dict=True)


class Flat(torch.optim.Optimizer):
    """As torchtitan's OptimizersContainer."""

    def __init__(self, model):
        self.model, self.optimizers = model, [torch.optim.AdamW(model.parameters(), 0.1)]
        super().__init__(model.parameters(), {})

    def step(self):
        self.optimizers[0].step()

    def state_dict(self):
        return dcp.get_optimizer_state_dict(self.model, self.optimizers[0], options=FLAT)

    def load_state_dict(self, state):
        dcp.set_optimizer_state_dict(self.model, self.optimizers[0], state, options=FLAT)


class Listed(Flat):
    """A fresh one has no state to show how it is sharded."""

    def state_dict(self):
        return {"optimizers": [self.optimizers[0].state_dict()]}

    def load_state_dict(self, state):
        self.optimizers[0].load_state_dict(state["optimizers"][0])


def zero(model):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)


def make(optimizer, steps=0, sharded=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 5))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return train({"model": model, "optimizer": optimizer(model)}, steps)


def train(state, steps):
    # PyTorch 2.7's gloo sums FSDP2's gradients where it should average them.
    sums = isinstance(state["model"], FSDPModule) and torch.__version__ < "2.8"
    for _ in range(steps):
        loss = state["model"](torch.ones(2, 8)).square().sum()
        (loss / dist.get_world_size() if sums else loss).backward()
        state["optimizer"].step()
        state["model"].zero_grad()
    return state


def assert_third_step(state):
    expected = make(lambda model: torch.optim.AdamW(model.parameters(), 0.1), 3, sharded=False)["model"]
    for name, value in train(state, 1)["model"].state_dict().items():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        torch.testing.assert_close(whole, expected.state_dict()[name])


def saved(folder, optimizer):
    with grouped(folder) as ckpt:
        if not (folder / "000001-step-2").exists():
            dist.barrier()
            ckpt.save(2, make(optimizer, 2))
    return grouped(folder)


def reshards_a_flat_container(folder):
    with saved(folder, Flat) as ckpt:
        ckpt.restore(state := make(Flat))
    assert_third_step(state)


def refuses_whole_tensors_for_shards(folder):
    with saved(folder, Listed) as ckpt:
        with pytest.raises(tidemill.Error, match="optimizer: the Listed has sharded tensors"):
            ckpt.restore(state := make(Listed))
        with pytest.raises(tidemill.Error, match=r"optimizer: an optimizer's state_dict\(\) has"):
            ckpt.restore(state | {"optimizer": state["optimizer"].state_dict()})
        ckpt.restore(train(state, 1))
    assert_third_step(state)


def takes_zero_only_once_consolidated(folder):
    state = make(zero, 1, sharded=False)
    with tidemill.Checkpointer(folder) as ckpt:
        for _ in ("never consolidated", "consolidated a step ago"):
            with pytest.raises(tidemill.Error, match="call consolidate_state_dict"):
                tidemill.save(state, folder.with_suffix(".tide"))
            state = make(zero, 1, sharded=False)
            state["optimizer"].consolidate_state_dict()
            train(state, 1)
        state["optimizer"].consolidate_state_dict()
        if dist.get_rank() == 0 and not ckpt.steps():
            ckpt.save(2, state)
    dist.barrier()
    ckpt.restore(state := make(zero, sharded=False))
    ckpt.restore(state)
    assert_third_step(state)
    with tidemill.Checkpointer(f"{folder}-{dist.get_rank()}") as own:
        own.save(3, {"model": state["model"]})


def resumes_fsdp1_only_on_as_many_ranks(folder):
    def wrapped(steps):
        model = FullyShardedDataParallel(make(zero, sharded=False)["model"], device_id=torch.device("cpu"))
        return train({"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}, steps)

    with grouped(folder) as ckpt:
        if ckpt.steps():
            with pytest.raises(tidemill.Error, match="optimizer: parameter 0 has shape"):
                ckpt.restore(wrapped(0))
            return
        ckpt.save(2, wrapped(2))
        ckpt.restore(state := wrapped(0))
        assert_third_step(state)
        FullyShardedDataParallel.set_state_dict_type(state["model"], StateDictType.SHARDED_STATE_DICT)
        with pytest.raises(tidemill.Error, match="FSDP1's SHARDED_STATE_DICT"):
            ckpt.save(3, state)


def shows_a_hook_only_detached_tensors(folder):
    """Without a hook, a save skips the detaching, and must store the same."""
    model, seen = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (dist.get_world_size(),))), []
    model.plain = nn.Parameter(torch.ones(2))
    with grouped(folder) as ckpt:
        ckpt.save(1, model)
        model.register_state_dict_post_hook(lambda _, state, *__: seen.extend(state.values()))
        ckpt.save(2, model).wait()
        assert fingerprint(ckpt.load(1)) == fingerprint(ckpt.load(2))
    assert [each.requires_grad for each in seen] == [False] * 3


def run(folder, size, rank, channel):
    join(folder / f"job-{size}", rank, size)
    reshards_a_flat_container(folder / "flat")
    refuses_whole_tensors_for_shards(folder / "listed")
    takes_zero_only_once_consolidated(folder / "zero")
    resumes_fsdp1_only_on_as_many_ranks(folder / "fsdp1")
    shows_a_hook_only_detached_tensors(folder / "hook")
    dist.barrier()
    dist.destroy_process_group()
    channel.send("passed")
