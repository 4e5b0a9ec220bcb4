"""Compress, checkpoint and stream the training state of large models.

The names in `__all__` are the public surface. Every submodule is private unless the docs name it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tidemill._core import CorruptionError, Error

if TYPE_CHECKING:
    from tidemill.checkpoint.checkpointer import Checkpointer
    from tidemill.checkpoint.extras import Gradients, Replicated, RngState
    from tidemill.checkpoint.files import load, save
    from tidemill.codec import compress, decompress
    from tidemill.engine.engine import Engine

# Imported on first use, because they bring in torch or transformers.
_HOMES = {
    "compress": "tidemill.codec",
    "decompress": "tidemill.codec",
    "Checkpointer": "tidemill.checkpoint.checkpointer",
    "save": "tidemill.checkpoint.files",
    "load": "tidemill.checkpoint.files",
    "RngState": "tidemill.checkpoint.extras",
    "Gradients": "tidemill.checkpoint.extras",
    "Replicated": "tidemill.checkpoint.extras",
    "Engine": "tidemill.engine.engine",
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
