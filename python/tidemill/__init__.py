"""Compress, checkpoint and stream the training state of large models.

The names in `__all__` are the public surface. Every submodule is private unless the docs name it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tidemill._core import CorruptionError, Error

if TYPE_CHECKING:
    from tidemill._checkpoint.checkpointer import Checkpointer
    from tidemill._checkpoint.files import load, save
    from tidemill._codec import compress, decompress
    from tidemill._engine.engine import Engine
    from tidemill._state.extras import Gradients, Replicated, RngState

# Imported on first use, because they bring in torch or transformers.
_HOMES = {
    "compress": "tidemill._codec",
    "decompress": "tidemill._codec",
    "Checkpointer": "tidemill._checkpoint.checkpointer",
    "save": "tidemill._checkpoint.files",
    "load": "tidemill._checkpoint.files",
    "RngState": "tidemill._state.extras",
    "Gradients": "tidemill._state.extras",
    "Replicated": "tidemill._state.extras",
    "Engine": "tidemill._engine.engine",
}

__all__ = [
    "Checkpointer",
    "CorruptionError",
    "Engine",
    "Error",
    "Gradients",
    "Replicated",
    "RngState",
    "compress",
    "decompress",
    "load",
    "save",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tidemill' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
