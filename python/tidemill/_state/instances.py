"""Instances of users' own classes, taken apart and put together without calling the classes' code."""

import dataclasses
import operator
from argparse import Namespace
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from contextlib import suppress
from enum import Enum, Flag
from functools import reduce
from types import SimpleNamespace
from typing import Any

_RECORDS = (Namespace, SimpleNamespace, UserDict, UserList)
_MUTABLE = (dict, OrderedDict, Counter, defaultdict, list, set, deque)
_BASES = (*_MUTABLE, tuple, frozenset, str, int, float, bytes)


def is_record(kind: type) -> bool:
    """Whether an instance is nothing but its attributes."""
    return issubclass(kind, _RECORDS) and not issubclass(kind, _BASES)


def is_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and not issubclass(kind, (*_BASES, BaseException))


def is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make")


def is_frozen(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_params__") and value.__dataclass_params__.frozen


def field_names(kind: Any) -> list[str]:
    if is_namedtuple(kind):
        return list(kind._fields)
    return [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def attributes(value: Any) -> dict[str, Any]:
    """The fields, which may be slots or the class's defaults, and whatever else was set."""
    fields = {name: getattr(value, name) for name in field_names(type(value)) if hasattr(value, name)}
    return fields | _own(value)


def _own(value: object) -> dict[str, Any]:
    # Not getattr, which many of these classes answer from their items.
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def takes(kind: type, name: str) -> bool:
    """Whether an instance has room for this attribute."""
    return name in field_names(kind) or (bool(kind.__dictoffset__) and not is_namedtuple(kind))


def set_attributes(value: Any, saved: dict[str, Any]) -> Any:
    for name in field_names(type(value)):
        if name in saved:
            object.__setattr__(value, name, saved[name])
    _own(value).update({name: each for name, each in saved.items() if name not in field_names(type(value))})
    return value


def make_record(kind: Any, saved: dict[str, Any]) -> Any:
    if is_namedtuple(kind):
        filled = kind._field_defaults | saved
        return tuple.__new__(kind, [filled[name] for name in kind._fields])
    base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
    return set_attributes(base.__new__(kind), saved)


def member(kind: Any, name: str | None, value: Any) -> Enum | None:
    """By name first, since `auto()` renumbers the members when one is added."""
    members = kind.__members__
    if name and issubclass(kind, Flag) and set(name.split("|")) <= members.keys():
        return reduce(operator.or_, map(members.get, name.split("|")))  # type: ignore[no-any-return]
    if name in members:
        return members[name]  # type: ignore[no-any-return]
    if issubclass(kind, Flag) and type(value) is int:
        with suppress(ValueError):
            return kind(value)  # type: ignore[no-any-return]
    return next((each for each in members.values() if each.value == value), None)


def base_of(kind: type) -> Any:
    """The built-in type that a class extends, if that and a `__dict__` hold all of an instance."""
    base: Any = next((each for each in kind.__mro__ if each in _BASES), None)
    if base is None or issubclass(kind, Enum) or hasattr(kind, "__del__"):
        return None
    if any(vars(each).get("__slots__") for each in kind.__mro__):
        return None
    try:
        base.__new__(kind)
    except TypeError:  # It is written in C, and has state of its own.
        return None
    return base


def as_base(value: Any) -> Any:
    """A copy of the built-in part, read around whatever the subclass overrides."""
    base = base_of(type(value))
    if issubclass(base, dict):
        copy = defaultdict(value.default_factory) if base is defaultdict else base()
        for key, item in base.items(value):
            copy[key] = item
        return copy
    if base is deque:
        return deque(deque.__iter__(value), value.maxlen)
    if base in (str, int, float, bytes):
        return base.__getnewargs__(value)[0]
    return base(base.__iter__(value))


def extras(value: Any) -> tuple[str | None, dict[str, Any]]:
    """How a subclass of dict shows its items as attributes, and the attributes of its own that it has."""
    own = _own(value)
    if own is value:
        return "shared", {}
    if (
        isinstance(value, dict)
        and value
        and all(own.get(key, own) is item for key, item in dict.items(value))
    ):
        return "copied", {name: each for name, each in own.items() if not dict.__contains__(value, name)}
    return None, dict(own)


def make_subclass(kind: Any, content: Any, mirror: str | None, own: dict[str, Any]) -> Any:
    base = base_of(kind)
    if base not in _MUTABLE:
        value = base.__new__(kind, content)
        _own(value).update(own)
        return value
    value = base.__new__(kind)
    if base is defaultdict:
        defaultdict.__init__(value, content.default_factory)
    elif base is deque:
        deque.__init__(value, (), content.maxlen)
    if mirror == "shared":
        object.__setattr__(value, "__dict__", value)
    return refill(value, content, mirror, own)


def refill(value: Any, content: Any, mirror: str | None = None, own: dict[str, Any] | None = None) -> Any:
    """Replaces the items of a built-in container, or of a subclass of one."""
    base = base_of(type(value))
    if mirror == "copied":
        for key in dict.keys(value):
            _own(value).pop(key, None)
        _own(value).update(content)
    base.clear(value)
    if issubclass(base, dict):
        for key, item in content.items():
            base.__setitem__(value, key, item)
    else:
        (set.update if base is set else base.extend)(value, content)
    _own(value).update(own or {})
    return value
