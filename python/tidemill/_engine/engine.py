"""The Engine: full-precision training of a decoder whose state is larger than the device.

This file makes one. What it does then is in `computing` and `stateful`.
"""

import copy
import gc
import os
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from tidemill._engine.hf import versions  # First, since it refuses an old transformers.

# isort: split
from transformers import PreTrainedConfig

from tidemill import _core
from tidemill._core import Error
from tidemill._engine import agreement, loading, offload, shards, state
from tidemill._engine.batches import input_limits
from tidemill._engine.budget import host_budget
from tidemill._engine.computing import Computing
from tidemill._engine.hf import families, peft_files, source, stored
from tidemill._engine.hf.check import Findings, check_family
from tidemill._engine.hf.conversion import Pretrained
from tidemill._engine.hf.origin import Origin
from tidemill._engine.hf.router import wants_router_loss
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.stored import Stored
from tidemill._engine.hf.templates import Templates
from tidemill._engine.host import Host
from tidemill._engine.memory import Budget, MemoryModel
from tidemill._engine.options import Options, resolve_device, resolve_dtype
from tidemill._engine.runner import Runner, device_limit
from tidemill._engine.sizes import ModelSizes
from tidemill._state import owners

_TRACE_SPANS = 200_000
# The sizes that `device_memory` is held against leave out the padding between tensors.
_ALIGNMENT_ALLOWANCE = 1 << 20


class Engine(Computing):
    """Trains a transformers decoder offloaded to host memory. Start with `from_pretrained`."""

    @classmethod
    def from_pretrained(cls, name_or_dir: str | os.PathLike[str] | source.Source, **options: Any) -> Self:
        """Returns an Engine with a pretrained model's weights, which it loads one tensor at a time.

        Args:
            name_or_dir: A Hugging Face model's name or folder, with safetensors weights: plain, MXFP4 or FP8.
            **options: AdamW's `lr`, `betas`, `eps` and `weight_decay`; `max_grad_norm`, `device`, `dtype`,
                `update`, `freeze`, `lora`, `router_loss`, `offload_dir`, `host_memory`, `device_memory`,
                `threads`, `fuse`, `compile` and `trace`. See docs/engine.md. With a process `group` (and a
                `timeout`), its ranks share the model and all must call this. See docs/engine-ranks.md.
        Raises:
            Error: An option is invalid, or the model is missing, unsupported or too large for the device.
        Example:
            engine = tidemill.Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", lr=1e-5)
        """
        with _starting(options) as parsed:
            found = name_or_dir if isinstance(name_or_dir, source.Source) else source.resolve(name_or_dir)
            if parsed.lora:
                found = parsed.lora.fit(found)
            engine = cls._without_weights(found, parsed)
            engine._load(found)
        return engine

    @classmethod
    def _for_restore(cls, found: source.Source, **options: Any) -> Self:
        """Reads only weights that checkpoints lack, and refuses to step, evaluate or save until a restore."""
        with _starting(options) as parsed:
            engine = cls._without_weights(found, parsed)
            if engine._state.base:
                engine._load(found)
        engine._begin_restore()
        return engine

    @classmethod
    def _without_weights(cls, found: source.Source, options: Options) -> Self:
        engine = cls(stored.unquantised(found.config), options, files=found.stored)
        peft_files.report_ignored(found, options.lora)
        engine._state.name_source(found)
        engine._origin = Origin.of(found, engine._templates.model)
        loading.describe_as_first_rank(engine._state, engine._ranks)
        return engine

    def _load(self, found: source.Source) -> None:
        loading.load_pretrained(self._state, self._ranks, self._templates.model, self._options.lora, found)

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **options: Any) -> Self:
        """Like `from_pretrained`, with the same `options` and errors, but with random weights for `config`.

        Example:
            torch.manual_seed(0)  # The weights follow this seed.
            engine = tidemill.Engine.from_config(transformers.GPT2Config(n_layer=2), lr=3e-4)
        """
        with _starting(options) as parsed:
            engine = cls(config, parsed)
            loading.describe_as_first_rank(engine._state, engine._ranks)
            loading.load_random(engine._state, engine._ranks, engine._templates.model, parsed.lora, config)
        return engine

    @torch.inference_mode(False)
    def __init__(
        self,
        config: PreTrainedConfig,
        options: Options,
        findings: Findings | None = None,
        *,
        files: Stored | None = None,
    ) -> None:
        self.device = resolve_device(options.device)
        self.dtype = resolve_dtype(options.dtype, self.device)
        self.config = copy.deepcopy(config)
        skeleton = Skeleton(self.config, self.dtype, options.freeze, options.lora)
        if stored.quantisation(config):
            raise Error(
                f"this config is quantised, and random weights are not; delete its {stored.QUANTISATION}"
            )
        self.supports_packing = families.supports_packing(config)
        router_loss = wants_router_loss(skeleton, options.router_loss)
        ranks = self._ranks = options._ranks
        shards.clear_abandoned(options.offload_folders)
        if not ranks.alone:
            ranks.each(None, equal=agreement.settings(options, config, router_loss))
        findings = findings or self._vet(router_loss)
        for weight in skeleton.weights:
            weight.trainable &= weight.name not in findings.unused
        if files and not all(weight.trainable for weight in skeleton.weights):
            skeleton.hold_as_published(Pretrained(skeleton.model, files).forms)

        if not ranks.alone:
            ranks.each(None, equal=agreement.layout(skeleton))
            # Before the device's memory is measured, since NCCL takes some.
            ranks.open_transport(self.device, self.dtype)
        host = Host.survey(ranks)

        self._options = options
        sizes = ModelSizes(skeleton, self.dtype)
        self._memory = MemoryModel(sizes, self.dtype.itemsize, self.device.type, ranks=ranks.size)
        self._limits = input_limits(skeleton, self.device, self.dtype, router_loss=router_loss)
        limit = device_limit(options, self.device)
        self._memory.require_room(1, limit)
        budget = options._budget = options._budget or self._host_budget(host)
        if options.offload_folders:
            gc.collect()  # An Engine that was dropped may still hold the folder, from an error's traceback.
        # With a GPU, one core is left to launch its kernels.
        threads = options.threads or max(1, host.cores - (self.device.type == "cuda"))
        tiers = budget.offload.tiers if budget.offload else ()
        self._state = state.HostState(skeleton, options, self.device, threads, tiers, shards.Shards.of(ranks))
        ranks.optimizer = self._state.optimizer
        if ranks.transport:
            ranks.transport.reserve(self._memory.scratch_bytes)
        self._pipeline = _core.Pipeline(
            self._state.optimizer,
            -1 if self.device.type == "cpu" else self.device.index,
            memory_limit=limit + _ALIGNMENT_ALLOWANCE,
            ranks=ranks.size,
            **vars(options._simulation),
        )
        self._templates = Templates(
            skeleton,
            self._state,
            self._pipeline,
            device=self.device,
            dtype=self.dtype,
            tuple_length=findings.tuple_length,
            router_loss=router_loss,
            compile=families.compiles(config, self.device.type, fuse=options.fuse, compile=options.compile),
        )
        self._runner = Runner(
            self._templates, self._pipeline, self._state.optimizer, self._memory, options, limit
        )
        self._trace = deque(maxlen=_TRACE_SPANS if options.trace else 0)
        self._origin = None
        self._restoring = False
        self._process = os.getpid()
        self._lock = threading.RLock()
        owners.engines.add(self)

    def _host_budget(self, host: Host) -> Budget:
        options, memory = self._options, self._memory
        on_disk, update = bool(options.offload_folders), options.update
        if options._tiers is None:
            return host_budget(
                memory, host_memory=options.host_memory, on_disk=on_disk, update=update, host=host
            )
        blocks = memory.shares
        tiers = [options._tiers] * len(blocks) if isinstance(options._tiers, int) else options._tiers
        forced = offload.measure(blocks, self.dtype.itemsize, streaming=update == "streaming", tiers=tiers)
        return host_budget(memory, host_memory=None, on_disk=False, update=update, host=host)._replace(
            offload=forced
        )

    def _vet(self, router_loss: bool) -> Findings:
        doubt = versions.untested()
        if not families.is_tested(self.config):
            doubt = f"{self.config.model_type} is not among the families that tidemill tests"
        if not doubt:
            return Findings()

        def probe(config: PreTrainedConfig, findings: Findings, weights: dict[str, torch.Tensor]) -> Engine:
            options = Options(device="cpu", lr=0, betas=(0, 0), max_grad_norm=None, router_loss=router_loss)
            engine = Engine(config, options, findings)
            engine._state.load_weights(weights.items(), fresh=False)
            return engine

        findings = check_family(self.config, router_loss, probe)
        passed = "on a shrunken copy in float32, loss and gradients matched autograd's"
        warnings.warn(f"{doubt}. Its only check was just now: {passed}.", stacklevel=2)
        return findings


@contextmanager
def _starting(given: dict[str, Any]) -> Iterator[Options]:
    """Around all the making of an Engine, so that it fails on every rank or on none."""
    ranks = Options.join(given)
    with ranks.call("make the Engine"):
        yield Options.parse({**given, "_ranks": ranks})
