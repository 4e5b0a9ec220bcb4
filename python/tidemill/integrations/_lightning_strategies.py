"""Sends the checkpoints of FSDPStrategy and ModelParallelStrategy through the plugin, which they bypass.

Their classes are patched, since a plugin is not told its strategy. Without the plugin they act as before.
DDPStrategy only gets a barrier at its end, and DeepSpeedStrategy a warning.
"""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import lightning.fabric.strategies
import lightning.pytorch.strategies.fsdp as fsdp_module
from lightning.fabric.strategies.fsdp import _get_sharded_state_dict_context
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn

from tidemill._checkpoint import named, pending
from tidemill._checkpoint.options import warn_all
from tidemill._core import Error, Reader, Storage
from tidemill._state import optimizers, tree
from tidemill._state.reader import read_at, read_tree
from tidemill._state.restorer import Restorer
from tidemill._storage.location import Location, locate
from tidemill.integrations import _lightning_contents as contents
from tidemill.integrations import _lightning_sharded as sharded

_SHARDING = (FSDPStrategy, ModelParallelStrategy)
_SHARDS = ("state_dict", "optimizer_states")
# The files of Lightning's own sharded checkpoint.
_THEIR_FILES = (contents.THEIR_METADATA, ".metadata", "__*_*.distcp")

_in_callback, _in_trainer = (ContextVar(name, default=False) for name in ("in_callback", "in_trainer"))


@functools.cache
def patch(plugin_class: type) -> None:
    def when_plugged(kind: Any, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the strategy, and Lightning's own method before that method's arguments."""
        original = getattr(kind, name)

        @functools.wraps(original)
        def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
            strategy = getattr(owner, "strategy", owner) if kind is Trainer else owner
            if not isinstance(strategy._checkpoint_io, plugin_class):
                return original(owner, *args, **kwargs)
            return replacement(strategy, functools.partial(original, owner), *args, **kwargs)

        setattr(kind, name, method)

    for kind in _SHARDING:
        when_plugged(kind, "save_checkpoint", _save)
        when_plugged(kind, "load_checkpoint", _load)
        when_plugged(kind, "teardown", _teardown)
    when_plugged(DDPStrategy, "teardown", _teardown)
    when_plugged(ModelParallelStrategy, "lightning_module_state_dict", _weights)
    when_plugged(ModelParallelStrategy, "optimizer_state", _optimizer_state)
    when_plugged(Trainer, "save_checkpoint", _save_from_trainer)
    for bypassing in (DeepSpeedStrategy, lightning.fabric.strategies.DeepSpeedStrategy):
        when_plugged(bypassing, "setup_environment", _warn_of_bypass)
    ModelCheckpoint._save_checkpoint = _marked(_in_callback)(ModelCheckpoint._save_checkpoint)  # type: ignore[method-assign]


@contextmanager
def _marked(mark: ContextVar[bool]) -> Iterator[None]:
    token = mark.set(True)
    try:
        yield
    finally:
        mark.reset(token)


def _warn_of_bypass(strategy: Any, original: Callable[[], None]) -> None:
    warnings.warn(
        f"{type(strategy).__name__} saves around every plugin, so DeepSpeed writes these checkpoints itself, "
        "neither lazily nor compressed; remove TidemillCheckpointIO, or use FSDPStrategy or "
        "ModelParallelStrategy",
        stacklevel=3,
    )
    original()


def _saves_shards(strategy: Any) -> bool:
    if isinstance(strategy, FSDPStrategy):
        return strategy._state_dict_type == "sharded"
    return bool(strategy._save_distributed_checkpoint)


def _weights(strategy: Any, original: Callable[[], Any]) -> Any:
    """Lightning would copy the shards to the host, where a save can read them as they lie."""
    return (
        sharded.live_weights(strategy.model) if _in_trainer.get() and _saves_shards(strategy) else original()
    )


def _optimizer_state(strategy: Any, original: Callable[..., Any], optimizer: Any) -> Any:
    if _in_trainer.get() and _saves_shards(strategy):
        return sharded.live_optimizer_state(strategy.model, optimizers.innermost(optimizer))
    return original(optimizer)


def _save_from_trainer(strategy: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with _marked(_in_trainer):
        original(*args, **kwargs)


def _save(
    strategy: Any,
    original: Callable[..., None],
    checkpoint: dict[str, Any],
    filepath: Any,
    storage_options: Any = None,
) -> None:
    plugin = strategy._checkpoint_io
    if storage_options is not None:
        raise Error(f"with {type(strategy).__name__}, give storage_options to TidemillCheckpointIO itself")
    location, before = plugin._locate(filepath, None), plugin._last
    leads = strategy.is_global_zero and location.local
    displaced: list[Path] = []
    if _saves_shards(strategy):
        displaced = _make_room(Path(location.path)) if leads else []
        if isinstance(strategy, FSDPStrategy):
            shards = {key: checkpoint[key] for key in _SHARDS if key in checkpoint}
            checkpoint = checkpoint | sharded.as_dtensors(shards)
        # A name may hold a metric that differs between the ranks.
        plugin._save_shards(checkpoint, strategy.broadcast(os.fspath(filepath)))
    elif leads and (contents.is_sharded(location) or named.is_unfinished(location)):
        # A file cannot replace a folder in one step. Lightning gives rank 0's path to all.
        place = Path(location.path)
        original(checkpoint, new := Path(f"{place}.new"))
        plugin.wait()
        if new.exists():
            displaced = [_set_aside(place)]
            new.rename(place)
    else:
        original(checkpoint, filepath)
    # Whoever saves for themselves expects to find the file. The Trainer's barrier holds the other ranks.
    if not _in_callback.get():
        plugin.wait()
    if displaced and plugin._last not in (None, before):
        named.once_durable(plugin._last, functools.partial(_remove, *displaced))


def _make_room(place: Path) -> list[Path]:
    """For a folder of ours. Returns what to remove once its checkpoint is durable."""
    if place.is_symlink() or place.is_file():
        _set_aside(place)
        # The writer may be busy for long. After a kill, only an unfinished folder leads to what is set aside.
        place.mkdir()
        (place / named.LOCK).touch()
    found = [each for pattern in _THEIR_FILES for each in place.glob(pattern)]
    return [each for each in (*found, Path(f"{place}{contents.REPLACED}")) if os.path.lexists(each)]


def _set_aside(place: Path) -> Path:
    _remove(aside := Path(f"{place}{contents.REPLACED}"))
    return place.rename(aside)


def _remove(*paths: Path) -> None:
    for path in paths:
        named.remove_old(Location(Storage.local(), str(path), local=True))


def _teardown(strategy: Any, original: Callable[[], None]) -> None:
    trainer = getattr(strategy.lightning_module, "_trainer", None)
    has_fitted = trainer is not None and trainer.state.fn == TrainerFn.FITTING and not trainer.interrupted
    with ExitStack() as afterwards:
        afterwards.callback(original)
        # Rank 0 may be writing alone, and any rank may read the file once `fit` has returned.
        if has_fitted and not isinstance(strategy, DeepSpeedStrategy):
            afterwards.callback(strategy.barrier)
        strategy._checkpoint_io.teardown()


def _load(
    strategy: Any, original: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    pending.join_all()
    # After a barrier, since rank 0 may have been the only one to wait for a save.
    strategy.barrier()
    path = strategy.broadcast(os.fspath(checkpoint_path))
    plugin = strategy._checkpoint_io
    location = locate(path, plugin._storage_options)
    if named.is_unfinished(location) and os.path.exists(f"{path}{contents.REPLACED}"):
        location = locate(path := f"{path}{contents.REPLACED}")
    pending.fence_all()
    if not _is_ours(location):
        return original(path, *args, **kwargs)
    if location.is_folder():
        named.expect_finished(location)
    elif isinstance(strategy, FSDPStrategy):
        whole = plugin.load_checkpoint(path)
        with _read_already(whole):
            return original(path, *args, **kwargs)
    return contents.resumable(read_at(location, functools.partial(_restore, strategy)))


def _is_ours(location: Location) -> bool:
    if not location.local:
        return True
    if not location.is_folder():
        return os.path.isfile(location.path) and not contents.is_torch_file(location.path)
    if not (theirs := Path(location.path, contents.THEIR_METADATA)).is_file():
        return True
    if not named.is_finished(location):
        return False
    is_ours = named.is_newer(location, theirs)
    whose = "tidemill's" if is_ours else "Lightning's"
    warnings.warn(f"{location.path} holds two checkpoints; loading {whose}, which is newer", stacklevel=2)
    return is_ours


@contextmanager
def _read_already(checkpoint: dict[str, Any]) -> Iterator[None]:
    """FSDPStrategy then shards this dict in its own way."""
    module: Any = fsdp_module
    before, module._lazy_load = module._lazy_load, lambda *_, **__: checkpoint
    try:
        yield
    finally:
        module._lazy_load = before


def _restore(strategy: Any, reader: Reader) -> dict[str, Any]:
    """Each rank reads only its own shards. Returns the rest of the checkpoint, which is rank 0's."""
    model, module, path = strategy.model, strategy.lightning_module, reader.path
    root = read_tree(reader, strategy.global_rank % reader.ranks)
    weights = tree.children(tree.select(root, ["state_dict"], path))["state_dict"]
    own = (
        list(map(optimizers.innermost, strategy.optimizers))
        if module.trainer.state.fn == TrainerFn.FITTING
        else []
    )
    pairs = list(zip(own, sharded.optimizer_nodes(root, len(own), path), strict=True)) if own else []

    def fill(target: sharded.Target, others: list[sharded.Target]) -> None:
        state = {"state_dict": target, **({"optimizer_states": others} if others else {})}
        restorer = Restorer(reader, strategy.global_rank, state)
        restorer.read()
        restorer.apply()
        warn_all(restorer.warnings)

    if isinstance(strategy, FSDPStrategy):
        with _get_sharded_state_dict_context(model):  # type: ignore[attr-defined]
            live = model.state_dict()
            fill(
                sharded.fsdp1_weights(model, live, weights, module.strict_loading, path),
                [sharded.fsdp1_optimizer(model, live, *pair, path) for pair in pairs],
            )
    else:
        fill(
            sharded.dtensor_weights(model, weights, module.strict_loading, path),
            [sharded.dtensor_optimizer(model, *pair, path) for pair in pairs],
        )
    return contents.load(reader, None, without=_SHARDS)
