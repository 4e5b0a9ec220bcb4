"""Lazy, compressed checkpoints for a DeepSpeed engine. See docs/deepspeed.md."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tidemill._checkpoint import named, pending
from tidemill._checkpoint.handle import SaveHandle
from tidemill._core import CorruptionError, Error
from tidemill._state.extras import Replicated
from tidemill._state.flatten import Flattened
from tidemill._storage.location import PathLike, locate
from tidemill.integrations import _deepspeed_export, _deepspeed_state, _deepspeed_tags
from tidemill.integrations._deepspeed_layout import reading

__all__ = ["DeepSpeedCheckpoints", "consolidate", "to_deepspeed"]

_KEY = "deepspeed"


class DeepSpeedCheckpoints:
    """Makes `engine.save_checkpoint` and `engine.load_checkpoint` use tidemill. Every rank constructs it.

    Args:
        engine: What `deepspeed.initialize` returned. It keeps this object alive.
        codec, level, threads, lazy, staging_bytes, check_on_device, timeout: As for a Checkpointer.
    Raises:
        Error: If the engine uses something that is not supported, or an option is not valid.
    Example:
        engine, *_ = deepspeed.initialize(model=model, config=config)
        DeepSpeedCheckpoints(engine)
    """

    def __init__(
        self,
        engine: Any,
        *,
        codec: str = "auto",
        level: int = 1,
        threads: int | None = None,
        lazy: bool = True,
        staging_bytes: int | None = None,
        check_on_device: bool = True,
        timeout: float = 600.0,
    ) -> None:
        _deepspeed_state.refuse_unsupported(engine)
        if "save_checkpoint" in vars(engine):
            raise Error("this engine's save_checkpoint has been replaced already; do that only once")
        self._engine = engine
        self._folders = named.NamedFolders(
            dist.group.WORLD,
            codec=codec,
            level=level,
            lazy=lazy,
            staging_bytes=staging_bytes,
            threads=threads,
            check_on_device=check_on_device,
            timeout=timeout,
        )
        # A scheduler or a config that cannot be stored is better found now than at the first save.
        self._folders.ranks.together(lambda: Flattened({_KEY: _deepspeed_state.capture(engine)}))
        self._their_load = engine.load_checkpoint
        engine.save_checkpoint, engine.load_checkpoint = self._save, self._load

    @property
    def last_save(self) -> SaveHandle | None:
        """The handle of the newest save, with its `stats`. None before the first, and after `close`."""
        return self._folders.saver.newest

    def wait(self) -> None:
        """Returns once every save is durable and `latest` is written, or raises the first failure."""
        self._folders.wait()

    def fence(self) -> None:
        """Returns once no save reads the live tensors. Call it before you write to them outside a step."""
        self._folders.saver.fence(loop=True)

    def close(self) -> None:
        """As `wait`, and frees the staging memory. The engine may save again afterwards."""
        self._folders.close()

    def _save(
        self,
        save_dir: PathLike,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        engine, folder = self._engine, _deepspeed_tags.local_folder(save_dir)
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        if save_latest and name in ("", _deepspeed_tags.LATEST):
            raise Error(f"the file `latest` cannot name the tag {name!r}; use another, or save_latest=False")
        state = {
            _KEY: _deepspeed_state.capture(
                engine, client_state, exclude_frozen_parameters=exclude_frozen_parameters
            ),
            "tag": Replicated(name),
        }

        def name_it(save: SaveHandle) -> None:
            self._folders.once_durable(save, lambda: _deepspeed_tags.complete(folder, name, save_latest))

        self._folders.save(folder / name, state, engine.global_steps, once_begun=name_it)
        # Programs put files of their own there as soon as this returns.
        (folder / name).mkdir(parents=True, exist_ok=True)
        return True

    def _load(
        self,
        load_dir: PathLike,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        options: dict[str, Any] = {
            "load_module_strict": load_module_strict,
            "load_optimizer_states": load_optimizer_states,
            "load_lr_scheduler_states": load_lr_scheduler_states,
            "load_module_only": load_module_only,
            "custom_load_fn": custom_load_fn,
        }
        engine, folder = self._engine, _deepspeed_tags.local_folder(load_dir)
        name, is_ours = self._folders.decide(lambda: self._choose(folder, None if tag is None else str(tag)))
        if name is None:
            if engine.global_rank == 0:
                warnings.warn(f"nothing was loaded, since {folder} has no checkpoint", stacklevel=2)
            return None, None
        if not is_ours:
            with _deepspeed_state.loading(engine, load_optimizer_states and not load_module_only):
                path, client_state = self._their_load(os.fspath(folder), name, **options)
            return path, client_state
        try:
            ranks = self._folders.ranks
            return str(folder / name), _deepspeed_state.restore(
                engine, folder / name, _KEY, ranks=ranks, **options
            )
        except CorruptionError as error:
            error.add_note(
                f"The engine is unchanged. To resume, pass the tag of another checkpoint in {folder}."
            )
            raise

    def _choose(self, folder: Path, tag: str | None) -> tuple[str | None, bool]:
        """The tag to load, and whether tidemill wrote it."""
        pending.join_all(str(folder))
        is_universal = self._engine.load_universal_checkpoint()
        if tag is None and is_universal:
            tag = _deepspeed_tags.latest_universal(folder)
        if tag is None and (tag := _deepspeed_tags.latest(folder)) is None:
            return None, False
        if _deepspeed_tags.is_deepspeeds(folder / tag):
            return tag, False
        _expect_tidemills(folder / tag)
        return tag, True


def consolidate(
    folder: PathLike, tag: str | None = None, *, exclude_frozen_parameters: bool = False
) -> dict[str, torch.Tensor]:
    """The model's state_dict in float32, as DeepSpeed's zero_to_fp32 gives it. It needs only one process.

    Args:
        folder, tag: What `save_checkpoint` was given. Without a tag, the one that `latest` names.
        exclude_frozen_parameters: Whether to leave out the parameters that were not trained.
    Raises:
        Error: If there is no such checkpoint, or DeepSpeed itself wrote it.
    Example:
        model.load_state_dict(consolidate("runs/a"))
    """
    return _deepspeed_state.consolidate(
        _tagged(folder, tag)[0], _KEY, exclude_frozen_parameters=exclude_frozen_parameters
    )


def to_deepspeed(folder: PathLike, out: PathLike, tag: str | None = None) -> Path:
    """Writes the files that DeepSpeed's own `save_checkpoint` would have written, in one process.

    Args:
        folder, tag: What `save_checkpoint` was given. Without a tag, the one that `latest` names.
        out: The folder to give to DeepSpeed's `load_checkpoint`. It gets the tag's folder, and `latest`.
    Returns:
        The tag's new folder, which `ds_to_universal` takes.
    Raises:
        Error: If there is no such checkpoint, or `out` has that tag already.
    Example:
        to_deepspeed("runs/a", "runs/a-deepspeed")
    """
    (source, name), target = _tagged(folder, tag), _deepspeed_tags.local_folder(out)
    if os.path.lexists(target / name):
        raise Error(f"cannot write {target / name}: it exists already; give another folder")
    reading(source, _KEY, lambda saved: _deepspeed_export.write_files(saved, target / name))
    _deepspeed_tags.write_latest(target, name)
    return target / name


def _tagged(given: PathLike, tag: str | None) -> tuple[Path, str]:
    folder = _deepspeed_tags.local_folder(given)
    pending.join_all(str(folder))
    name = _deepspeed_tags.latest(folder) if tag is None else str(tag)
    if name is None:
        raise Error(f"{folder} has no checkpoint")
    if _deepspeed_tags.is_deepspeeds(folder / name):
        raise Error(f"{folder / name} is in DeepSpeed's own format already; use DeepSpeed's tools on it")
    _expect_tidemills(folder / name)
    return folder / name, name


def _expect_tidemills(tagged: Path) -> None:
    if not _deepspeed_tags.is_tidemills(tagged):
        named.expect_finished(locate(tagged))
