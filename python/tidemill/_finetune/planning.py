"""Feeds a model's sizes and a machine's to the core's memory model, and says what to change."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tidemill import Error, _core
from tidemill._cli.terminal import warn
from tidemill._cli.units import format_size
from tidemill._engine import sizes
from tidemill._engine.options import resolve_device, resolve_dtype
from tidemill._finetune.options import Setup

_DEFAULT_SEQ_LEN = 1024
_DEFAULT_MICRO_BATCH_TOKENS = 4096
# What a run adds to a process that has imported PyTorch: the tokenizer, kernels' code and scratch space,
# and the checkpoint writers' buffers.
_RUNTIME_BYTES = 100 << 20
# Of a GPU's free memory, as the Engine takes it.
_DEVICE_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """These bear on times only, never on what fits."""

    flops: float = 1
    link: float = 1
    update: float = 1
    storage: float = 1
    codec: float = 1
    copy: float = 1
    ratio: float = 1


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _seq_len(asked: int | None, config: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None)
    if asked is None:
        return min(_DEFAULT_SEQ_LEN, limit or _DEFAULT_SEQ_LEN)
    if limit and asked > limit:
        cause = f"--seq-len {asked} is more than the {limit} positions that the model was made for"
        if not getattr(config, "rope_parameters", None):
            raise Error(cause)
        warn(cause)
    return asked


def _active_share(config: Any, whole: sizes.ModelSizes) -> float:
    chosen = getattr(config, "num_experts_per_tok", None)
    counts = (
        getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts")
    )
    experts = next(filter(None, counts), None)
    if not chosen or not experts:
        return 1
    try:
        shared = sum(layer.trainable for layer in sizes.measure(config, ["*.experts.*"]).layers)
    except Error:  # No layer has experts under that name.
        return 1
    total = sum(layer.parameters for layer in whole.layers)
    return float(shared + (total - shared) * chosen / experts) / total


class Planner:
    """With `elsewhere`, a GPU that this machine lacks can be planned for."""

    def __init__(self, setup: Setup, config: Any, *, elsewhere: bool = False) -> None:
        self._setup = setup
        self.present = not (elsewhere and setup.device.startswith("cuda") and not torch.cuda.is_available())
        self.device = resolve_device(setup.device) if self.present else torch.device("cuda")
        assumed = setup.dtype == "auto" and not self.present
        self.dtype = resolve_dtype("bfloat16" if assumed else setup.dtype, self.device)
        self.seq_len = _seq_len(setup.seq_len, config.get_text_config())
        self.rows = min(
            setup.micro_batch_size or max(_DEFAULT_MICRO_BATCH_TOKENS // self.seq_len, 1), setup.batch_size
        )
        self.sizes = sizes.measure(config, setup.freeze)
        self.active_share = _active_share(config, self.sizes)

        resident = _resident_bytes()
        self._runtime_bytes = resident + _RUNTIME_BYTES
        self.host_bytes = setup.host_memory or _core.available_memory() + resident
        self.device_bytes = setup.device_memory
        if self.device_bytes is None and self.present and self.device.type == "cuda":
            self.device_bytes = int(torch.cuda.mem_get_info(self.device)[0] * _DEVICE_SHARE)

    def plan(
        self, tokens: int, speeds: Speeds | None = None, *, update: str | None = None, rows: int | None = None
    ) -> _core.TrainingPlan:
        """For steps of that many tokens. `update` and `rows` try another setting than the given one."""
        speeds = speeds or Speeds()
        model, element = self.sizes, self.dtype.itemsize
        at_once = min((rows or self.rows) * self.seq_len, tokens)
        # The data is not known here, so rows count as packed, which needs masks.
        working = sizes.working_bytes(
            model, element, self.device.type, tokens, at_once, seq_len=min(self.seq_len, tokens), masked=True
        )
        blocks = [_core.PlannedBlock(b.parameters, b.trainable) for b in (model.outer, *model.layers)]
        return _core.plan_training(
            _core.PlannedModel(
                outer=blocks[0],
                layers=blocks[1:],
                largest_tensor=model.largest_tensor,
                hidden_size=model.hidden_size,
                vocab_size=model.vocab_size,
                active_share=self.active_share,
            ),
            _core.Workload(
                element_bytes=element,
                streaming=(update or self._setup.update) == "streaming",
                tokens=tokens,
                working_bytes=working,
                runtime_bytes=self._runtime_bytes,
                staging_bytes=self._setup.staging_memory,
            ),
            _core.Hardware(
                device_is_host=self.device.type == "cpu",
                host_bytes=self.host_bytes,
                device_bytes=self.device_bytes,
                flops=speeds.flops,
                link_speed=speeds.link,
                update_speed=speeds.update,
            ),
            _core.SavePath(speeds.ratio, speeds.storage, speeds.codec, speeds.copy, staging_bytes=0),
        )

    def problem(self, tokens: int) -> str | None:
        """Why steps of that many tokens do not fit, and what to change. None if they do."""
        plan = self.plan(tokens)
        if plan.fits_host and plan.fits_device:
            return None

        def fits(other: _core.TrainingPlan) -> bool:
            return other.fits_device if plan.fits_host else other.fits_host and other.fits_device

        cures = {
            "a lower --staging-memory": plan.fits_device and plan.host_bytes <= self.host_bytes,
            "--micro-batch-size 1": fits(self.plan(tokens, rows=1)),
            "--update streaming --max-grad-norm 0": fits(self.plan(tokens, update="streaming")),
            "a lower --batch-size or --seq-len": fits(self.plan(1)),
        }
        cure = ", or ".join(name for name, helps in cures.items() if helps)
        if not plan.fits_device:
            need, have, kind = plan.device_bytes, self.device_bytes or 0, "device"
            cure = cure or "--freeze on the embeddings, a smaller model or more --device-memory"
        else:
            need, have, kind = plan.host_bytes + plan.staging_bytes, self.host_bytes, "host"
            cure = cure or "--freeze (a frozen parameter takes 4 bytes), a smaller model or a larger machine"
        return f"it needs {format_size(need)} of {kind} memory and has {format_size(have)}; use {cure}"
