"""tidemill and its peers behind one interface. Every save is made durable, and the last two are kept."""

import os
import shutil
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import tidemill
from bench.checkpoint.workload import Workload
from tidemill._checkpoint.handle import SaveHandle

warnings.filterwarnings("ignore", message="torch.distributed is disabled")


def sync(folder: Path) -> None:
    for path in (*folder.iterdir(), folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def drop_from_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


class Saver:
    """Saves nothing."""

    name = "no saving"

    def __init__(self, folder: Path, model: torch.nn.Module, optimizer: Any, group: Any = None) -> None:
        self.folder = folder
        self.model = model
        self.optimizer = optimizer
        self.group = group

    def save(self, step: int) -> None:
        pass

    def wait(self) -> None:
        """Until every save is durable."""

    def fence(self) -> None:
        """What the optimizer's next step would wait for."""

    def restore(self) -> None:
        """Into the model and the optimizer."""

    def close(self) -> None:
        self.wait()

    def first_save(self, work: Workload) -> float:
        """Saves as step 0, before a long step, and gives the stall."""
        stall = timed(self.save, 0)
        work.backward(1)
        stall += timed(self.fence)
        work.update()
        self.wait()
        return stall


class Peer(Saver):
    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def begin(self, step: int) -> Path:
        self.last = self.folder / f"{step:06}"
        self.last.mkdir(parents=True, exist_ok=True)
        return self.last

    def commit(self) -> None:
        if self.group is None or self.group.rank() == 0:
            sync(self.last)
            for old in sorted(self.folder.iterdir())[:-2]:
                shutil.rmtree(old)


class TorchSave(Peer):
    name = "torch.save"

    def save(self, step: int) -> None:
        torch.save(self.state(), self.begin(step) / "state.pt")
        self.commit()

    def restore(self) -> None:
        self.load(torch.load(self.last / "state.pt", map_location="cpu"))


class Safetensors(Peer):
    name = "safetensors"

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self.model.named_parameters():
            yield name, parameter.detach()
            for key, value in self.optimizer.state[parameter].items():
                yield f"{name}/{key}", value

    def save(self, step: int) -> None:
        safetensors.torch.save_file(dict(self.tensors()), self.begin(step) / "state.safetensors")
        self.commit()

    def restore(self) -> None:
        loaded = safetensors.torch.load_file(self.last / "state.safetensors")
        for name, tensor in self.tensors():
            tensor.copy_(loaded[name])


class Dcp(Peer):
    name = "DCP save"

    def save(self, step: int) -> None:
        dcp.save(self.state(), checkpoint_id=self.begin(step), process_group=self.group)
        self.commit()

    def restore(self) -> None:
        state = self.state()
        dcp.load(state, checkpoint_id=self.last, process_group=self.group)
        self.load(state)


class DcpAsync(Dcp):
    name = "DCP async_save"
    mode = AsyncCheckpointerType.THREAD
    pending: Future[Any] | None = None

    def save(self, step: int) -> None:
        self.wait()
        self.pending = dcp.async_save(  # type: ignore[assignment]
            self.state(),
            checkpoint_id=self.begin(step),
            process_group=self.group,
            async_checkpointer_type=self.mode,
        )

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.result()
            self.pending = None
            self.commit()


class DcpProcess(DcpAsync):
    """It needs `join_group`. Its first save starts the process, which then serves all later ones."""

    name = "DCP process"
    mode = AsyncCheckpointerType.PROCESS


def join_group(folder: Path, rank: int = 0, ranks: int = 1) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=ranks)


class Tidemill(Saver):
    name = "tidemill"
    codec = "auto"
    last: SaveHandle

    def __init__(self, folder: Path, model: torch.nn.Module, optimizer: Any, group: Any = None) -> None:
        super().__init__(folder, model, optimizer, group)
        self.checkpointer = tidemill.Checkpointer(folder, keep=2, group=group, codec=self.codec)
        self.state = {"model": model, "optimizer": optimizer}

    def save(self, step: int) -> None:
        self.last = self.checkpointer.save(step, self.state)

    def wait(self) -> None:
        self.checkpointer.wait()

    def fence(self) -> None:
        self.checkpointer.fence()

    def restore(self) -> None:
        self.checkpointer.restore(self.state)

    def close(self) -> None:
        self.checkpointer.close()


class Uncompressed(Tidemill):
    """Shows the write path alone."""

    name = 'tidemill, codec="none"'
    codec = "none"


def timed(action: Any, *args: Any) -> float:
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start
