"""For torchrun: DDP and FSDP2 over gloo, on GPUs 1 and 2, get the gradients of one process on the CPU."""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import gpu_sim

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank + 1)
dist.init_process_group("gloo")
torch.manual_seed(0)
reference = torch.nn.Sequential(torch.nn.Linear(8, 15), torch.nn.GELU(), torch.nn.Linear(15, 8))
replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference).cuda())
sharded = copy.deepcopy(reference).cuda()
for module in (sharded[0], sharded[2], sharded):
    fully_shard(module, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))

# DDP rebuilds its buckets in the second step.
for batch in torch.randn(2, 2, 4, 8):
    reference(batch).square().mean().backward()
    for model in (replicated, sharded):
        model(batch[rank].cuda()).square().mean().backward()

expected = [parameter.grad for parameter in reference.parameters()]
torch.testing.assert_close([parameter.grad.cpu() for parameter in replicated.parameters()], expected)
torch.testing.assert_close(
    [parameter.grad.full_tensor().cpu() for parameter in sharded.parameters()], expected
)
print(f"rank {rank} used {[name for name in gpu_sim.counts() if name.startswith('context.')]}")
dist.barrier()  # A gloo thread that still holds a tensor when Python exits aborts the process.
dist.destroy_process_group()
