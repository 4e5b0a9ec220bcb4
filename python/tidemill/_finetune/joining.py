"""Makes a team of the processes that torchrun has started: their connections, devices and threads."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

from tidemill import Error
from tidemill._cli.launcher import Launch
from tidemill._cli.terminal import one_line, silenced
from tidemill._engine.options import resolve_device, resolve_dtype
from tidemill._finetune.options import Options
from tidemill._finetune.team import Team, spare_from_torchrun
from tidemill._tensors import dtype_name

# These may differ from host to host. What the paths among them lead to is compared later, by its contents.
_OF_A_HOST = {
    "model", "teacher", "data", "eval_data", "chat_template", "out", "cache_dir", "offload_dir", "trace",
    "mirror", "device", "dtype", "device_memory", "host_memory", "staging_memory",
}  # fmt: skip


@contextmanager
def joined(options: Options, launch: Launch) -> Iterator[Team]:
    """Only rank 0 prints inside it. All ranks leave it at once, or torchrun would end the slower ones."""
    if launch.ranks == 1:
        yield Team()
        return
    limit = timedelta(seconds=options.timeout)
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        fresh = dist.PrefixStore(_name_attempt(store, rank, size, options.timeout), store)
        # Gloo works whatever devices the ranks have, so they can tell each other what is wrong with those.
        dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size, timeout=limit)
        team = Team(dist.group.WORLD, options.timeout, reports=launch.local_rank == 0)
    except (RuntimeError, ValueError) as error:
        raise Error(
            f"cannot connect the {launch.ranks} ranks: {one_line(error)}. Check that all have started and "
            "that their hosts reach each other; GLOO_SOCKET_IFNAME chooses the network interface"
        ) from None
    try:
        with nullcontext() if team.leads else silenced():
            device = team.together(lambda: _take_device(options.device, launch))
            team.require_same("their options", _settings(options, device), "Give all hosts the same command")
            on_gpus = device.type == "cuda" and dist.is_nccl_available()
            group = dist.new_group(backend="nccl", timeout=limit) if on_gpus else dist.group.WORLD
            team.collective = {"group": group, "timeout": options.timeout}
            cores = team.survey().cores
            # Where the user has not chosen, torchrun sets it to 1 for ranks that share a host.
            if launch.local_ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
                torch.set_num_threads(cores)
            yield team
            spare_from_torchrun()
            team.each()
    finally:
        spare_from_torchrun()
    # Not after a failure, when NCCL would wait for collectives that will never end.
    dist.destroy_process_group()


def _name_attempt(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """A name that is new, and the same on all ranks.

    After a restart, torchrun's store still has the addresses of the ranks that died, and its count of
    restarts may differ between hosts. So each rank leaves a random question, and rank 0 answers any it finds.
    """
    store, mine = dist.PrefixStore("tidemill/attempts", store), secrets.token_hex(8)
    if rank:
        store.set(f"question/{rank}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.set(f"{name}/{rank}", "")
        return name
    deadline, missing = time.monotonic() + timeout, list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{mine}/{other}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {missing[0]} has not come within {timeout:g} s")
        for question in (f"question/{other}" for other in missing):
            if store.check([question]):
                store.set(f"answer/{store.get(question).decode()}", mine)
        time.sleep(0.02)
    return mine


def _take_device(asked: str, launch: Launch) -> torch.device:
    """Makes it the current one, which is what `auto` and `cuda` then mean."""
    if asked.startswith("cuda:") and launch.local_ranks > 1:
        raise Error(
            f"--device {asked} would put this host's {launch.local_ranks} ranks on one GPU; leave it out, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if asked in ("auto", "cuda") and torch.cuda.is_available():
        if launch.local_ranks > (found := torch.cuda.device_count()):
            raise Error(
                f"each of this host's {launch.local_ranks} ranks needs a GPU, and PyTorch sees {found}; "
                "lower torchrun's --nproc-per-node"
            )
        asked = f"cuda:{launch.local_rank}"
    device = resolve_device(asked)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _settings(options: Options, device: torch.device) -> dict[str, Any]:
    flags = {name: value for name, value in options.flags().items() if name not in _OF_A_HOST}
    flags |= {"device": device.type, "dtype": dtype_name(resolve_dtype(options.dtype, device))}
    flags |= {name: "given" if getattr(options, name) else None for name in ("mirror", "trace", "eval_data")}
    named = {"--" + name.replace("_", "-"): value for name, value in flags.items()}
    return named | {"tidemill's version": version("tidemill")}
