"""The Engine: full-precision training of a decoder whose state is larger than the device."""

import copy
import gc
import os
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from tidemill._engine.hf import versions  # First, since it refuses an old transformers.

# isort: split
from transformers import PreTrainedConfig

from tidemill import _core, _gpu
from tidemill._arguments import AcceptedChanges, accepted_changes
from tidemill._core import Error
from tidemill._engine import offload, state, timings
from tidemill._engine.batches import MicroBatches, in_runs, input_limits, read_micro_batches
from tidemill._engine.budget import host_budget
from tidemill._engine.fusion import room_for_graphs
from tidemill._engine.hf import families, peft_files, source, stored
from tidemill._engine.hf.check import Findings, check_family
from tidemill._engine.hf.conversion import Pretrained
from tidemill._engine.hf.export import export
from tidemill._engine.hf.origin import Origin
from tidemill._engine.hf.router import wants_router_loss
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.stored import Stored
from tidemill._engine.hf.templates import Templates
from tidemill._engine.memory import Budget, MemoryModel
from tidemill._engine.options import Options, number, resolve_device, resolve_dtype
from tidemill._engine.runner import OUT_OF_MEMORY, Runner, device_limit
from tidemill._engine.sizes import ModelSizes
from tidemill._state import owners

_TRACE_SPANS = 200_000
# The sizes that `device_memory` is held against leave out the padding between tensors.
_ALIGNMENT_ALLOWANCE = 1 << 20


@dataclass(frozen=True)
class StepResult:
    loss: float
    # Before clipping.
    grad_norm: float
    tokens: int
    label_tokens: int
    skipped: bool
    skip_reason: str | None
    timings: dict[str, float]


@dataclass(frozen=True)
class EvalResult:
    loss: float
    tokens: int
    label_tokens: int


class Engine:
    """Trains a transformers decoder offloaded to host memory. Start with `from_pretrained`."""

    @classmethod
    def from_pretrained(cls, name_or_dir: str | os.PathLike[str] | source.Source, **options: Any) -> Self:
        """Returns an Engine with a pretrained model's weights, which it loads one tensor at a time.

        Args:
            name_or_dir: A Hugging Face model's name or folder, with safetensors weights: plain, MXFP4 or FP8.
            **options: AdamW's `lr`, `betas`, `eps` and `weight_decay`; `max_grad_norm`, `device`, `dtype`,
                `update`, `freeze`, `lora`, `router_loss`, `offload_dir`, `host_memory`, `device_memory`,
                `threads`, `fuse`, `compile` and `trace`. See docs/engine.md.
        Raises:
            Error: An option is invalid, or the model is missing, unsupported or too large for the device.
        Example:
            engine = tidemill.Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", lr=1e-5)
        """
        parsed = Options.parse(options)
        found = name_or_dir if isinstance(name_or_dir, source.Source) else source.resolve(name_or_dir)
        if parsed.lora:
            found = parsed.lora.fit(found)
        engine = cls._without_weights(found, parsed)
        engine._load(found)
        return engine

    @classmethod
    def _for_restore(cls, found: source.Source, **options: Any) -> Self:
        """Reads only weights that checkpoints lack, and refuses to step, evaluate or save until a restore."""
        engine = cls._without_weights(found, Options.parse(options))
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
        return engine

    def _load(self, found: source.Source) -> None:
        tensors = Pretrained(self._templates.model, found.stored)
        self._state.load_weights(tensors, fresh=False, grown_from=found.grown_from)
        self._start_adapter()

    def _start_adapter(self) -> None:
        if adapter := self._state.adapter:
            values = self._options.lora.first_values(adapter, self._templates.model, self._state.values)
            self._state.load_adapter(values)

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **options: Any) -> Self:
        """Like `from_pretrained`, with the same `options` and errors, but with random weights for `config`.

        Example:
            torch.manual_seed(0)  # The weights follow this seed.
            engine = tidemill.Engine.from_config(transformers.GPT2Config(n_layer=2), lr=3e-4)
        """
        engine = cls(config, Options.parse(options))
        engine._state.load_weights(Skeleton(config).fresh_weights(), fresh=True)
        engine._start_adapter()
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
        findings = findings or self._vet(router_loss)
        for weight in skeleton.weights:
            weight.trainable &= weight.name not in findings.unused
        if files and not all(weight.trainable for weight in skeleton.weights):
            skeleton.hold_as_published(Pretrained(skeleton.model, files).forms)

        self._options = options
        self._memory = MemoryModel(ModelSizes(skeleton, self.dtype), self.dtype.itemsize, self.device.type)
        self._limits = input_limits(skeleton, self.device, self.dtype, router_loss=router_loss)
        limit = device_limit(options, self.device)
        self._memory.require_room(1, limit)
        budget = options._budget = options._budget or self._host_budget()
        if options.offload_folders:
            gc.collect()  # An Engine that was dropped may still hold the folder, from an error's traceback.
        # With a GPU, one core is left to launch its kernels.
        threads = options.threads or max(1, _core.available_cores() - (self.device.type == "cuda"))
        self._state = state.HostState(
            skeleton, options, self.device, threads, budget.offload.tiers if budget.offload else ()
        )
        self._pipeline = _core.Pipeline(
            self._state.optimizer,
            -1 if self.device.type == "cpu" else self.device.index,
            memory_limit=limit + _ALIGNMENT_ALLOWANCE,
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
        self._trace: deque[_core.Span] = deque(maxlen=_TRACE_SPANS if options.trace else 0)
        self._origin: Origin | None = None
        self._restoring = False
        self._process = os.getpid()
        self._lock = threading.RLock()
        owners.engines.add(self)

    def _host_budget(self) -> Budget:
        options, memory = self._options, self._memory
        on_disk, update = bool(options.offload_folders), options.update
        if options._tiers is None:
            return host_budget(memory, host_memory=options.host_memory, on_disk=on_disk, update=update)
        blocks = [memory.sizes.outer, *memory.sizes.layers]
        tiers = [options._tiers] * len(blocks) if isinstance(options._tiers, int) else options._tiers
        forced = offload.measure(blocks, self.dtype.itemsize, streaming=update == "streaming", tiers=tiers)
        return host_budget(memory, host_memory=None, on_disk=False, update=update)._replace(offload=forced)

    @property
    def steps(self) -> int:
        """The number of updates applied, which leaves out skipped steps. Ask it after an interrupt."""
        return self._state.optimizer.steps

    def step(self, micro_batches: MicroBatches, lr: float | None = None) -> StepResult:
        """Runs forward and backward on each micro-batch, accumulates the gradients and makes one update.

        Args:
            micro_batches: Dicts of [rows, tokens] integers: `input_ids`, `labels` (not shifted, and -100 for
                no loss), and optionally `attention_mask` and `position_ids`.
            lr: The learning rate for this step only.
        Returns:
            The mean `loss` over all label tokens, `grad_norm`, token counts and `timings`. If the gradient
            was not finite, `skipped` is true and the weights are unchanged.
        Raises:
            Error: A micro-batch is malformed, no token has a label, or the device is out of memory.
        Example:
            loss = engine.step([{"input_ids": ids, "labels": ids}]).loss
        """
        rate = self._options.lr if lr is None else number("lr", lr)
        batches = list(read_micro_batches(micro_batches, self._limits))
        labelled = [batch for batch in batches if batch.label_tokens]
        if not labelled:
            raise _no_labels("step", len(batches))
        with self._computing("step", training=True) as stream:
            optimizer = self._state.optimizer
            start = optimizer.now()
            outcome, loss = self._runner.step(labelled, stream, rate)
            if not outcome.applied:
                self._require_whole("finish the step, whose gradient is not finite")
            return StepResult(
                loss=loss,
                grad_norm=outcome.grad_norm,
                tokens=sum(batch.tokens for batch in batches),
                label_tokens=sum(batch.label_tokens for batch in batches),
                skipped=not outcome.applied,
                skip_reason=None if outcome.applied else "the gradient is not finite",
                timings=timings.summarise(self._take_spans(), optimizer.now() - start),
            )

    def evaluate(self, micro_batches: MicroBatches) -> EvalResult:
        """Returns the mean cross-entropy as `loss`, without dropout or the router loss, and token counts.

        `micro_batches` and the errors are those of `step`. An iterable is read as evaluation goes.

        Example:
            loss = engine.evaluate([{"input_ids": ids, "labels": ids}]).loss
        """
        total, tokens, label_tokens, count = 0.0, 0, 0, 0
        batches = read_micro_batches(micro_batches, self._limits)
        for run in in_runs(batches, self._runner.evaluation_tokens()):
            count += len(run)
            tokens += sum(batch.tokens for batch in run)
            if labelled := [batch for batch in run if batch.label_tokens]:
                with self._computing("evaluate", training=False) as stream:
                    loss = self._runner.evaluate(labelled, stream)
                    self._take_spans()
                labels = sum(batch.label_tokens for batch in labelled)
                total += loss * labels
                label_tokens += labels
        if not label_tokens:
            raise _no_labels("evaluate", count)
        return EvalResult(total / label_tokens, tokens, label_tokens)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, dtype: str | torch.dtype = "float32"
    ) -> None:
        """Writes a Hugging Face folder: after `from_pretrained`, the source's files with the new weights.

        That includes the source's tokenizer, unless the folder has one. A LoRA adapter is merged into the
        weights. See docs/export.md.

        Args:
            folder: Is created if needed. A model in it is replaced, and other files are left alone.
            dtype: "float32", or "bfloat16" for half the size.
        Raises:
            Error: The folder cannot be written, or an update or a restore stopped half way.
        Example:
            engine.save_pretrained("my-model", dtype="bfloat16")
        """
        with self._exclusive():
            self._require_whole("export")
            adapter, values = self._state.adapter, self._state.values
            if self._state.base and self._origin:
                self._state.base.spare(folder, self._origin.folder)
            peft_files.check_none_in(folder, merged=adapter is not None)
            read = adapter.merging(values) if adapter else values
            export(folder, self.config, read, dtype=dtype, origin=self._origin)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes the LoRA adapter alone, in float32, for PEFT's `PeftModel.from_pretrained` or for `lora=`.

        Args:
            folder: Is created if needed. An adapter in it is replaced, and other files are left alone.
        Raises:
            Error: The Engine has no adapter, the folder cannot be written, or an update stopped half way.
        Example:
            engine.save_adapter("my-adapter")
        """
        with self._exclusive():
            adapter, base = self._state.adapter, self._state.base
            if adapter is None:
                raise Error("cannot save an adapter: this Engine was made without lora=; use save_pretrained")
            self._require_whole("save the adapter")
            peft_files.save(folder, adapter, self._state.values, base.name if base else "", self._origin)

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights, optimizer state and config as handles to the Engine's memory, not copies.

        Example:
            tidemill.save(engine.state_dict(), "engine.tide")
        """
        with self._exclusive():
            self._require_whole("save")
            return self._state.tree()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, accept_changes: AcceptedChanges = False
    ) -> None:
        """Loads the weights and the optimizer's state. The Engine keeps its own config and options.

        Args:
            state_dict: What `state_dict` returned, or `tidemill.load` read.
            accept_changes: The settings of the config that may differ from the saved ones, or True for any.
        Raises:
            Error: The model, `freeze`, the adapter's base, or a setting that changes the computation differs.
        Example:
            engine.load_state_dict(tidemill.load("engine.tide"), accept_changes=["rope_theta"])
        """
        accepted = accepted_changes(accept_changes)
        found = self._changes(state_dict, accepted) if isinstance(state_dict, Mapping) else []
        changes = [problem for _, problem in found]
        with self._exclusive(), torch.no_grad():
            self._state.load_tree(state_dict, changes, in_place=self._restoring)
            self._restoring = False

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of the latest steps to `path`. Raises Error unless made with `trace=True`.

        Example:
            engine.write_trace("trace.json")  # Open it in Perfetto or chrome://tracing.
        """
        if not self._options.trace:
            raise Error("cannot write a trace: make the Engine with trace=True")
        with self._exclusive():
            self._state.optimizer.wait()
            self._take_spans()
            timings.write_trace(path, self._trace)

    def _restore_target(self) -> dict[str, Any]:
        """For the Checkpointer: the tree to decode into."""
        with self._exclusive():
            return self._state.tree()

    def _begin_restore(self) -> None:
        """For the Checkpointer: the Engine is unusable from here until `load_state_dict`."""
        with self._exclusive():
            self._state.optimizer.begin_overwrite()
            self._restoring = True

    def _changes(self, saved: Mapping[Any, Any], accepted: bool | tuple[str, ...]) -> list[tuple[str, str]]:
        """For the Checkpointer too, which asks before it reads any tensor."""
        return self._state.changes(saved, accepted, self.config, self._templates.model)

    def _with_own_config(self, tree: dict[str, Any]) -> dict[str, Any]:
        """For the Checkpointer, which has compared the configs before it read anything."""
        tree |= self._state.descriptions()
        return tree

    def _owns(self, handle: object) -> bool:
        return self._state.owns(handle)

    def _stays_torn_after(self, parts: list[dict[str, Any]]) -> bool:
        """For the Checkpointer: whether restoring only these parts would hide a failed update."""
        with self._exclusive():
            return not self._restoring and self._state.is_torn() and not self._state.is_all_in(parts)

    def _load_part(self, part: dict[str, Any]) -> dict[str, Any]:
        """For the Checkpointer, which has restored into a `state_dict()`, or into a dict in one."""
        self._begin_restore()
        tree = self._restore_target()
        if "config" in part:
            tree |= self._with_own_config(part)
        elif "step" in part:
            tree["optimizer"] |= part
        Engine.load_state_dict(self, tree)
        return part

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
    def _exclusive(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise Error("an Engine cannot be used in a forked process: its state stays with the parent")
        with self._lock:
            if self._pipeline.running:
                raise Error("an Engine cannot be used from inside its own step, as by a signal handler")
            yield

    def _require_whole(self, action: str) -> None:
        if self._state.optimizer.torn:
            if failure := self._state.optimizer.failure:
                raise Error(f"cannot {action}: an update stopped half way: {failure}")
            cause = "a restore" if self._restoring else "an update"
            raise Error(
                f"cannot {action}: {cause} stopped half way, so the layers are from different steps; "
                "restore a checkpoint first"
            )

    @contextmanager
    def _computing(self, action: str, *, training: bool) -> Iterator[int]:
        """Gives the stream to compute on, whatever modes the caller has set."""
        on_gpu = self.device.type == "cuda"
        with (
            self._exclusive(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.cuda.device(self.device) if on_gpu else nullcontext(),
            room_for_graphs(),
        ):
            self._require_whole(action)
            if on_gpu:
                # Before the work, so that a warning turned into an error cannot hide a step's result.
                _gpu.warn(_core.take_gpu_warnings(self.device.index), stacklevel=5)
            if self._templates.model.training != training:
                self._templates.model.train(training)
            try:
                yield torch.cuda.current_stream().cuda_stream if on_gpu else 0
            except OUT_OF_MEMORY as error:
                raise Error(
                    f"cannot {action}: {self.device} is out of memory; use smaller micro-batches, or "
                    "fewer tokens a step"
                ) from error

    def _take_spans(self) -> list[_core.Span]:
        spans = self._state.optimizer.take_spans()
        self._trace.extend(spans)
        return spans


def _no_labels(action: str, micro_batches: int) -> Error:
    if not micro_batches:
        return Error(f"cannot {action}: there are no micro-batches")
    return Error(f"cannot {action}: no token has a label, so there is no loss; were the answers cut off?")
