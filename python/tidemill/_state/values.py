"""Values that JSON cannot hold, as a tag and parts that it can. Nothing is pickled.

Building one imports nothing and calls nothing that the file chooses: a class is looked up among the modules
already imported, and only as the kind of class that the tag expects.
"""

import base64
import dataclasses
import struct
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from tidemill import _tensors
from tidemill._core import Error
from tidemill._state import arrays, tree

# Version 1 stored each of EXTENDED as the dict {MARK: tag, "value": part}. `tidemill.load` shows them so.
MARK = "__tidemill__"
# Stands for a value that was left out.
UNSAVED = object()

_PLAIN_KEYS = {type(None), bool, int, float, complex, str, bytes, torch.Size}
_NAMED_CLASSES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_FACTORIES = {kind.__name__: kind for kind in (dict, float, int, list, set)}
_ATTRIBUTE_DICT = ["lightning.fabric.utilities.data", "AttributeDict"]


class UnknownClass(Error):
    pass


def split(value: Any) -> list[Any] | None:
    """The tag and the parts of a number or of bytes."""
    kind = type(value)
    if kind is int:
        return ["int", hex(value)]
    if kind is float:
        return ["float", struct.pack(">d", value).hex()]
    if kind is complex:
        return ["complex", value.real, value.imag]
    return ["bytes", base64.b64encode(value).decode()] if kind is bytes else None


def split_extended(value: Any) -> list[Any] | None:
    """The tag and the one part of a value in EXTENDED."""
    kind = type(value)
    if kind in tree.MAPPINGS.values():
        plain = MARK not in value and all(type(key) in _PLAIN_KEYS for key in value)
        return None if plain else ["pairs", list(value.items())]
    if value is UNSAVED:
        return ["unsaved", None]
    if kind in (set, frozenset):
        return [kind.__name__, list(value)]
    if kind is deque:
        return ["deque", [list(value), value.maxlen]]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", [value.default_factory.__name__, dict(value)]]
    if _name(kind) == _ATTRIBUTE_DICT:
        return ["attributes", dict(value)]
    if kind is Namespace:
        return ["namespace", vars(value)]
    if kind is timedelta:
        return ["timedelta", [value.days, value.seconds, value.microseconds]]
    if kind is torch.dtype:
        return ["dtype", _tensors.dtype_name(value)]
    if isinstance(value, PurePath | torch.device):
        return ["device" if kind is torch.device else "path", str(value)]
    if isinstance(value, type):
        return ["class", _name(value)] if issubclass(value, _NAMED_CLASSES) and _findable(value) else None
    if isinstance(value, Enum) and _findable(kind):
        return ["enum", [_name(kind), value.value]]
    if dataclasses.is_dataclass(value) and _findable(kind):
        names = {field.name for field in dataclasses.fields(value)}
        if getattr(value, "__dict__", {}).keys() <= names:
            return ["dataclass", [_name(kind), {name: getattr(value, name) for name in sorted(names)}]]
    return None


def _name(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr, with which a lazy module would import something.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _findable(kind: type) -> bool:
    return _look_up(*_name(kind)) is kind


def _class(name: list[str], fits: Callable[[Any], bool]) -> Any:
    kind = _look_up(*name)
    if not isinstance(kind, type) or not fits(kind):
        raise UnknownClass(f"the checkpoint refers to the class {'.'.join(name)}; import it before loading")
    return kind


def _dataclass(name: list[str], saved: dict[str, Any]) -> Any:
    instance = object.__new__(_class(name, dataclasses.is_dataclass))
    for field in dataclasses.fields(instance):
        if field.name in saved:  # A newer field keeps its default.
            object.__setattr__(instance, field.name, saved[field.name])
    return instance


# Only the Lightning plugin stores these: a restore in place has no rule for them.
EXTENDED: dict[str, Callable[[Any], Any]] = {
    "attributes": lambda items: _look_up(*_ATTRIBUTE_DICT)(items),
    "class": lambda name: _class(name, lambda kind: issubclass(kind, _NAMED_CLASSES)),
    "dataclass": lambda part: _dataclass(*part),
    "defaultdict": lambda part: defaultdict(_FACTORIES[part[0]], part[1]),
    "deque": lambda part: deque(*part),
    "device": torch.device,
    "dtype": _tensors.torch_dtype,
    "enum": lambda part: _class(part[0], lambda kind: issubclass(kind, Enum))(part[1]),
    "frozenset": frozenset,
    "namespace": lambda items: Namespace(**items),
    "pairs": dict,
    "path": Path,
    "set": set,
    "timedelta": lambda part: timedelta(*part),
    "unsaved": lambda _: UNSAVED,
}
_MAKERS: dict[str, Callable[..., Any]] = EXTENDED | {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "size": lambda *items: torch.Size(items),
    "int": lambda digits: int(digits, 16),
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "complex": complex,
    "bytes": base64.b64decode,
    "scalar": lambda descr, bits: np.ndarray((), arrays.dtype_of(descr), bytearray.fromhex(bits))[()],
    "sparse": lambda indices, values, shape, coalesced: torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    ),
}


def maker(tag: str, where: str) -> Callable[..., Any]:
    """What builds the value from its parts."""
    if tag not in _MAKERS:
        raise Error(f"cannot read {where}: the kind of value {tag[:60]!r} is unknown; upgrade tidemill")
    return _MAKERS[tag]
