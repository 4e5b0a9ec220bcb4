"""A CheckpointIO plugin for Lightning. See docs/integrations.md."""

import functools
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from tidemill import _core
from tidemill._checkpoint import files, saver
from tidemill._checkpoint.options import Encoding
from tidemill._checkpoint.saver import SaveHandle, Saver
from tidemill._core import Error
from tidemill._storage.location import Location, PathLike, locate
from tidemill.integrations import _plain_values

try:
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.core.saving import _load_state
    from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
except ImportError as error:
    raise Error(
        f"the Lightning plugin needs lightning: pip install 'tidemill[lightning]' ({error})"
    ) from None

__all__ = ["TidemillCheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")

# These are for building the module again, and training resumes without them.
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_TYPES = ("hparams_type", "datamodule_hparams_type")
# Lightning saves under this name when SLURM is about to end the job.
_REQUEUE_PREFIX = "hpc_ckpt_"


class TidemillCheckpointIO(CheckpointIO):
    """Writes each checkpoint as one compressed file, in the background. Options are the Checkpointer's."""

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
        self._encoding.snapshotter()  # Refuses bad options now.
        self._lazy = lazy
        self._storage_options = storage_options
        self._queue: _Queue | None = None
        self._steps_when_idle = _watch_lightning().steps

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_queue": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _steps_when_idle=_watch_lightning().steps)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        location = self._locate(path, storage_options)
        if self._queue is None or self._queue.saver.forked:
            self._queue = _Queue(Saver(self._encoding, lazy=self._lazy))
        handle = self._queue.save(_encode(checkpoint), location)
        # With no training to overlap, whoever saves expects to find the file.
        if _watch_lightning().steps == self._steps_when_idle or Path(path).name.startswith(_REQUEUE_PREFIX):
            handle.wait()

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint = _read(path, map_location, weights_only, self._storage_options)
        for key in (*_HYPERPARAMETERS, *_THEIR_TYPES):
            _drop_unsaved(checkpoint, key)
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes the file once the checkpoint that displaces it is durable, and not if that save fails."""
        location = self._locate(path, None)
        if self._queue is None or self._queue.saver.forked:
            location.storage.remove_file(location.path)
        else:
            self._queue.remove(location)

    def wait(self) -> None:
        """Returns once every save and removal has happened, or raises the first failure."""
        if self._queue is not None and not self._queue.saver.forked:
            self._queue.wait()

    def teardown(self) -> None:
        queue, self._queue = self._queue, None
        self._steps_when_idle = _watch_lightning().steps
        if queue is not None and not queue.saver.forked:
            queue.close()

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
    """Stands in for `cls.load_from_checkpoint`, which goes around every plugin to `torch.load`."""
    module_class: Any = cls
    if _is_torch_file(path):
        built = module_class.load_from_checkpoint(path, map_location, strict=strict, **hyperparameters)
        return built  # type: ignore[no-any-return]
    checkpoint = _read(path, None, None, storage_options)
    key = module_class.CHECKPOINT_HYPER_PARAMS_KEY
    _drop_unsaved(checkpoint, module_class.CHECKPOINT_HYPER_PARAMS_TYPE)
    unsaved = _drop_unsaved(checkpoint, key)
    if unsaved == [key] and hyperparameters:  # All were in one object, which the caller has given again.
        unsaved = []
    if missing := [name for name in unsaved if name not in hyperparameters]:
        raise Error(f"{path} does not hold {', '.join(missing)}; pass each to load_from_checkpoint by name")
    checkpoint.setdefault(key, {}).update(hyperparameters)
    module: Any = _load_state(module_class, checkpoint, strict=strict, **hyperparameters)
    return module if map_location is None else module.to(map_location)  # type: ignore[no-any-return]


class _Queue:
    """Saves, and removals that wait for them."""

    def __init__(self, saves: Saver) -> None:
        self.saver = saves
        self._last: SaveHandle | None = None
        self._remover = ThreadPoolExecutor(1, thread_name_prefix="tidemill-remove")
        self._removals: list[tuple[str, Future[None]]] = []

    def save(self, state: object, location: Location) -> SaveHandle:
        # A removal that was asked for earlier must not take the new file.
        self._collect(location.path)
        self._last = self.saver.save(
            state, lambda: _core.Sink.file(location.storage, location.path), location.path, location.path
        )
        return self._last

    def remove(self, location: Location) -> None:
        # Saves end in order, so any pending write of this file ends before the last save does.
        last = self._last

        def after_last() -> None:
            if last is not None:
                last._join()
            if last is None or last._place == location.path or last._failure() is None:
                location.storage.remove_file(location.path)

        self._removals.append((location.path, self._remover.submit(after_last)))

    def _collect(self, path: str | None) -> None:
        """Waits for the removals of `path`, or all, and reports those that have failed."""
        for removal in list(self._removals):
            if path in (None, removal[0]) or removal[1].done():
                self._removals.remove(removal)
                if error := removal[1].exception():
                    warnings.warn(f"an old checkpoint stays: {error}", stacklevel=2)

    def wait(self) -> None:
        self._collect(None)
        self.saver.wait()

    def close(self) -> None:
        self._collect(None)
        self._remover.shutdown()
        self.saver.close()


def _encode(checkpoint: dict[str, Any]) -> dict[str, Any]:
    encoded: dict[str, Any] = {}
    for key, value in checkpoint.items():
        if key in _HYPERPARAMETERS and type(value) is dict:
            encoded[key] = {name: _hyperparameter(name, each) for name, each in value.items()}
        elif key in _HYPERPARAMETERS:
            encoded[key] = _hyperparameter(key, value)
        elif key in _THEIR_TYPES:
            encoded[key] = _plain_values.UNSAVED
        else:
            encoded[key] = _plain_values.encode(value)
    return encoded


def _hyperparameter(name: str, value: object) -> object:
    try:
        return _plain_values.encode(value, strict=True)
    except Error as error:
        warnings.warn(
            f"the hyperparameter {name} is not saved: {error}. Training resumes without it, "
            "and load_from_checkpoint will ask for it",
            stacklevel=2,
        )
        return _plain_values.UNSAVED


def _drop_unsaved(checkpoint: dict[str, Any], key: str) -> list[str]:
    """Removes the marks of what could not be saved, and returns the names."""
    value = checkpoint.get(key)
    if value is _plain_values.UNSAVED:
        del checkpoint[key]
        return [key]
    names = [name for name in value if value[name] is _plain_values.UNSAVED] if type(value) is dict else []
    for name in names:
        del checkpoint[key][name]
    return names


def _is_torch_file(path: PathLike) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _read(
    path: PathLike, map_location: Any, weights_only: bool | None, storage_options: Any
) -> dict[str, Any]:
    saver.join_all(locate(path, storage_options).path)
    if _is_torch_file(path):  # From before the plugin was added.
        return TorchCheckpointIO().load_checkpoint(os.fspath(path), weights_only=weights_only)
    device = "cpu" if map_location is None or callable(map_location) else map_location
    loaded = files.load(path, device, storage_options=storage_options)
    if not isinstance(loaded, dict):
        raise Error(f"{path} holds a {type(loaded).__name__}, not a Lightning checkpoint")
    return {
        key: _plain_values.decode(value, lenient=key in _HYPERPARAMETERS) for key, value in loaded.items()
    }


class _Watch:
    """What a plugin is not told. ModelCheckpoint goes to the file system itself in two places, and must
    find the files there that are still being written: else it reuses a name, or links to nothing."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)
        exists, link = ModelCheckpoint.file_exists, ModelCheckpoint._link_checkpoint

        @functools.wraps(exists)
        def file_exists(callback: Any, filepath: Any, trainer: Any) -> bool:
            if not os.path.exists(filepath):
                saver.join_all(_place(filepath))
            return exists(callback, filepath, trainer)

        @functools.wraps(link)
        def link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
            saver.join_all(_place(filepath))
            link(trainer, filepath, linkpath)

        ModelCheckpoint.file_exists = file_exists  # type: ignore[method-assign,assignment]
        ModelCheckpoint._link_checkpoint = staticmethod(link_checkpoint)  # type: ignore[method-assign]

    def _count(self, *_: Any) -> None:
        if not is_compiling():
            self.steps += 1


def _place(path: PathLike) -> str:
    """As `locate` names it, but without making a client: other Trainers in the process come this way too."""
    text = os.fspath(path).removeprefix("file://")
    return text if "://" in text else os.path.realpath(text)


_watch_lightning = functools.cache(_Watch)
