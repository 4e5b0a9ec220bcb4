"""Whether a run fits a machine."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from tidemill import Error
from tidemill._cli.terminal import warn
from tidemill._cli.units import format_size
from tidemill._engine import sizes
from tidemill._engine.budget import process_budget, with_offload
from tidemill._engine.hf import families, peft_settings, vocabulary
from tidemill._engine.host import Host
from tidemill._engine.memory import DEVICE_SHARE, Footprint, Load, MemoryModel
from tidemill._engine.options import resolve_device, resolve_dtype
from tidemill._finetune import disk_space
from tidemill._finetune.options import Setup
from tidemill._finetune.share import Share

_DEFAULT_SEQ_LEN = 1024
_DEFAULT_MICRO_BATCH_TOKENS = 4096
# Python, PyTorch and CUDA's libraries on another machine, of which this process says little.
_ASSUMED_RUNTIME_BYTES = 2 << 30
# The options that change what a model's blocks hold.
_MEASURED = {"freeze", "lora_rank", "dtype"}


def choose_seq_len(asked: int | None, config: Any, subject: str = "the model") -> int:
    limit = getattr(config, "max_position_embeddings", None)
    if asked is None:
        return min(_DEFAULT_SEQ_LEN, limit or _DEFAULT_SEQ_LEN)
    if limit and asked > limit:
        cause = f"--seq-len {asked} is more than the {limit} positions that {subject} was made for"
        if not getattr(config, "rope_parameters", None):
            raise Error(cause)
        warn(cause)
    return asked


class DoesNotFitError(Error):
    """Carries what it takes to look for a run that would."""

    def __init__(self, message: str, planner: "Planner", tokens: int | None) -> None:
        super().__init__(message)
        self.planner, self.tokens = planner, tokens


class Planner:
    """Unless `present`, the plan is for another machine, which has a GPU and enough disk.

    Budgets, plans and counts of tokens are for one of the `ranks`, on `host`. Errors speak of the whole host.
    """

    def __init__(
        self,
        setup: Setup,
        config: Any,
        *,
        files: Sequence[Path] = (),
        present: bool = True,
        ranks: int = 1,
        whole_micro_batches: bool = False,
    ) -> None:
        self.setup, self.present, self.ranks = setup, present, ranks
        self._share = Share(ranks=ranks, whole_micro_batches=whole_micro_batches)
        self.device = resolve_device(setup.device) if present else torch.device("cuda")
        self.dtype = resolve_dtype(
            "bfloat16" if setup.dtype == "auto" and not present else setup.dtype, self.device
        )
        self.seq_len = choose_seq_len(setup.seq_len, config.get_text_config())
        self.compiles = families.compiles(config, self.device.type, fuse=setup.fuse, compile=setup.compile)
        self._published = self.config = config
        self._files = files
        self._measure()
        device = setup.device_memory
        if device is None and present and self.device.type == "cuda":
            device = int(torch.cuda.mem_get_info(self.device)[0] * DEVICE_SHARE)
        self._device_memory = device
        self.share(Host.survey())  # After measuring, which imports the model's code.

    def share(self, host: Host) -> None:
        """Until this is called, the plan is for a rank that has its host to itself."""
        self.host, setup = host, self.setup
        self.budget = process_budget(setup.host_memory, self._device_memory, setup.staging_memory, host)
        if not self.present:
            self.budget = self.budget._replace(runtime=_ASSUMED_RUNTIME_BYTES)
        self._divide_memory()

    @property
    def examples(self) -> int:
        """A rank's part of a step, if that is divided evenly."""
        return -(-self.setup.batch_size // self.ranks)

    @property
    def example_tokens(self) -> int:
        """The most that an example can have."""
        return self.setup.sides * self.seq_len

    @property
    def rows(self) -> int:
        """In a micro-batch. For preferences, these are pairs of rows."""
        return min(self.most_rows, self.examples)

    @property
    def most_rows(self) -> int:
        """In a micro-batch, however many examples there are."""
        return self.setup.micro_batch_size or max(_DEFAULT_MICRO_BATCH_TOKENS // self.example_tokens, 1)

    @property
    def step_tokens(self) -> int:
        """The most that a step can have, whatever the data."""
        return self._share.most(self.setup.batch_size, self.rows) * self.example_tokens

    def resize(self, rows: int) -> None:
        """Plans for embeddings with that many rows."""
        if rows != self.sizes.vocab_size:
            self.config = vocabulary.resized(self._published, rows)
            self._measure()
            self._divide_memory()

    def changed(self, **changes: Any) -> Self:
        """The same model on the same machine, with these options changed."""
        other = copy.copy(self)
        other.setup = replace(self.setup, **changes)
        other.seq_len = changes.get("seq_len", self.seq_len)
        staging, sharing = other.setup.staging_memory, self.host.ranks
        other.budget = self.budget._replace(
            host=changes.get("host_memory", self.budget.host * sharing) // sharing,
            device=changes.get("device_memory", self.budget.device),
            staging=staging and staging // sharing,
        )
        if changes.keys() & _MEASURED:
            other.dtype = resolve_dtype(changes.get("dtype", self.dtype), self.device)
            other._measure()
        other.memory = other._memory_model()
        other._divide_memory()
        return other

    def plan(self, tokens: int | None = None) -> Footprint:
        """For steps of that many tokens, or else of the most."""
        return Footprint(self.memory, self._load(tokens), self.budget, self.setup.update)

    def export_bytes(self, dtype: str) -> int:
        """On disk. An adapter is written in float32."""
        merged = sum(block.parameters for block in self.memory.blocks) - self.sizes.adapter
        return (2 if dtype == "bfloat16" else 4) * merged * self.setup.merge + 4 * self.sizes.adapter

    def problem(self, tokens: int | None = None) -> str | None:
        """Why steps of that many tokens do not fit. None if they do."""
        plan, budget, sharing = self.plan(tokens), self.budget, self.host.ranks
        lacking = []
        if not plan.fits_device:
            lacking.append(("of device memory", plan.device_bytes, budget.device or 0))
        if not plan.fits_host:
            memory = "of host memory" + f" for {sharing} ranks" * (sharing > 1)
            need = plan.host_bytes + int(plan.staging_bytes)
            lacking.append((memory, sharing * need, sharing * budget.host))
        if self.present and not lacking:
            state = disk_space.striped(self.setup.offload_dir, sharing * plan.offload.disk_bytes)
            for folder, needed, free in disk_space.shortages(state):
                lacking.append((f"of disk in {folder}", needed, free))
        needs = (f"{format_size(need)} {what} and has {format_size(have)}" for what, need, have in lacking)
        return "it needs " + ", and ".join(needs) if lacking else None

    def require_fit(self, tokens: int | None) -> None:
        """With None the size of a step is not known yet, so only what any step needs can be refused."""
        if problem := self.problem(tokens or 1):
            raise DoesNotFitError(f"cannot train {self.setup.model}: {problem}", self, tokens)

    def _measure(self) -> None:
        self.lora = self.setup.lora
        # The rows for added tokens could not be learnt unless their matrices were trained too.
        if self.lora and vocabulary.size(self.config) > vocabulary.size(self._published):
            self.lora |= peft_settings.with_embeddings(self.config)
        self.sizes = sizes.measure(
            self.config, self.setup.freeze, dtype=self.dtype, lora=self.lora, files=self._files
        )
        self.memory = self._memory_model()

    def _memory_model(self) -> MemoryModel:
        return MemoryModel(
            self.sizes, self.dtype.itemsize, self.device.type, exports=self.setup.merge, ranks=self.ranks
        )

    def _divide_memory(self) -> None:
        self.budget = self.budget._replace(offload=None)
        if self.setup.offload_dir:
            budget = with_offload(self.memory, self._load(None), self.budget, self.setup.update)
            # A small model takes less memory than the disk's buffers would.
            if budget.offload and budget.offload.memory_bytes <= self.plan().offload.memory_bytes:
                self.budget = budget

    def _load(self, tokens: int | None) -> Load:
        tokens = tokens or self.step_tokens
        at_once = min(self.rows * self.example_tokens, tokens)
        # The data is not known here, so rows count as packed or padded, for which some families need masks.
        masked, scored = not self.sizes.takes_examples, min(self.setup.scored_tokens, self.sizes.vocab_size)
        return Load(tokens, at_once, min(self.seq_len, tokens), masked, self.compiles, scored)
