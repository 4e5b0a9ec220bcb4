"""A small run with one of torchao's optimizers."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torchao.optim
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tidemill
from checkpoint.training import fingerprint
from ranks.job import grouped
from ranks.plain_ranks import join


def make(name, dtype=torch.float32, shard=lambda model: None):
    model = nn.Linear(64, 128, dtype=dtype)
    shard(model)
    return {"model": model, "optimizer": getattr(torchao.optim, name)(model.parameters())}


def train(state, step):
    inputs = torch.randn(4, 64, generator=torch.Generator().manual_seed(step))
    state["model"](inputs.to(state["model"].weight.dtype)).square().mean().backward()
    with patch("torch.compile", lambda function, **_: function):  # Compiling takes a minute.
        state["optimizer"].step()
    state["optimizer"].zero_grad()


def bits(value):
    """As `fingerprint`, with each tensor subclass as its class, its settings and its inner tensors."""
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    if isinstance(value, dict):
        return {key: bits(each) for key, each in value.items()}
    if hasattr(value, "to_local"):
        return value.placements, value.shape, bits(value._local_tensor)
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return type(value), context, [bits(getattr(value, name)) for name in names]
    return fingerprint(value)


def resume_sharded(folder, rank, channel):
    """What each of two ranks runs."""
    join(folder / "meeting", rank, 2)
    mesh = init_device_mesh("cpu", (2,))
    state, fresh, stepped = (
        make("AdamW8bit", shard=lambda model: fully_shard(model, mesh=mesh)) for _ in range(3)
    )
    train(state, 1)
    train(stepped, 9)
    assert type(state["optimizer"].state[state["model"].weight]["exp_avg"]._local_tensor) is not torch.Tensor
    with grouped(folder / "run") as ckpt:
        ckpt.save(1, state)
        train(state, 2)
    for resumed in (fresh, stepped):
        ckpt.restore(resumed)
        train(resumed, 2)
        assert bits(resumed) == bits(state)
    with pytest.raises(tidemill.Error, match=r"exp_avg: a .*OptimState8bit cannot be resharded"):
        ckpt.restore(make("AdamW8bit"))
    with pytest.warns(UserWarning, match="one rank's shard stands in"):
        assert ckpt.load()["optimizer"]["state"][0]["exp_avg"].shape == (64, 64)
    dist.barrier()
    dist.destroy_process_group()
    channel.send("passed")
