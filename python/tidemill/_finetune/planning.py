"""Whether a model fits a machine, what to change if it does not, and how long a step takes."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tidemill import Error, _core
from tidemill._cli.terminal import warn
from tidemill._cli.units import format_size
from tidemill._engine import sizes
from tidemill._engine.hf import families
from tidemill._engine.memory import DEVICE_SHARE, Budget, Footprint, Load, MemoryModel
from tidemill._engine.options import resolve_device, resolve_dtype
from tidemill._finetune.options import Setup

_DEFAULT_SEQ_LEN = 1024
_DEFAULT_MICRO_BATCH_TOKENS = 4096
# What a run adds to a process that has imported PyTorch: the tokenizer, kernels' code and scratch space,
# and the checkpoint writers' buffers.
_RUNTIME_BYTES = 100 << 20


def choose_seq_len(asked: int | None, config: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None)
    if asked is None:
        return min(_DEFAULT_SEQ_LEN, limit or _DEFAULT_SEQ_LEN)
    if limit and asked > limit:
        cause = f"--seq-len {asked} is more than the {limit} positions that the model was made for"
        if not getattr(config, "rope_parameters", None):
            raise Error(cause)
        warn(cause)
    return asked


def _active_share(config: Any, total: int) -> float:
    """Of the `total` parameters in the layers, the share that one token uses. It is below 1 with experts."""
    chosen = getattr(config, "num_experts_per_tok", None)
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if not chosen or not experts:
        return 1
    try:
        shared = sum(layer.trainable for layer in sizes.measure(config, ["*.experts.*"]).layers)
    except Error:  # No layer has experts under that name.
        return 1
    return float(shared + (total - shared) * chosen / experts) / total


class Planner:
    """With `elsewhere`, a GPU that this machine lacks can be planned for."""

    def __init__(self, setup: Setup, config: Any, *, elsewhere: bool = False) -> None:
        self._setup = setup
        self.present = not (elsewhere and setup.device.startswith("cuda") and not torch.cuda.is_available())
        self.device = resolve_device(setup.device) if self.present else torch.device("cuda")
        assumed = setup.dtype == "auto" and not self.present
        self.dtype = resolve_dtype("bfloat16" if assumed else setup.dtype, self.device)
        self.seq_len = choose_seq_len(setup.seq_len, config.get_text_config())
        self.rows = min(
            setup.micro_batch_size or max(_DEFAULT_MICRO_BATCH_TOKENS // self.seq_len, 1), setup.batch_size
        )
        self.compiles = families.compiles(config, self.device.type, fuse=setup.fuse, compile=setup.compile)
        self.measure(config)

        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        host, device = setup.host_memory or _core.available_memory() + resident, setup.device_memory
        if device is None and self.present and self.device.type == "cuda":
            device = int(torch.cuda.mem_get_info(self.device)[0] * DEVICE_SHARE)
        self.budget = Budget(host, device, setup.staging_memory, runtime=resident + _RUNTIME_BYTES)

    def measure(self, config: Any, files: Sequence[Path] = (), lora: dict[str, Any] | None = None) -> None:
        """Again if the vocabulary changes, or once the weights' `files` are here."""
        self._config = config
        self.sizes = sizes.measure(config, self._setup.freeze)
        self._memory = MemoryModel(self.sizes, self.dtype.itemsize, self.device.type)

    def plan(self, tokens: int, *, update: str | None = None, rows: int | None = None) -> Footprint:
        """For steps of that many tokens. `update` and `rows` try another setting than the given one."""
        at_once = min((rows or self.rows) * self.seq_len, tokens)
        # The data is not known here, so rows count as packed or padded, for which some families need masks.
        load = Load(tokens, at_once, min(self.seq_len, tokens), not self.sizes.takes_examples, self.compiles)
        return Footprint(self._memory, load, self.budget, update or self._setup.update)

    def step_time(self, tokens: int, *, flops: float, link: float, updates: float) -> tuple[float, int]:
        """The seconds that a step takes at best, and the tokens that it needs to hide the transfers."""
        plan, outer, streaming = self.plan(tokens), self.sizes.outer, self._setup.update == "streaming"
        parameters, trainable = plan.parameters - outer.parameters, plan.trainable - outer.trainable
        # A product costs two operations a parameter and token. Attention's own are left out.
        a_token = 2 * parameters * _active_share(self._config, parameters) / flops
        one_pass, update = a_token * tokens, plan.trainable / updates
        upload, spill = self.dtype.itemsize * parameters / link, plan.spilled_bytes / link
        forward = max(one_pass, upload, spill, 0 if streaming else update)
        recomputed = 1 - plan.placement.kept / len(self.sizes.layers)
        passes, again = 1 + recomputed + trainable / parameters, upload - plan.kept_weight_bytes / link
        backward = max(passes * one_pass, again + spill, update if streaming else 0)
        loss = 6 * self.sizes.vocab_size * self.sizes.hidden_size * tokens / flops
        # Forward has the least compute to hide an upload behind: backward has two or three passes for it.
        return forward + loss + backward, math.ceil(upload / a_token)

    def problem(self, tokens: int) -> str | None:
        """Why steps of that many tokens do not fit, and what to change. None if they do."""
        plan = self.plan(tokens)
        if plan.fits_host and plan.fits_device:
            return None

        def fits(other: Footprint) -> bool:
            return other.fits_device if plan.fits_host else other.fits_host and other.fits_device

        cures = {
            "a lower --staging-memory": plan.fits_device and plan.host_bytes <= self.budget.host,
            "--micro-batch-size 1": fits(self.plan(tokens, rows=1)),
            "--update streaming --max-grad-norm 0": fits(self.plan(tokens, update="streaming")),
            "a lower --batch-size or --seq-len": fits(self.plan(1)),
        }
        cure = ", or ".join(name for name, helps in cures.items() if helps)
        need: float
        if not plan.fits_device:
            need, have, kind = plan.device_bytes, self.budget.device or 0, "device"
            cure = cure or "--freeze on the embeddings, a smaller model or more --device-memory"
        else:
            need, have, kind = plan.host_bytes + plan.staging_bytes, self.budget.host, "host"
            cure = cure or "--freeze (a frozen parameter takes 4 bytes), a smaller model or a larger machine"
        return f"it needs {format_size(need)} of {kind} memory and has {format_size(have)}; use {cure}"
