"""What the tests run in other processes."""

import os
import signal
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import tidemill
from convert.states import Model, train, training
from tidemill._cli.main import main


def as_dcp_has_it(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"]}


def load_with_dcp(state, folder):
    dcp.load(found := as_dcp_has_it(state), checkpoint_id=folder)
    set_state_dict(
        state["model"],
        state["optimizer"],
        model_state_dict=found["model"],
        optim_state_dict=found["optimizer"],
    )
    return state


def resume_sharded(folder):
    """Returns the weights of an uninterrupted run, and those of each resumed one."""
    os.chdir(folder)
    dist.init_process_group("gloo")
    rank, group, mesh = dist.get_rank(), dist.group.WORLD, init_device_mesh("cpu", (dist.get_world_size(),))

    def fresh(seed):
        return training(fully_shard(Model(seed), mesh=mesh))

    train(state := fresh(0), 2)
    dcp.save(as_dcp_has_it(state), checkpoint_id="stock")
    with tidemill.Checkpointer("ours", group=group) as checkpointer:
        checkpointer.save(2, state | {"position": rank})
    with tidemill.Checkpointer("stages", group=group) as checkpointer:
        checkpointer.save(2, {"model": {f"layer{rank}": torch.full([2], rank)}, "same": torch.ones(2)})
        checkpointer.save(3, {"model": {"layer": torch.full([2], rank)}})
    columns = distribute_tensor(torch.arange(20.0).view(4, 5), mesh, [Shard(1)])
    dcp.save({"columns": columns}, checkpoint_id="columns")
    weights = {"uninterrupted": train(state, 3)}
    if rank == 0:
        commands = "stock from-dcp --as-step 2", "ours ours.dcp --rank 0", "stock stock.pt"
        for words in (*commands, "ours ours.pt --rank 1", "ours.pt from-torch --as-step 2"):
            assert main(["convert", *words.split()]) == 0
    dist.barrier()
    for name in ("from-dcp", "from-torch"):
        state = fresh(1)
        with tidemill.Checkpointer(name, group=group) as checkpointer:
            assert checkpointer.restore(state, partial=True) == 2
        weights[name] = train(state, 3)
    weights["to-dcp"] = train(load_with_dcp(fresh(1), "ours.dcp"), 3)
    dist.destroy_process_group()
    return weights


def killed_before_it_appears(folder, out):
    os.chdir(folder)
    with mock.patch("tidemill._storage.publish.put", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        main(["convert", "a.pt", out])
