"""Hugging Face's Trainer with lazy, compressed checkpoints. See docs/trainer.md.

This overrides private methods of Trainer, so it checks that they are still there in a newer transformers.
"""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tidemill._engine.hf import versions  # First, since it refuses an old transformers.

# isort: split
import transformers
from transformers.utils import is_accelerate_available

from tidemill._checkpoint.options import checked_options
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error

if not is_accelerate_available():
    raise Error("the Trainer needs accelerate: pip install 'tidemill[trainer]'")

# isort: split
from tidemill.integrations import _trainer_checks as checks
from tidemill.integrations import _trainer_files as files
from tidemill.integrations._trainer_folder import TrainerFolder
from tidemill.integrations._trainer_preemption import Preemption
from tidemill.integrations._trainer_state import DeepSpeedTrainingState, TrainingState, is_ours

__all__ = ["TidemillTrainer", "TidemillTrainerMixin"]


_Base: Any = object  # To the type checker, whichever Trainer comes after the mixin.


class TidemillTrainerMixin(_Base):
    """Goes before any Trainer class. `args`, `kwargs` and `checkpoint_options` are as for TidemillTrainer.

    Example:
        class MyTrainer(TidemillTrainerMixin, Seq2SeqTrainer): ...
    """

    def __init__(self, *args: Any, checkpoint_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._checkpoint_options = checked_options(checkpoint_options, "accept_changes")
        self._accepts_changes = bool(self._checkpoint_options.pop("accept_changes", False))
        # These last for one call of `train`.
        self._open_folder: TrainerFolder | None = None
        self._training_state: TrainingState | None = None
        self._is_training = self._has_just_saved = self._some_rank_reads = False
        super().__init__(*args, **kwargs)
        self._preemption = Preemption(self) if self.args.enable_jit_checkpoint else None
        checks.refuse_unsupported(self)
        self._writes_model_card = checks.writes_model_card(self, TidemillTrainerMixin)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if trial is not None:
            raise Error("tidemill's Trainer does not support hyperparameter_search; use the plain Trainer")
        if self.args.enable_jit_checkpoint:
            self._preemption = self._preemption or Preemption(self)
        self._is_training = True
        try:
            folder = self._folder()
            if resume_from_checkpoint:
                given = None if resume_from_checkpoint is True else os.fspath(resume_from_checkpoint)
                sharding = (
                    "DeepSpeed" if self.is_deepspeed_enabled else "FSDP" if self.is_fsdp_enabled else None
                )
                resume_from_checkpoint = folder.choose(given, sharding)
            return super().train(resume_from_checkpoint or None, trial, *args, **kwargs)
        finally:
            with ExitStack() as stack:  # The folder first, so that no SIGTERM cuts its last save short.
                for each in (self._preemption, self._open_folder):
                    if each is not None:
                        stack.callback(each.close)
                self._preemption = self._open_folder = self._training_state = None
                self._is_training = self._some_rank_reads = False

    def wait_for_checkpoints(self) -> None:
        """Returns once every checkpoint begun is in its `checkpoint-N` folder. Every rank calls it."""
        if self._open_folder is not None:
            self._open_folder.wait()

    def _group(self) -> Any:
        return dist.group.WORLD if self.args.world_size > 1 else None

    def _folder(self) -> TrainerFolder:
        if self._open_folder is None:
            self._open_folder = TrainerFolder(self.args.output_dir, self._group(), self._checkpoint_options)
        return self._open_folder

    def _parts(self, model: Any = None) -> TrainingState:
        """Kept only during `train`, since at other times the model may be replaced."""
        is_own = model is None or model is self.model or model is self.model_wrapped
        if is_own and self._training_state:
            return self._training_state
        kind = DeepSpeedTrainingState if self.is_deepspeed_enabled else TrainingState
        # A script that only loads a checkpoint must not lock the folder, which a run may be writing.
        ranks = self._open_folder.ranks if self._open_folder else Ranks(self._group(), self.args.ddp_timeout)
        parts = kind(self, self.model if is_own else model, ranks)
        if is_own and self._is_training:
            self._training_state = parts
        return parts

    def _callback_reads_checkpoints(self) -> bool:
        return any(map(checks.reads_checkpoints, self.callback_handler.callbacks))

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        parts, path = self._parts(), resume_from_checkpoint
        if parts.adapters and path is not None and not is_ours(path):
            parts.adapters.check_plain(path, accept_changes=self._accepts_changes)
        # Under DeepSpeed, Trainer would load through a function that cannot be overridden.
        afterwards = self.is_deepspeed_enabled and is_ours(path)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None if afterwards else path)
        if afterwards:
            parts.load_model(path, accept_changes=self._accepts_changes)
            parts.load_optimization(path)
        if path is not None:
            parts.load_reference(path)
        parts.begin()
        # Scripts often give a callback to rank 0 alone, and all ranks must wait together.
        self._some_rank_reads = self._folder().ranks.any(self._callback_reads_checkpoints())
        return prepared

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        preemption = self._preemption
        if preemption and preemption.cut_short:
            return  # The epoch has not really ended, and the resumed run will come to its end.
        self._has_just_saved = False
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if preemption and preemption.is_due(self, self._folder().ranks):
            if not self._has_just_saved:
                self._save_checkpoint(self.model, None)
                self.control: Any = self.callback_handler.on_save(self.args, self.state, self.control)
            self._folder().wait()
            ended = self.control.should_training_stop or self.state.global_step >= self.state.max_steps
            preemption.cut_short, self.control.should_training_stop = not ended, True

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        folder, step, best = self._folder(), self.state.global_step, self.state.best_global_step
        self.store_flos()
        folder.note_best(self.state.best_model_checkpoint)  # It stays until a better one is durable.
        if best and (best == step or folder.expects(best)):
            self.state.best_model_checkpoint = folder.path_of(best)
            folder.note_best(self.state.best_model_checkpoint)
        state = self._parts().to_save()
        state["trainer_state"] = files.state_text(self) if self.args.should_save else None
        folder.save_described(step, state, self.args.save_total_limit, self._write_description)
        self._has_just_saved = True
        if self._some_rank_reads or self._callback_reads_checkpoints():
            folder.wait()

    def _write_description(self, folder: Path) -> None:
        files.describe(self, self.accelerator.unwrap_model(self.model, keep_torch_compile=False), folder)
        if self._writes_model_card:
            hub_name = (self.args.hub_model_id or "").rpartition("/")[2]
            self.create_model_card(model_name=hub_name or Path(self.args.output_dir).name)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        parts, path = self._parts(model), resume_from_checkpoint
        if is_ours(path):
            return parts.load_model(path, accept_changes=self._accepts_changes)
        super()._load_from_checkpoint(path, model)
        if parts.adapters and not self.is_fsdp_enabled:
            parts.adapters.complete_plain(path)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        load = (
            self._parts().load_optimization if is_ours(checkpoint) else super()._load_optimizer_and_scheduler
        )
        load(checkpoint)

    def _load_rng_state(self, checkpoint: Any) -> None:
        load = self._parts().load_rng if is_ours(checkpoint) else super()._load_rng_state
        load(checkpoint)

    def _run_epoch(self, model: Any, epoch: int, train_dataloader: Any, *args: Any, **kwargs: Any) -> None:
        # Trainer tells the loader the epoch only after wrapping it to skip batches. On several ranks the
        # sampler then lies too deep to hear of it, and a resumed epoch would be shuffled as the first was.
        if hasattr(train_dataloader, "set_epoch"):
            train_dataloader.set_epoch(epoch)
        super()._run_epoch(model, epoch, train_dataloader, *args, **kwargs)

    def _load_best_model(self) -> None:
        if is_ours(path := self.state.best_model_checkpoint):
            # An error now would cost the whole run's result, so a base that has changed since only warns.
            self._parts().load_model(path, accept_changes=True)
        else:
            super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        folder, best = self._folder(), self.state.best_model_checkpoint
        folder.wait()
        if best is not None and not os.path.isdir(best):
            self.state.best_model_checkpoint = stand_in = folder.best_stored()
            warnings.warn(f"the best checkpoint, {best}, was not saved; using {stand_in}", stacklevel=2)
        best = self.state.best_model_checkpoint
        if best is None or not (self._preemption and self._preemption.cut_short):
            return super()._finalize_training(*args, **kwargs)
        if self.args.load_best_model_at_end:
            self._load_best_model()
        # With save_total_limit=1, Trainer would delete all but the best, and so the one to resume from.
        self.state.best_model_checkpoint = None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.state.best_model_checkpoint = best


versions.check_trainer(TidemillTrainerMixin)


class TidemillTrainer(TidemillTrainerMixin, transformers.Trainer):
    """A drop-in replacement for `transformers.Trainer`, whose `args` and `kwargs` it takes.

    `checkpoint_options` holds the Checkpointer's options that say how to write, and `accept_changes`,
    which lets a PEFT run resume over another base or other adapter settings. A set-up that is not
    supported raises `Error` here, and a save that fails raises it from `train`.

    Example:
        TidemillTrainer(model=model, args=args, train_dataset=data).train(resume_from_checkpoint=True)
    """
