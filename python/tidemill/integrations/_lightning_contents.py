"""Lightning's checkpoint dict, on its way to storage and back. See docs/lightning.md."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from tidemill._checkpoint import named, pending
from tidemill._core import Error, Reader
from tidemill._state import tree
from tidemill._state.classes import Classes, UnknownClass
from tidemill._state.flatten import Flattened, Loadable
from tidemill._state.loader import Loader
from tidemill._state.reader import read_at, read_tree
from tidemill._state.values import UNSAVED
from tidemill._storage.location import Location, PathLike, locate

# These are for building the module again, and training resumes without them.
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
THEIR_TYPES = ("hparams_type", "datamodule_hparams_type")
# Ends the name of a checkpoint that has made room for a folder in place of a file, or the reverse.
REPLACED = ".replaced"
# Lightning writes this file of its own sharded checkpoint last.
THEIR_METADATA = "meta.pt"


def averages(checkpoint: dict[str, Any]) -> bool:
    """Lightning's weight-averaging callbacks swap the weights only now and then, so probation may pass."""
    callbacks = checkpoint.get("callbacks")
    states = callbacks.values() if isinstance(callbacks, dict) else ()
    return "averaging_state" in checkpoint or any(
        isinstance(each, dict) and "average_model_state" in each for each in states
    )


def storable(key: str, value: Any) -> Any:
    """An entry of a checkpoint, without the hyperparameters that would need pickle."""
    if key not in HYPERPARAMETERS:
        return UNSAVED if key in THEIR_TYPES else value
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


def drop_unsaved(checkpoint: dict[str, Any], key: str) -> list[str]:
    """Removes the marks of what could not be saved, and returns the names."""
    value = checkpoint.get(key)
    if value is UNSAVED:
        del checkpoint[key]
        return [key]
    names = [name for name in value if value[name] is UNSAVED] if type(value) is dict else []
    for name in names:
        del checkpoint[key][name]
    return names


def is_sharded(location: Location) -> bool:
    """Whether it is the local folder of a sharded checkpoint, ours or Lightning's."""
    return location.local and (
        os.path.isfile(f"{location.path}/{THEIR_METADATA}") or named.is_finished(location)
    )


def is_deepspeeds(location: Location) -> bool:
    """Whether DeepSpeedStrategy wrote the folder. It always uses this one tag."""
    return location.local and os.path.isdir(f"{location.path}/checkpoint")


def is_torch_file(path: PathLike) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def read(
    path: PathLike, map_location: Any, weights_only: bool | None, storage_options: Any
) -> dict[str, Any]:
    location = locate(path, storage_options)
    pending.join_all(location.path)
    if is_torch_file(path):  # From before the plugin was added.
        return TorchCheckpointIO().load_checkpoint(os.fspath(path), weights_only=weights_only)
    if named.is_unfinished(location):
        named.expect_finished(location)
    return read_at(location, lambda reader: load(reader, map_location))


def load(reader: Reader, map_location: Any, without: Iterable[str] = ()) -> dict[str, Any]:
    root = tree.read_marks(read_tree(reader), reader.path)
    for key in without:
        tree.children(root).pop(key, None)
    device = "cpu" if map_location is None or callable(map_location) else map_location
    loader = Loader(reader, 0, device, Classes(stand_ins=False))
    loader.want(root)
    loader.read()
    for given in map(tree.children(root).get, HYPERPARAMETERS):
        items = given.items if isinstance(given, tree.Dict) else {}
        for name, node in items.items():
            try:
                loader.build(node)
            except UnknownClass:  # Training resumes without it.
                items[name] = tree.Typed("unsaved", None)
    if not isinstance(loaded := loader.build(root), dict):
        raise Error(f"{reader.path} holds a {type(loaded).__name__}, not a Lightning checkpoint")
    return loaded


def resumable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    for key in (*HYPERPARAMETERS, *THEIR_TYPES):
        drop_unsaved(checkpoint, key)
    return checkpoint
