"""Values that JSON cannot hold, as a tag and parts that it can (see docs/format.md). Nothing is pickled."""

import base64
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from torch.optim.swa_utils import SWALR

from tidemill._core import Error, Unreadable
from tidemill._state import arrays, configs, generators, instances, tree, wrappers
from tidemill._state.classes import Classes, label, name_of


class _Unsaved:
    """Stands for a value that was left out."""

    def __repr__(self) -> str:
        return "<not saved>"


UNSAVED = _Unsaved()

_NAMED_CLASSES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_FACTORIES = {
    kind.__name__: kind
    for kind in (bool, dict, float, int, list, set, str, tuple, Counter, OrderedDict, deque)
}
# In older versions of PyTorch, SWALR's state_dict holds one of these.
_ANNEALING = {"cos": SWALR._cosine_anneal, "linear": SWALR._linear_anneal}
_ATTRIBUTE_DICT = ["lightning.fabric.utilities.data", "AttributeDict"]


class Parts(NamedTuple):
    """A typed value: the plainer value that is its `content`, and what else it takes to make one."""

    tag: str
    content: Any
    details: Any = None
    kind: type | None = None  # The class that `details` names.


def _torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _torch_constant(name: str) -> Any:
    constant = vars(torch).get(name)  # Not getattr, which imports some of torch's modules.
    if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
        raise Error(f"PyTorch {torch.__version__} has no {name[:60]!r}; a newer PyTorch can load this value")
    return constant


def _moment(value: datetime) -> str:
    offset = value.utcoffset()
    return (value if offset is None else value.replace(tzinfo=timezone(offset))).isoformat()


# Types whose content says it all: the tag, how to get the content, and how to make the value from it.
_SIMPLE: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    type(Path()): ("path", str, Path),
    PurePosixPath: ("posix_path", str, PurePosixPath),
    PureWindowsPath: ("windows_path", str, PureWindowsPath),
    torch.device: ("device", str, torch.device),
    torch.dtype: ("dtype", _torch_name, _torch_constant),
    torch.layout: ("layout", _torch_name, _torch_constant),
    torch.memory_format: ("memory_format", _torch_name, _torch_constant),
    range: ("range", lambda each: [each.start, each.stop, each.step], lambda part: range(*part)),
    slice: ("slice", lambda each: [each.start, each.stop, each.step], lambda part: slice(*part)),
    timedelta: ("timedelta", lambda t: [t.days, t.seconds, t.microseconds], lambda part: timedelta(*part)),
    datetime: ("datetime", _moment, datetime.fromisoformat),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", lambda f: [f.numerator, f.denominator], lambda part: Fraction(part[0], part[1])),
    UUID: ("uuid", str, UUID),
    bytearray: ("bytearray", bytes, lambda part: bytearray(memoryview(part))),
    Namespace: ("namespace", vars, lambda part: instances.make_record(Namespace, part)),
    set: ("set", list, lambda part: _distinct(set(map(hashable, part)), part)),
    frozenset: ("frozenset", list, lambda part: _distinct(frozenset(map(hashable, part)), part)),
}
_FROM_CONTENT: dict[str, Callable[[Any], Any]] = {tag: build for tag, _, build in _SIMPLE.values()} | {
    "annealing": _ANNEALING.__getitem__,
    "numpy_dtype": arrays.dtype_of,
    "pairs": dict,
    "unsaved": lambda _: UNSAVED,
}
# The kind of class that each tag may name.
FITS: dict[str, Callable[[Any], bool]] = {
    "class": lambda kind: issubclass(kind, _NAMED_CLASSES),
    "dataclass": instances.is_dataclass,
    "enum": lambda kind: issubclass(kind, Enum),
    "namedtuple": instances.is_namedtuple,
    "record": instances.is_record,
    "subclass": lambda kind: instances.base_of(kind) is not None,
    "wrapper": wrappers.is_wrapper_class,
}
RECORDS = ("dataclass", "namedtuple", "namespace", "record")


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


def take_apart(value: Any) -> Parts | None:
    """None for a plain value or container, and for what cannot be stored."""
    kind = type(value)
    if simple := _SIMPLE.get(kind):
        return Parts(simple[0], simple[1](value))
    if kind in generators.TAGS:
        return Parts(generators.TAGS[kind], generators.state_of(value))
    if kind is deque:
        return Parts("deque", list(value), value.maxlen)
    if kind is defaultdict:
        known = (name for name, factory in _FACTORIES.items() if factory is value.default_factory)
        return Parts("defaultdict", dict(value), None if value.default_factory is None else next(known, "?"))
    if value is UNSAVED:
        return Parts("unsaved", None)
    if strategy := next((name for name, function in _ANNEALING.items() if function is value), None):
        return Parts("annealing", strategy)
    if isinstance(value, np.dtype) and not value.hasobject:
        return Parts("numpy_dtype", np.lib.format.dtype_to_descr(value))
    if configs.is_config(value):
        return Parts("omegaconf", configs.content(value), configs.flags(value))
    return _take_instance_apart(value)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in tree.SCALARS


def _take_instance_apart(value: Any) -> Parts | None:
    kind = type(value)
    if isinstance(value, type):
        return Parts("class", name_of(value), None, value) if FITS["class"](value) else None
    if isinstance(value, Enum):
        # A value such as a function cannot be stored, and the name is enough to find the member.
        return Parts(
            "enum", value.value if _is_plain(value.value) else value.name, [*name_of(kind), value.name], kind
        )
    if isinstance(value, torch.Tensor):
        if not wrappers.is_wrapper(value):
            return None
        return Parts("wrapper", wrappers.inner(value), wrappers.details(value), wrappers.class_of(value))
    for tag in ("namedtuple", "dataclass", "record"):
        # A namedtuple with attributes of its own is stored as any other subclass of tuple.
        if FITS[tag](kind) and not (tag == "namedtuple" and getattr(value, "__dict__", None)):
            return Parts(tag, instances.attributes(value), name_of(kind), kind)
    if instances.base_of(kind) in (None, kind) or isinstance(value, np.generic | torch.Size | bool):
        return None
    return Parts("subclass", instances.as_base(value), [*name_of(kind), *instances.extras(value)], kind)


def make(tag: str, content: Any, details: Any, classes: Classes) -> Any:
    """The value, or else a stand-in and a warning."""
    if tag in _FROM_CONTENT:
        return _FROM_CONTENT[tag](content)
    if tag in generators.TAGS.values():
        return _generator(tag, content, classes)
    if tag == "deque":
        return deque(content, details)
    if tag == "defaultdict":
        if details is not None and details not in _FACTORIES:
            classes.warn(
                "a defaultdict's factory is code, which is not stored, so one without a factory stands in "
                "for it; set its default_factory, or restore into a state that holds it"
            )
        return defaultdict(_FACTORIES.get(details), content)
    if tag == "omegaconf":
        if configs.is_imported():
            return configs.make(content, details)
        classes.missing(["omegaconf", "Container"], "a plain dict or list")
        return content
    if tag == "attributes":
        tag, details = "subclass", [*_ATTRIBUTE_DICT, None, {}]
    name = content if tag == "class" else details["class"] if tag == "wrapper" else details
    if kind := classes.find(name, lambda each: _fits(tag, each, content, details)):
        return _instance(tag, kind, content, details, classes)
    return _stand_in(tag, name, content, classes)


def _fits(tag: str, kind: Any, content: Any, details: Any) -> bool:
    """Whether the class, as it is today, can hold what was saved."""
    if not FITS[tag](kind):
        return False
    if tag == "enum":
        return member(kind, content, details) is not None
    if tag == "namedtuple":
        return bool(content.keys() <= set(kind._fields) <= {*content, *kind._field_defaults})
    return tag != "subclass" or instances.base_of(kind) is type(content)


def member(kind: type, content: Any, details: list[Any]) -> Enum | None:
    return instances.member(kind, details[2] if len(details) > 2 else None, content)


def _instance(tag: str, kind: Any, content: Any, details: Any, classes: Classes) -> Any:
    if tag == "class":
        return kind
    if tag == "enum":
        return member(kind, content, details)
    if tag == "subclass":
        return instances.make_subclass(kind, content, *details[2:])
    if tag == "wrapper":
        if details["shard"]:
            classes.warn(
                f"a sharded {label(details['class'])} cannot be put together, so one rank's shard stands in "
                "for it; choose the rank with rank=, or restore with the sharding that it was saved with"
            )
        return wrappers.make(kind, content, details)
    if lacking := [name for name in instances.field_names(kind) if name not in content]:
        classes.warn(f"the checkpoint has no {', '.join(lacking)} for the class {label(details)}")
    if dropped := [name for name in content if not instances.takes(kind, name)]:
        classes.warn(f"the class {label(details)} has no field {dropped!r}, so the saved value is not used")
    return instances.make_record(kind, content)


def _stand_in(tag: str, name: list[Any], content: Any, classes: Classes) -> Any:
    if tag == "class":
        classes.missing(name, "its name")
        return label(name)
    if tag == "namedtuple":
        classes.missing(name, "a plain namedtuple")
        return namedtuple("StandIn", content, rename=True)(*content.values())
    described = {"enum": "the member's value", "wrapper": "a dict of its inner tensors"}
    classes.missing(name, described.get(tag, f"a plain {type(content).__name__}"))
    return content


def _generator(tag: str, state: dict[str, Any], classes: Classes) -> Any:
    device = torch.device(state.get("device", "cpu"))
    try:
        torch.Generator(device)
    except RuntimeError:
        classes.warn(f"there is no {device} here, so a dict of its state stands in for that torch.Generator")
        return state
    return generators.make(tag, state)


def hashable(value: Any) -> Any:
    """A key or a set's item, whose stand-in may be a dict or a list."""
    if type(value) is dict:
        return hashable(list(value.items()))
    return tuple(map(hashable, value)) if type(value) in (list, tuple) else value


def _distinct(built: Any, items: list[Any]) -> Any:
    if len(built) != len(items):
        raise Error("cannot load keys that are equal without their classes; import the classes first")
    return built


def mapping(keys: Iterable[Any], items: list[Any]) -> dict[Any, Any]:
    return _distinct(dict(zip(keys, items, strict=True)), items)  # type: ignore[no-any-return]


def sparse(indices: torch.Tensor, numbers: torch.Tensor, shape: torch.Size, coalesced: bool) -> torch.Tensor:
    if indices.dtype != torch.int64:
        raise ValueError(f"its indices are {indices.dtype}")
    # With check_invariants=True in place of this, PyTorch checks them but warns that it does not.
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(indices, numbers, shape, is_coalesced=coalesced)


_MAKERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "size": lambda *items: torch.Size(items),
    "int": lambda digits: int(digits, 16),
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "complex": complex,
    "bytes": base64.b64decode,
    "scalar": lambda descr, bits: np.ndarray((), arrays.dtype_of(descr), bytearray.fromhex(bits))[()],
    "sparse": sparse,
}


def maker(tag: str, where: str) -> Callable[..., Any]:
    """What builds a plain value from its parts."""
    if tag not in _MAKERS:
        raise Unreadable(f"cannot read {where}: the kind of value {tag[:60]!r} is unknown; upgrade tidemill")
    return _MAKERS[tag]
