"""Common values in a Lightning checkpoint that only pickle would store, as tagged plain ones.

Decoding imports nothing and calls nothing that the file chooses: a class is looked up among the modules
already imported, and only as the kind of class that the tag expects.
"""

import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import timedelta
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict

from tidemill import _tensors
from tidemill._core import Error
from tidemill._state.flatten import is_stateful
from tidemill._state.tree import MAX_DEPTH

_TAG = "__tidemill__"
# Stands for a value that was left out.
UNSAVED = {_TAG: "unsaved", "value": None}

_SCALARS = {type(None), bool, int, float, complex, str, bytes, torch.Size}
_DICTS = (dict, OrderedDict, Counter)
_NAMED_CLASSES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_FACTORIES = {kind.__name__: kind for kind in (dict, float, int, list, set)}


def encode(value: Any, *, strict: bool = False, depth: int = 0) -> Any:
    """Shares the tensors. Leaves what it does not know for the Saver to judge, or with `strict` raises."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value
    if depth > MAX_DEPTH:
        raise Error(f"cannot save a value that is nested over {MAX_DEPTH} deep, or contains itself")

    def inner(item: Any) -> Any:
        return encode(item, strict=strict, depth=depth + 1)

    if kind in (list, tuple):
        return kind(map(inner, value))
    if kind in _DICTS and all(type(key) in _SCALARS and key != _TAG for key in value):
        return _map_values(value, inner)
    if tagged := _tagged(value):
        return {_TAG: tagged[0], "value": inner(tagged[1])}
    if strict:
        raise Error(f"a {kind.__module__}.{kind.__qualname__} would need pickle")
    if is_stateful(value):  # It would come back as a dict.
        raise Error(f"cannot save a {kind.__qualname__} in a Lightning checkpoint; save its state_dict()")
    return value


def _map_values(mapping: Any, convert: Any) -> Any:
    result = type(mapping)({key: convert(item) for key, item in mapping.items()})
    if hasattr(mapping, "_metadata"):  # A module's versions.
        result._metadata = mapping._metadata
    return result


def _tagged(value: Any) -> tuple[str, Any] | None:
    kind = type(value)
    if kind in _DICTS:
        return "pairs", list(value.items())
    if kind in (set, frozenset):
        return kind.__name__, list(value)
    if kind is deque:
        return "deque", [list(value), value.maxlen]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", [value.default_factory.__name__, dict(value)]
    if kind is AttributeDict:
        return "attributes", dict(value)
    if kind is Namespace:
        return "namespace", vars(value)
    if kind is timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if kind is torch.dtype:
        return "dtype", _tensors.dtype_name(value)
    if isinstance(value, PurePath | torch.device):
        return "device" if kind is torch.device else "path", str(value)
    if isinstance(value, type):
        return ("class", _name(value)) if issubclass(value, _NAMED_CLASSES) and _findable(value) else None
    if isinstance(value, Enum) and _findable(kind):
        return "enum", [_name(kind), value.value]
    if dataclasses.is_dataclass(value) and _findable(kind):
        names = {field.name for field in dataclasses.fields(value)}
        if getattr(value, "__dict__", {}).keys() <= names:
            return "dataclass", [_name(kind), {name: getattr(value, name) for name in sorted(names)}]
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


class _Unknown(Error):
    pass


def decode(value: Any, *, lenient: bool = False) -> Any:
    """With `lenient`, each item of a dict whose class is not imported here becomes UNSAVED."""
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if type(value) not in _DICTS:
        return value
    if _TAG not in value:
        return _map_values(value, _decode_if_known if lenient else decode)
    try:
        return _untagged(value[_TAG], decode(value["value"]))
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Error(f"cannot read a stored {value[_TAG]}: {error}") from error


def _decode_if_known(value: Any) -> Any:
    try:
        return decode(value)
    except _Unknown:
        return UNSAVED


def _class(name: list[str], fits: Any) -> Any:
    kind = _look_up(*name)
    if not isinstance(kind, type) or not fits(kind):
        raise _Unknown(f"the checkpoint refers to the class {'.'.join(name)}; import it before loading")
    return kind


def _untagged(tag: str, value: Any) -> Any:
    match tag:
        case "unsaved":
            return UNSAVED
        case "deque":
            return deque(*value)
        case "defaultdict":
            return defaultdict(_FACTORIES[value[0]], value[1])
        case "namespace":
            return Namespace(**value)
        case "timedelta":
            return timedelta(*value)
        case "class":
            return _class(value, lambda kind: issubclass(kind, _NAMED_CLASSES))
        case "enum":
            return _class(value[0], lambda kind: issubclass(kind, Enum))(value[1])
        case "dataclass":
            instance = object.__new__(_class(value[0], dataclasses.is_dataclass))
            for field in dataclasses.fields(instance):
                if field.name in value[1]:  # A newer field keeps its default.
                    object.__setattr__(instance, field.name, value[1][field.name])
            return instance
    if tag not in _MAKERS:
        raise Error(f"the checkpoint holds an unknown kind of value, {tag}; upgrade tidemill")
    return _MAKERS[tag](value)


_MAKERS: dict[str, Any] = {
    "attributes": AttributeDict,
    "device": torch.device,
    "dtype": _tensors.torch_dtype,
    "frozenset": frozenset,
    "pairs": dict,
    "path": Path,
    "set": set,
}
