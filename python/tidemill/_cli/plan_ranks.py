"""What `tidemill plan --gpus` adds: the speed between the GPUs, and the command that starts such a run."""

import typer

from tidemill._cli import config as config_file
from tidemill._cli.command_line import torchrun, with_flags
from tidemill._cli.gpus import Gpu

# About what a network of 100 Gbit/s carries.
_NETWORK_SPEED = 10 << 30
_ONLY_OF_PLAN = (
    "--gpu", "--gpus", "--hosts", "--tflops", "--link-speed", "--peer-speed", "--update-speed",
    "--disk-speed", "--storage-speed", "--codec-speed", "--ratio", "--json",
)  # fmt: skip


def usual_peer_speed(gpu: Gpu | None, hosts: int, link_speed: float) -> float:
    """Without NVLink, the traffic between GPUs shares PCIe with their uploads."""
    within_a_host = (gpu and gpu.nvlink_speed) or link_speed / 2
    return within_a_host if hosts == 1 else min(within_a_host, _NETWORK_SPEED)


def train_command(context: typer.Context, gpus: int, hosts: int) -> str:
    missing = {"data": "DATA", "out": "DIR"}
    added = {f"--{name}": [word] for name, word in missing.items() if not config_file.given(context, name)}
    return with_flags(context, added, start=[*torchrun(gpus, hosts), "train"], without=_ONLY_OF_PLAN)
