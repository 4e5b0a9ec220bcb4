"""The Engine's options, checked before any long work."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from tidemill import _gpu
from tidemill._core import Error
from tidemill._engine.hf.peft_files import Request
from tidemill._engine.memory import Budget
from tidemill._engine.peers import Peers

Folder = str | os.PathLike[str]

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


def resolve_device(device: str | torch.device, *, in_group: bool = False) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        # A launcher may instead have shown each rank only its own GPU.
        if in_group and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
            device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise Error(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise Error(f"cannot use {resolved}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if reason := _gpu.obstacle(index):
        raise Error(f"cannot train on cuda:{index}: {reason}. To train on the CPU, set the device to cpu")
    return torch.device("cuda", index)


def resolve_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    if dtype == "auto":
        fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if fast else torch.float32
    resolved = _DTYPES.get(str(dtype).removeprefix("torch."))
    if resolved is None:
        raise Error(f"dtype must be auto, float32 or bfloat16, not {dtype!r}")
    return resolved


def number(name: str, value: Any, *, least: float = 0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise Error(f"{name} must be a finite number of at least {least:g}{limit}, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Simulation:
    """For tests and benchmarks. The link and the delays apply to the CPU device only."""

    link_bytes_per_second: float = 0
    max_jitter_seconds: float = 0
    overlap: bool = True
    poison: bool = False


@dataclass(kw_only=True)
class Options:
    device: str | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    lr: float = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    update: str = "deferred"
    freeze: Sequence[str] = ()
    lora: Any = None
    router_loss: bool | None = None
    offload_dir: Folder | Sequence[Folder] | None = None
    host_memory: int | None = None
    device_memory: int | None = None
    threads: int | None = None
    fuse: bool = True
    compile: bool = False
    trace: bool = False
    group: Any = None
    timeout: float = 600
    _ranks: Peers = field(default_factory=Peers)
    _simulation: Simulation = field(default_factory=Simulation)
    # `tidemill train` has planned the host's memory already.
    _budget: Budget | None = None
    # For tests and benchmarks: what each block, or every block, has on disk, whatever fits the memory.
    _tiers: int | Sequence[int] | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in given:
            if name not in known:
                public = ", ".join(option for option in known if not option.startswith("_"))
                raise Error(f"the Engine has no option {name!r}; it has {public}")
        return cls(**given)

    @classmethod
    def join(cls, given: dict[str, Any]) -> Peers:
        """Collective. It comes before `parse`, so that every rank hears of an invalid option on one."""
        group, timeout, device = given.get("group"), cls.timeout, torch.device("cpu")
        if group is None:
            return Peers()
        with suppress(Error):
            timeout = _timeout(given.get("timeout", timeout))
        for choice in (given.get("device", "auto"), "auto"):
            with suppress(Error):
                device = resolve_device(choice, in_group=True)
                break
        return Peers.join(group, timeout, device)

    def __post_init__(self) -> None:
        self.device = resolve_device(self.device, in_group=self.group is not None)
        self.timeout = _timeout(self.timeout)
        self.dtype = resolve_dtype(self.dtype, self.device)
        self.lr = number("lr", self.lr)
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise Error(f"betas must be two numbers, not {self.betas!r}")
        self.betas = (number("betas[0]", self.betas[0], below=1), number("betas[1]", self.betas[1], below=1))
        # Smaller is zero in float32, and a parameter without a gradient would become 0 / 0.
        self.eps = number("eps", self.eps, least=1e-37)
        self.weight_decay = number("weight_decay", self.weight_decay)
        if self.max_grad_norm is not None:
            self.max_grad_norm = number("max_grad_norm", self.max_grad_norm)
            if self.max_grad_norm == 0:
                raise Error("max_grad_norm=0 would zero every gradient; pass None to turn clipping off")
        if self.update not in ("deferred", "streaming"):
            raise Error(f"update must be deferred or streaming, not {self.update!r}")
        if self.update == "streaming" and self.max_grad_norm is not None:
            raise Error(
                'update="streaming" changes a layer before the global norm is known; pass max_grad_norm=None'
            )
        self.freeze = (self.freeze,) if isinstance(self.freeze, str) else tuple(self.freeze or ())
        if not all(isinstance(pattern, str) for pattern in self.freeze):
            raise Error(f"freeze must be glob patterns as text, not {self.freeze!r}")
        if self.threads is not None and (type(self.threads) is not int or not 1 <= self.threads <= 4096):
            raise Error(f"threads must be None or a whole number from 1 to 4096, not {self.threads!r}")
        if self.device_memory is not None:
            self.device_memory = int(number("device_memory", self.device_memory, least=1, below=2**63))
        if self.host_memory is not None:
            self.host_memory = max(1, int(number("host_memory", self.host_memory, below=2**63)))
        self.offload_folders = _folders(self.offload_dir)
        self.lora = None if self.lora is None else Request.parse(self.lora)


def _timeout(given: Any) -> float:
    return number("timeout", given, least=0.001, below=10**8)


def _folders(given: Any) -> list[str]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in listed):
        raise Error(f"offload_dir must be a folder, or a list with one on each drive, not {given!r}")
    if remote := [each for each in listed if "://" in os.fspath(each)]:
        raise Error(f"offload_dir must be on a local drive, and {remote[0]} is a URL")
    folders = [str(Path(os.path.expanduser(each)).absolute()) for each in listed]
    if odd := [each for each in folders if each.encode(errors="replace").decode() != each]:
        raise Error(f"offload_dir must have a name in UTF-8, and {odd[0]!r} is not")
    return folders
