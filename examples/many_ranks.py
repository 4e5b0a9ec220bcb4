"""Checkpoints an FSDP2 model from every rank. Run it again, with any number of ranks, and it resumes.

torchrun --nproc-per-node 2 examples/many_ranks.py runs/many-ranks
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tidemill

dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())

state = {"model": model, "optimizer": optimizer, "rng": tidemill.RngState()}
with tidemill.Checkpointer(sys.argv[1], keep=2, group=dist.group.WORLD) as ckpt:
    last = ckpt.restore(state) or 0
    for step in range(last + 1, last + 11):
        batch = torch.randn(8, 64)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            ckpt.save(step, state)

if dist.get_rank() == 0:
    print("checkpoints:", ckpt.steps())
dist.barrier()
dist.destroy_process_group()
