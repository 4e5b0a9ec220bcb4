"""Hugging Face's Trainer with lazy, compressed checkpoints. See docs/trainer.md.

This overrides private methods of Trainer, so it checks that they are still there in a newer transformers.
"""

import json
import os
import warnings
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tidemill._engine.hf import versions  # First, since it refuses an old transformers.

# isort: split
import transformers
from transformers.trainer_callback import ExportableState, TrainerCallback
from transformers.utils import is_accelerate_available, is_sagemaker_mp_enabled

from tidemill._checkpoint import pending
from tidemill._checkpoint.options import warn_all
from tidemill._core import Error
from tidemill._state.extras import RngState
from tidemill._state.reader import open_reader
from tidemill._state.restorer import Restorer
from tidemill._storage.location import locate
from tidemill.integrations._trainer_folder import TrainerFolder

if not is_accelerate_available():
    raise Error("the Trainer needs accelerate: pip install 'tidemill[trainer]'")

__all__ = ["TidemillTrainer", "TidemillTrainerMixin"]

_OPTIONS = ("check_on_device", "codec", "lazy", "level", "staging_bytes", "threads", "timeout")

_Base: Any = object  # To the type checker, whichever Trainer comes after the mixin.


class TidemillTrainerMixin(_Base):
    """Goes before any Trainer class. `args`, `kwargs` and `checkpoint_options` are as for TidemillTrainer.

    Example:
        class MyTrainer(TidemillTrainerMixin, Seq2SeqTrainer): ...
    """

    def __init__(self, *args: Any, checkpoint_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._checkpoint_options = dict(checkpoint_options or {})
        if unknown := sorted(self._checkpoint_options.keys() - _OPTIONS):
            raise Error(f"checkpoint_options has no {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
        self._open_folder: TrainerFolder | None = None
        super().__init__(*args, **kwargs)
        _refuse_unsupported(self)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if trial is not None:
            raise Error("tidemill's Trainer does not support hyperparameter_search; use the plain Trainer")
        try:
            folder = self._folder()
            if resume_from_checkpoint:
                given = None if resume_from_checkpoint is True else os.fspath(resume_from_checkpoint)
                resume_from_checkpoint = folder.choose(given)
            return super().train(resume_from_checkpoint or None, trial, *args, **kwargs)
        finally:
            opened, self._open_folder = self._open_folder, None
            if opened is not None:
                opened.close()

    def wait_for_checkpoints(self) -> None:
        """Returns once every checkpoint begun is in its `checkpoint-N` folder. Every rank calls it."""
        if self._open_folder is not None:
            self._open_folder.wait()

    def _folder(self) -> TrainerFolder:
        if self._open_folder is None:
            group = dist.group.WORLD if self.args.world_size > 1 else None
            self._open_folder = TrainerFolder(self.args.output_dir, group, self._checkpoint_options)
        return self._open_folder

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        folder, step, best = self._folder(), self.state.global_step, self.state.best_global_step
        self.store_flos()
        folder.note_best(self.state.best_model_checkpoint)  # It stays until a better one is durable.
        if best and (best == step or folder.expects(best)):
            self.state.best_model_checkpoint = folder.path_of(best)
            folder.note_best(self.state.best_model_checkpoint)
        state: dict[str, Any] = {"model": _Weights(self._bare_model(), self.model_wrapped)}
        if not self.args.save_only_model:
            state.update(self._optimization_state(), rng=RngState())
        state["trainer_state"] = self._trainer_state_text() if self.args.should_save else None
        folder.save_described(step, state, self.args.save_total_limit, self._write_description)
        if any(map(_reads_checkpoints, self.callback_handler.callbacks)):
            folder.wait()

    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _optimization_state(self) -> dict[str, Any]:
        state = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        if getattr(self.accelerator, "scaler", None) is not None:
            state["scaler"] = self.accelerator.scaler
        return state

    def _trainer_state_text(self) -> str:
        # Rebuilt whole: Trainer appends to the list of a repeated callback class, and restores its oldest.
        states: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks.update(
            {name: of[0] if len(of) == 1 else of for name, of in states.items()}
        )
        # Trainer's own way copies and indents the whole log, which takes long late in a run.
        return (
            json.dumps({field.name: getattr(self.state, field.name) for field in fields(self.state)}) + "\n"
        )

    def _write_description(self, folder: Path) -> None:
        model = self._bare_model()
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        for part in (getattr(model, "config", None), getattr(model, "generation_config", None), tokenizer):
            if part is not None and hasattr(part, "save_pretrained"):
                part.save_pretrained(folder)
        text = json.dumps(self.args.to_dict(), indent=2, default=str)
        (folder / "training_args.json").write_text(text + "\n", encoding="utf-8")

    def _restore(self, path: str | None, state: dict[str, Any]) -> bool:
        """Fills some of a checkpoint's top-level parts in place. False if it is the plain Trainer's."""
        if path is None or not (location := locate(path)).is_checkpoint():
            return False
        pending.fence_all()
        with closing(open_reader(location)) as reader:
            restorer = Restorer(reader, self.args.process_index, state)
            restorer.read()
            restorer.apply()
        warn_all(restorer.warnings)
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._restore(resume_from_checkpoint, {"model": model or self._bare_model()}):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._restore(checkpoint, self._optimization_state()):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._restore(checkpoint, {"rng": RngState()}):
            super()._load_rng_state(checkpoint)

    def _run_epoch(self, model: Any, epoch: int, train_dataloader: Any, *args: Any, **kwargs: Any) -> None:
        # Trainer tells the loader the epoch only after wrapping it to skip batches. On several ranks the
        # sampler then lies too deep to hear of it, and a resumed epoch would be shuffled as the first was.
        if hasattr(train_dataloader, "set_epoch"):
            train_dataloader.set_epoch(epoch)
        super()._run_epoch(model, epoch, train_dataloader, *args, **kwargs)

    def _load_best_model(self) -> None:
        if not self._restore(self.state.best_model_checkpoint, {"model": self._bare_model()}):
            super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        folder, best = self._folder(), self.state.best_model_checkpoint
        folder.wait()
        if best is not None and not os.path.isdir(best):
            self.state.best_model_checkpoint = stand_in = folder.best_stored()
            warnings.warn(f"the best checkpoint, {best}, was not saved; using {stand_in}", stacklevel=2)
        return super()._finalize_training(*args, **kwargs)


versions.check_trainer(TidemillTrainerMixin)


class TidemillTrainer(TidemillTrainerMixin, transformers.Trainer):
    """A drop-in replacement for `transformers.Trainer`, whose `args` and `kwargs` it takes.

    `checkpoint_options` holds the Checkpointer's options that say how to write. A set-up that is not
    supported raises `Error` here, and a save that fails raises it from `train`.

    Example:
        TidemillTrainer(model=model, args=args, train_dataset=data).train(resume_from_checkpoint=True)
    """


class _Weights(torch.nn.Module):
    """The model's state under its own names. As with torch.compile's wrapper, `_orig_mod` shows the
    Checkpointer whether DDP replicates it."""

    def __init__(self, bare: torch.nn.Module, wrapped: torch.nn.Module) -> None:
        super().__init__()
        self._bare = bare
        self._orig_mod = getattr(wrapped, "_orig_mod", wrapped)

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return self._bare.state_dict()


def _reads_checkpoints(callback: Any) -> bool:
    """Whether `on_save` may look in the checkpoint's folder, which must then be there."""
    on_save = getattr(type(callback), "on_save", TrainerCallback.on_save)
    if on_save is TrainerCallback.on_save or not getattr(callback, "needs_checkpoint_folder", True):
        return False
    if on_save.__qualname__ == "WandbCallback.on_save":
        return bool(callback._log_model == "checkpoint")
    if on_save.__qualname__ == "MLflowCallback.on_save":
        return bool(callback._log_artifacts)
    return True


def _refuse_unsupported(trainer: Any) -> None:
    args, model = trainer.args, trainer.model
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    found = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "tensor or context parallelism": (getattr(model, "tp_size", None) or 1) > 1
        or (layout is not None and layout.total_size > layout.dp_replicate_size),
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        f"the device {args.device.type}": args.device.type not in ("cpu", "cuda", "xpu"),
        "PEFT adapters, whose checkpoints leave out the base model": hasattr(model, "peft_config"),
        "quantised models": getattr(model, "hf_quantizer", None) is not None,
        "push_to_hub": args.push_to_hub,
        "save_on_each_node": args.save_on_each_node,
        "enable_jit_checkpoint": args.enable_jit_checkpoint,
    }
    if unsupported := [name for name, present in found.items() if present]:
        raise Error(f"tidemill's Trainer does not support {'; '.join(unsupported)}; use the plain Trainer")
