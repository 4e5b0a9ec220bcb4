"""A CheckpointIO plugin for Lightning. See docs/lightning.md."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from tidemill import _core
from tidemill._checkpoint import named
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.named import NamedFolders
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.saver import Saver
from tidemill._checkpoint.steps import Torn
from tidemill._core import Error
from tidemill._state import configs
from tidemill._state.flatten import Loadable
from tidemill._storage.location import Location, PathLike, locate

try:
    from lightning.pytorch.core.saving import _load_state
    from lightning.pytorch.plugins.io import CheckpointIO
except ImportError as error:
    raise Error(
        f"the Lightning plugin needs lightning: pip install 'tidemill[lightning]' ({error})"
    ) from None

from tidemill.integrations import _lightning_contents as contents
from tidemill.integrations import _lightning_strategies as strategies
from tidemill.integrations._lightning_watch import watch_lightning

__all__ = ["TidemillCheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")

# Lightning saves under this name when SLURM is about to end the job.
_REQUEUE_PREFIX = "hpc_ckpt_"


class TidemillCheckpointIO(CheckpointIO):
    """Writes each checkpoint in the background, as one compressed file, or as a folder if it is sharded.

    `codec`, `level`, `lazy`, `staging_bytes`, `threads` and `storage_options` are the Checkpointer's. A save
    that fails raises `Error` from the next one, from `wait`, or when `fit` ends.

    Example:
        trainer = lightning.Trainer(plugins=[TidemillCheckpointIO()])
    """

    def __init__(
        self,
        *,
        codec: str = "auto",
        level: int = 1,
        lazy: bool = True,
        staging_bytes: int | None = None,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._encoding = Encoding(codec, level, staging_bytes, threads)
        self._lazy = lazy
        self._storage_options = storage_options
        self._saver: Saver | None = None
        self._last: SaveHandle | None = None
        self._folders: NamedFolders | None = None  # Of a strategy whose ranks each save their shards.
        self._steps_when_idle = watch_lightning().steps
        strategies.patch(TidemillCheckpointIO)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_saver": None, "_last": None, "_folders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _folders=None, _steps_when_idle=watch_lightning().steps)
        strategies.patch(TidemillCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        location = self._locate(path, storage_options)
        if self._folders:  # They are left from another Trainer.
            self.teardown()
        if self._saver is None or self._saver.forked:
            self._saver, self._last = Saver(self._encoding, self._lazy, Ranks()), None
        sink = functools.partial(_core.Sink.file, location.storage, location.path)
        save = functools.partial(self._saver.save, sink=sink, place=location.path, what=location.path)
        self._save(checkpoint, path, save)

    def _save_shards(self, checkpoint: dict[str, Any], path: PathLike) -> None:
        """Every rank calls it, and `path` becomes a folder."""
        if self._folders is None:
            self.wait()
            options: dict[str, Any] = {"lazy": self._lazy, "storage_options": self._storage_options}
            self._folders = NamedFolders(dist.group.WORLD, **dataclasses.asdict(self._encoding) | options)
            self._saver, self._last = self._folders.saver, None
        folders, location, step = self._folders, self._locate(path, None), checkpoint.get("global_step", 0)
        self._save(checkpoint, path, lambda state, lazy: folders.save(location, state, step, lazy=lazy))

    def _save(self, checkpoint: dict[str, Any], path: PathLike, save: Callable[..., SaveHandle]) -> None:
        state = {key: contents.storable(key, value) for key, value in checkpoint.items()}
        requeue = Path(path).name.startswith(_REQUEUE_PREFIX)
        try:
            self._last = save(Loadable(state), lazy=not contents.averages(checkpoint))
        except Torn as error:
            if not requeue:
                raise
            # Lightning saves from a signal handler, and must go on to queue the job again.
            warnings.warn(f"the job will resume from an earlier checkpoint: {error}", stacklevel=3)
            return
        # With no training to overlap, whoever saves expects to find the file.
        if watch_lightning().steps == self._steps_when_idle or requeue:
            self._last.wait()

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return contents.resumable(contents.read(path, map_location, weights_only, self._storage_options))

    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes the file once the checkpoint that displaces it is durable, and not if that save fails."""
        location = self._locate(path, None)
        is_folder = (
            self._folders is not None or contents.is_sharded(location) or contents.is_deepspeeds(location)
        )
        if self._last is None or self._saver is None or self._saver.forked:
            return named.remove_folder(location) if is_folder else location.storage.remove_file(location.path)
        if is_folder:
            if self._last._place == location.path:
                self._last._join()
                return named.remove_folder(location)
            return named.once_durable(self._last, functools.partial(named.remove_old, location))
        # Saves end in order, so this comes after any pending write of the file, and before any later one.
        self._last._save.then_remove(location.storage, location.path, self._last._place == location.path)
        warn_all(self._last._save.take_warnings())

    def wait(self) -> None:
        """Returns once every save and removal has happened, or raises the first failure."""
        if self._saver is not None:
            self._saver.wait()

    def teardown(self) -> None:
        saver, self._saver, self._last, self._folders = self._saver, None, None, None
        self._steps_when_idle = watch_lightning().steps
        if saver is not None:
            saver.close()

    def _locate(self, path: PathLike, storage_options: Any) -> Location:
        location = locate(path, storage_options or self._storage_options)
        if not location.local:
            return location
        # `last.ckpt` may be a link, and then it is the link that is replaced or removed.
        folder, name = os.path.split(os.fspath(path))
        return Location(location.storage, os.path.join(locate(folder or ".").path, name), local=True)


def load_from_checkpoint(
    cls: type[T],
    path: PathLike,
    *,
    map_location: Any = None,
    strict: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **hyperparameters: Any,
) -> T:
    """Stands in for `cls.load_from_checkpoint`, which goes around every plugin to `torch.load`.

    `cls`, `path`, `map_location`, `strict` and `hyperparameters` are as there, and a URL's client gets
    `storage_options`. Raises `Error` if a hyperparameter could not be saved and is not given.

    Example:
        model = load_from_checkpoint(MyModule, "last.ckpt")
    """
    module_class: Any = cls
    if contents.is_torch_file(path):
        built = module_class.load_from_checkpoint(path, map_location, strict=strict, **hyperparameters)
        return built  # type: ignore[no-any-return]
    checkpoint = contents.read(path, None, None, storage_options)
    key = module_class.CHECKPOINT_HYPER_PARAMS_KEY
    contents.drop_unsaved(checkpoint, module_class.CHECKPOINT_HYPER_PARAMS_TYPE)
    unsaved = contents.drop_unsaved(checkpoint, key)
    if unsaved == [key] and hyperparameters:  # All were in one object, which the caller has given again.
        unsaved = []
    if missing := [name for name in unsaved if name not in hyperparameters]:
        raise Error(f"{path} does not hold {', '.join(missing)}; pass each to load_from_checkpoint by name")
    if configs.is_config(saved := checkpoint.get(key)):  # So that the module is given one again.
        checkpoint[module_class.CHECKPOINT_HYPER_PARAMS_TYPE] = type(saved)
        checkpoint[key] = configs.content(saved)
    checkpoint.setdefault(key, {}).update(hyperparameters)
    module: Any = _load_state(module_class, checkpoint, strict=strict, **hyperparameters)
    return module if map_location is None else module.to(map_location)  # type: ignore[no-any-return]
