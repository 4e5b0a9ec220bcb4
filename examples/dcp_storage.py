"""torch.distributed.checkpoint in tidemill's format. Run it again, on any number of ranks: it resumes.

torchrun --nproc-per-node 2 examples/dcp_storage.py runs/dcp
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tidemill
from tidemill.integrations.dcp import TidemillReader, TidemillWriter


def main(folder: str) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(64, 101), torch.nn.Linear(101, 64))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    saved = state(0)
    if tidemill.Checkpointer(folder).steps():
        dcp.load(saved, storage_reader=TidemillReader(folder))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    # async_save talks from another thread, so it needs a group that training does not use.
    saving = dist.new_group(backend="gloo")
    pending = None
    for step in range(saved["step"] + 1, saved["step"] + 7):
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            if pending is not None:
                pending.result()
            writer = TidemillWriter(folder, step=step, keep=2)
            pending = dcp.async_save(state(step), storage_writer=writer, process_group=saving)
    pending.result()
    print(f"began after step {saved['step']} and saved step {step}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1])
    dist.destroy_process_group()
