"""For torchrun: DDP and FSDP2 on simulated GPUs 1 and 2. Collectives go through gloo, not NCCL."""

import json
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gpu_sim
import tidemill
from tidemill import _core
from tidemill._state.shards import local

warnings.simplefilter("error", RuntimeWarning)
folder = Path(sys.argv[1])
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank + 1)
dist.init_process_group("gloo")


def make_state(kind):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 255), torch.nn.GELU(), torch.nn.Linear(255, 256)).cuda()
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    torch.manual_seed(rank)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": tidemill.RngState()}


def step(state):
    state["model"](torch.randn(8, 256, device="cuda")).float().square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return [local(each).detach().cpu() for each in state["model"].parameters()]


def save_and_resume(kind):
    state = make_state(kind)
    with tidemill.Checkpointer(folder / kind, group=dist.group.WORLD) as ckpt:
        step(state)
        ckpt.save(1, state).wait()
        step(state)
        gpu_sim.reset()
        encoded = _core.kernel_record(rank + 1)[1]
        handle = ckpt.save(2, state)
        expected = step(state)
        handle.wait()
        figures = {
            "downloaded": sum(
                gpu_sim.counts()[f"bytes.driver.to_host.{each}"] for each in ("pinned", "pageable")
            ),
            "stored": handle.stats.stored_bytes,
            "encoded_tiles": _core.kernel_record(rank + 1)[1] - encoded,
        }
        resumed = make_state(kind)
        assert ckpt.restore(resumed) == 2
        assert all(map(torch.equal, step(resumed), expected))
    return figures


def replicas_that_differ_are_still_found():
    tensors = [torch.ones(64, 64, device="cuda") for _ in range(2)]
    tensors[1][7, 9] += rank
    with (
        tidemill.Checkpointer(folder / "differ", group=dist.group.WORLD) as ckpt,
        pytest.raises(tidemill.Error, match="their values differ"),
    ):
        ckpt.save(1, tidemill.Replicated(tensors)).wait()


def shards_restore_into_other_shards():
    torch.distributed.barrier()
    state = make_state("plain")
    with tidemill.Checkpointer(folder / "fsdp2") as ckpt, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        ckpt.restore({"model": state["model"]})
        stored = ckpt.load()["model"]
    assert all(torch.equal(value.cpu(), stored[name]) for name, value in state["model"].state_dict().items())


found = {kind: save_and_resume(kind) for kind in ("ddp", "fsdp2")}
replicas_that_differ_are_still_found()
shards_restore_into_other_shards()
counts = gpu_sim.counts()
assert counts["misuses"] == 0
found["contexts"] = [name for name in counts if name.startswith("context.")]
(folder / f"{rank}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
