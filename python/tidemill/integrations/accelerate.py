"""Hugging Face Accelerate with lazy, compressed `save_state`. See docs/accelerate.md."""

import functools
import logging
import os
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tidemill._checkpoint import pending
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.named import NamedFolders
from tidemill._checkpoint.options import checked_options, warn_all
from tidemill._core import CorruptionError, Error
from tidemill._state.flatten import Flattened
from tidemill._storage.location import PathLike, is_url, path_text

try:
    import accelerate
except ImportError as error:
    raise Error(
        f"TidemillAccelerator needs accelerate: pip install 'tidemill[accelerate]' ({error})"
    ) from None

from tidemill.integrations import _accelerate_folders as folders
from tidemill.integrations._accelerate_contents import Contents

__all__ = ["TidemillAccelerator", "TidemillAcceleratorMixin"]

_NOT_COPIED = ("_contents", "_reading", "_writing")
_HINT_AFTER_SECONDS = 20.0
_EVERY_RANK = (
    'call save_state on every process, or pass checkpoint_options={"main_process_only": True} to the '
    "TidemillAccelerator"
)

_Base: Any = object  # To the type checker, whichever Accelerator comes after the mixin.


class TidemillAcceleratorMixin(_Base):
    """Goes before any Accelerator class. `args`, `kwargs` and `checkpoint_options` are TidemillAccelerator's.

    Example:
        class MyAccelerator(TidemillAcceleratorMixin, TheirAccelerator): ...
    """

    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        options = checked_options(checkpoint_options, "main_process_only")
        self._main_process_only = bool(options.pop("main_process_only", False))
        self._contents = Contents()
        super().__init__(*args, **kwargs)
        _refuse_unsupported(self)
        group = dist.group.WORLD if dist.is_initialized() else None
        self._reading = NamedFolders(group, **options)
        self._writing = NamedFolders(**options) if self._main_process_only else self._reading
        self._has_met = self._writing.ranks.alone

    def __getstate__(self) -> dict[str, Any]:
        """For a copy in a worker, such as one of `datasets.map`. It can neither save nor load."""
        return {name: each for name, each in vars(self).items() if name not in _NOT_COPIED}

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        self._contents.follow(self)
        return prepared

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        wrapped = super().prepare_model(model, *args, **kwargs)
        if self._models and wrapped is not model:
            self._contents.wrappers[id(self._models[-1])] = wrapped
        return wrapped

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)
        self._contents.follow_loaders(self)
        return loader

    def prepare_scheduler(self, scheduler: Any) -> Any:
        _refuse_unstorable(scheduler, "scheduler", self.num_processes)
        return super().prepare_scheduler(scheduler)

    def register_for_checkpointing(self, *objects: Any) -> None:
        for each in objects:
            _refuse_unstorable(each, type(each).__name__, self.num_processes)
        super().register_for_checkpointing(*objects)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        self._contents.note_backward(self)
        return super().backward(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        pending.fence_all()
        self._contents = Contents()
        return super().free_memory(*objects)

    def save_state(
        self, output_dir: PathLike | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Path:
        """Begins to save into the folder `output_dir`, and returns its path. Every process calls it.

        `safe_serialization` has no effect, since nothing is pickled. As in Accelerate, only DeepSpeed is
        given `kwargs`. Raises `Error` if the state cannot be stored, or if an earlier save has failed.

        Example:
            accelerator.save_state(f"runs/a/step_{step}")
        """
        settings, number = self.project_configuration, self.save_iteration
        if settings.automatic_checkpoint_naming:
            folder = self._numbered_parent() / f"checkpoint_{number}"
            if self._writes() and folders.writer(folder):
                raise ValueError(
                    f"cannot save to {folder}: it holds a state already. Resume with load_state(), or set "
                    "project_configuration.iteration to a number that is free"
                )
        else:
            folder = _local(output_dir)
        self._meet()
        os.makedirs(folder, exist_ok=True)  # Hooks write there, and so do scripts once this has returned.
        # What hooks write cannot wait for the commit, so it would spoil the state that is there.
        rewrites = (
            bool(self._save_model_state_pre_hook) and self.is_main_process and self._holds_state(folder)
        )
        if rewrites:
            (folder / folders.REWRITING).touch()
        state = self._contents.to_save(self, folder, kwargs, together=not self._writing.ranks.alone)
        settings.iteration += 1

        def follow(save: SaveHandle) -> None:
            if settings.automatic_checkpoint_naming and (limit := settings.total_limit) is not None:
                prune = functools.partial(folders.prune, folder.absolute().parent, number, limit)
                self._writing.once_durable(save, prune)
            if self.is_main_process and (folder / folders.REWRITING).exists():
                save.wait()
                (folder / folders.REWRITING).unlink()

        if self._writes():
            self._writing.save(folder, state, number, once_begun=follow)
        return folder

    def load_state(
        self, input_dir: PathLike | None = None, load_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """Restores from `input_dir`, or from the newest finished state of automatic_checkpoint_naming.

        Every process calls it. `load_kwargs` applies to a state that Accelerate itself saved, and `kwargs`
        go to each model's `load_state_dict`. Raises `Error` if the state is unfinished or does not match.

        Example:
            accelerator.load_state("runs/a/step_100")
        """
        pending.join_all()
        is_numbered = self.project_configuration.automatic_checkpoint_naming
        if input_dir is not None:
            candidates = [_local(input_dir).expanduser()]
        elif is_numbered:
            candidates = [self._numbered_parent() / name for name in self._reading.decide(self._resumable)]
        else:
            raise ValueError("give load_state a folder, or turn on automatic_checkpoint_naming")
        for folder in candidates:
            try:
                self._load(folder, load_kwargs, kwargs)
                break
            except CorruptionError as error:
                if folder is candidates[-1]:
                    raise
                warnings.warn(f"passing over the damaged state {folder}: {error}", stacklevel=2)
        if is_numbered:
            free = self._reading.decide(self._first_free_number)
            self.project_configuration.iteration = max(self.save_iteration, free)

    def finished_states(self, parent: PathLike) -> list[Path]:
        """The folders in `parent` that hold a finished state, in the order of the numbers in their names.

        Example:
            if found := accelerator.finished_states("runs/a"):
                accelerator.load_state(found[-1])
        """
        pending.join_all()
        return folders.finished(_local(parent))

    def wait_for_checkpoints(self) -> None:
        """Returns once every save that has begun is durable, or raises the first failure.

        Example:
            accelerator.wait_for_checkpoints()
        """
        self._writing.wait()

    def end_training(self) -> None:
        try:
            self._writing.close()
        finally:
            super().end_training()

    def _load(self, folder: Path, load_kwargs: dict[str, Any] | None, kwargs: dict[str, Any]) -> None:
        if not self._reading.decide(folder.is_dir):
            raise ValueError(f"cannot load {folder}: there is no such folder")
        if self._reading.decide(lambda: folders.writer_to_load(folder)) == folders.THEIRS:
            pending.fence_all()
            super().load_state(os.fspath(folder), load_kwargs, **kwargs)
        else:
            self._contents.restore(self, self._reading, folder, kwargs)

    def _resumable(self) -> list[str]:
        """Newest first."""
        found = list(folders.numbered(parent := self._numbered_parent()).values())
        if not (finished := list(filter(folders.writer, found))):
            raise Error(f"cannot resume: {parent} holds no finished state")
        warn_all(
            f"passing over {each}, whose save never finished" for each in found[: found.index(finished[0])]
        )
        return [each.name for each in finished]

    def _first_free_number(self) -> int:
        found = folders.numbered(self._numbered_parent())
        return next((number + 1 for number, folder in found.items() if folders.writer(folder)), 0)

    def _numbered_parent(self) -> Path:
        return _local(self.project_dir) / "checkpoints"

    def _writes(self) -> bool:
        return bool(self.is_main_process or not self._main_process_only)

    def _holds_state(self, folder: Path) -> bool:
        pending.join_all(os.path.realpath(folder))
        return folders.writer(folder) is not None

    def _meet(self) -> None:
        """Many scripts save on the main process alone. That save would fail later, and not say why."""
        if self._has_met:
            return
        log = logging.getLogger("tidemill")
        hint = threading.Timer(
            _HINT_AFTER_SECONDS, log.warning, ["tidemill: still waiting for the others; %s", _EVERY_RANK]
        )
        hint.start()
        try:
            self._writing.ranks.any(False)
        except Error as error:
            raise Error(f"cannot save the state: {error}; {_EVERY_RANK}") from None
        finally:
            hint.cancel()
        self._has_met = True


class TidemillAccelerator(TidemillAcceleratorMixin, accelerate.Accelerator):
    """A drop-in replacement for `accelerate.Accelerator`, whose `args` and `kwargs` it takes.

    `checkpoint_options` holds the Checkpointer's options that say how to write, and `main_process_only` for a
    script in which only the main process saves. A set-up that is not supported raises `Error` here or in
    `prepare`. A save that fails raises it from the next `save_state`, or from `end_training`.

    Example:
        accelerator = TidemillAccelerator(gradient_accumulation_steps=4)
    """


def _local(path: PathLike | None) -> Path:
    if is_url(text := path_text(path)):  # type: ignore[arg-type]
        raise Error(f"Accelerate keeps its states in local folders, and {text} is a URL; give a path")
    return Path(text)


def _refuse_unstorable(value: Any, name: str, ranks: int) -> None:
    """Now, and not at the first save. An object that has no state yet is left until then."""
    try:
        Flattened({name: value}, ranks)
    except Error:
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):  # Or else Accelerate objects.
            raise
    except Exception:
        pass


def _refuse_unsupported(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise Error(
            "TidemillAccelerator does not support FSDP1; set fsdp_version=2, or use the plain Accelerator"
        )
    if accelerator._main_process_only and (kind in ("FSDP", "DEEPSPEED") or accelerator.parallelism_config):
        raise Error(
            "each process holds only a part of this state; leave out main_process_only, and save on all"
        )
    found = {
        "Megatron-LM": kind == "MEGATRON_LM",
        f"the device {accelerator.device.type}": accelerator.device.type not in ("cpu", "cuda", "xpu"),
        "save_on_each_node": accelerator.project_configuration.save_on_each_node,
    }
    if unsupported := [name for name, present in found.items() if present]:
        raise Error(
            f"TidemillAccelerator does not support {'; '.join(unsupported)}; use the plain Accelerator"
        )
