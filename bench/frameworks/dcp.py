"""DCP's own writer beside TidemillWriter with plan caching, and beside a Checkpointer, under FSDP2.

`async_save` copies the state whatever the writer, so only the Checkpointer can meet the target.
"""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tidemill
from bench.frameworks.compare import ROWS, SAVE_EVERY, STEPS, Clock, compare, pretrained, rows
from tidemill.integrations.dcp import TidemillWriter


def train(way: str, folder: Path, clock: Clock) -> None:
    dist.init_process_group("gloo")
    model, mesh = pretrained(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    own = rows()[dist.get_rank() :: dist.get_world_size()]
    batches = torch.stack([row["input_ids"] for row in own]).split(ROWS)
    saving = dist.new_group(backend="gloo")
    running: Any = None

    def save(step: int) -> Any:
        if way == "Checkpointer":
            ckpt.save(step, {"model": model, "optimizer": optimizer})
            return None
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        options: dict[str, Any] = {"checkpoint_id": folder / str(step), "process_group": saving}
        if "TidemillWriter" in way:
            options["storage_writer"] = TidemillWriter()
            options["planner"] = dcp.DefaultSavePlanner(enable_plan_caching=True)
        if way.startswith("async_save"):
            return dcp.async_save(state, **options)
        dcp.save(state, **options)
        return None

    with tidemill.Checkpointer(folder, group=dist.group.WORLD) as ckpt, clock.running():
        for step, batch in enumerate(batches[:STEPS], 1):
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % SAVE_EVERY == 0:
                with clock.waiting():
                    _ = running and running.result()
                with clock.saving():
                    running = save(step)
        _ = running and running.result()
        ckpt.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    ways = ("save", "async_save", "async_save with TidemillWriter")
    theirs = {way: functools.partial(train, way) for way in ways}
    compare("DCP with FSDP2", [], theirs, functools.partial(train, "Checkpointer"), ranks=2)
