"""A CheckpointIO plugin for Lightning. See docs/lightning.md."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from tidemill import _core
from tidemill._checkpoint import pending
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.saver import Saver
from tidemill._checkpoint.steps import Torn
from tidemill._core import Error, Reader
from tidemill._state import configs, tree
from tidemill._state.classes import Classes, UnknownClass
from tidemill._state.flatten import Flattened, Loadable
from tidemill._state.loader import Loader
from tidemill._state.reader import read_at, read_tree
from tidemill._state.values import UNSAVED
from tidemill._storage.location import Location, PathLike, locate

try:
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.core.saving import _load_state
    from lightning.pytorch.loops.fit_loop import _FitLoop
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
    """Writes each checkpoint as one compressed file, in the background.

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
        self._steps_when_idle = _watch_lightning().steps

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_saver": None, "_last": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _steps_when_idle=_watch_lightning().steps)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        location = self._locate(path, storage_options)
        if self._saver is None or self._saver.forked:
            self._saver, self._last = Saver(self._encoding, self._lazy, Ranks()), None
        state = {key: _storable(key, value) for key, value in checkpoint.items()}
        sink = functools.partial(_core.Sink.file, location.storage, location.path)
        requeue = Path(path).name.startswith(_REQUEUE_PREFIX)
        try:
            self._last = self._saver.save(
                Loadable(state), sink, location.path, location.path, lazy=not _averages(checkpoint)
            )
        except Torn as error:
            if not requeue:
                raise
            # Lightning saves from a signal handler, and must go on to queue the job again.
            return warnings.warn(f"the job will resume from an earlier checkpoint: {error}", stacklevel=2)
        # With no training to overlap, whoever saves expects to find the file.
        if _watch_lightning().steps == self._steps_when_idle or requeue:
            self._last.wait()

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
        if self._last is None or self._saver is None or self._saver.forked:
            return location.storage.remove_file(location.path)
        # Saves end in order, so this comes after any pending write of the file, and before any later one.
        self._last._save.then_remove(location.storage, location.path, self._last._place == location.path)
        warn_all(self._last._save.take_warnings())

    def wait(self) -> None:
        """Returns once every save and removal has happened, or raises the first failure."""
        if self._saver is not None:
            self._saver.wait()

    def teardown(self) -> None:
        saver, self._saver, self._last = self._saver, None, None
        self._steps_when_idle = _watch_lightning().steps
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
    if configs.is_config(saved := checkpoint.get(key)):  # So that the module is given one again.
        checkpoint[module_class.CHECKPOINT_HYPER_PARAMS_TYPE] = type(saved)
        checkpoint[key] = configs.content(saved)
    checkpoint.setdefault(key, {}).update(hyperparameters)
    module: Any = _load_state(module_class, checkpoint, strict=strict, **hyperparameters)
    return module if map_location is None else module.to(map_location)  # type: ignore[no-any-return]


def _averages(checkpoint: dict[str, Any]) -> bool:
    """Lightning's weight-averaging callbacks swap the weights only now and then, so probation may pass."""
    callbacks = checkpoint.get("callbacks")
    states = callbacks.values() if isinstance(callbacks, dict) else ()
    return "averaging_state" in checkpoint or any(
        isinstance(each, dict) and "average_model_state" in each for each in states
    )


def _storable(key: str, value: Any) -> Any:
    """An entry of a checkpoint, without the hyperparameters that would need pickle."""
    if key not in _HYPERPARAMETERS:
        return UNSAVED if key in _THEIR_TYPES else value
    if type(value) is dict:
        return {name: _hyperparameter(name, each) for name, each in value.items()}
    return _hyperparameter(key, value)


def _hyperparameter(name: str, value: object) -> object:
    try:
        Flattened(Loadable({name: value}))
    except Error as error:
        warnings.warn(
            f"the hyperparameter {name} is not saved: {error}. Training resumes without it, "
            "and load_from_checkpoint will ask for it",
            stacklevel=2,
        )
        return UNSAVED
    return value


def _drop_unsaved(checkpoint: dict[str, Any], key: str) -> list[str]:
    """Removes the marks of what could not be saved, and returns the names."""
    value = checkpoint.get(key)
    if value is UNSAVED:
        del checkpoint[key]
        return [key]
    names = [name for name in value if value[name] is UNSAVED] if type(value) is dict else []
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
    location = locate(path, storage_options)
    pending.join_all(location.path)
    if _is_torch_file(path):  # From before the plugin was added.
        return TorchCheckpointIO().load_checkpoint(os.fspath(path), weights_only=weights_only)
    return read_at(location, lambda reader: _load(reader, map_location))


def _load(reader: Reader, map_location: Any) -> dict[str, Any]:
    root = tree.read_marks(read_tree(reader), reader.path)
    device = "cpu" if map_location is None or callable(map_location) else map_location
    loader = Loader(reader, 0, device, Classes(stand_ins=False))
    loader.want(root)
    loader.read()
    for given in map(tree.children(root).get, _HYPERPARAMETERS):
        items = given.items if isinstance(given, tree.Dict) else {}
        for name, node in items.items():
            try:
                loader.build(node)
            except UnknownClass:  # Training resumes without it.
                items[name] = tree.Typed("unsaved", None)
    if not isinstance(loaded := loader.build(root), dict):
        raise Error(f"{reader.path} holds a {type(loaded).__name__}, not a Lightning checkpoint")
    return loaded


class _Watch:
    """What a plugin is not told. ModelCheckpoint goes to the file system itself in two places, and must
    find the files there that are still being written: else it reuses a name, or links to nothing. And
    the end of training needs a fence, since callbacks then put their final weights in place."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)
        exists, link = ModelCheckpoint.file_exists, ModelCheckpoint._link_checkpoint

        @functools.wraps(exists)
        def file_exists(callback: Any, filepath: Any, trainer: Any) -> bool:
            if not os.path.exists(filepath):
                pending.join_all(_place(filepath))
            return exists(callback, filepath, trainer)

        @functools.wraps(link)
        def link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
            pending.join_all(_place(filepath))
            link(trainer, filepath, linkpath)

        end = _FitLoop.on_run_end

        @functools.wraps(end)
        def on_run_end(loop: Any) -> None:
            pending.fence_all()
            end(loop)

        _FitLoop.on_run_end = on_run_end  # type: ignore[method-assign,assignment]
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
