"""Refuses a torchtitan whose checkpoint manager is not the one that ours extends, before that is imported."""

import inspect
from importlib import import_module

from tidemill._core import Error

_TESTED = "0.4."
_UNKNOWN = "0.0.0"  # A checkout that is not installed.


def _is_supported(version: str) -> bool:
    if not version.startswith(_UNKNOWN):
        return version.startswith(_TESTED)
    try:
        manager = import_module("torchtitan.components.checkpointer").CheckpointManager
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("torchtitan"):
            raise
        return False
    return inspect.signature(manager.__init__).parameters.keys() >= {"ema", "extra_states"}


if not _is_supported(_version := import_module("torchtitan").__version__):
    raise Error(
        f"tidemill's checkpoint manager needs torchtitan {_TESTED}x, and this is {_version}; install "
        f"'torchtitan=={_TESTED}*', or keep torchtitan's own manager"
    )
