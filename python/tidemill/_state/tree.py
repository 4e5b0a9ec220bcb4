"""The structure of a saved state, parsed from its JSON (see docs/format.md), and the one walk over it."""

import gc
import json
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any, TypeAlias, TypeGuard, TypeVar

from tidemill._core import Error

C = TypeVar("C")
Part: TypeAlias = Hashable | tuple[Hashable, ...]
Node: TypeAlias = "bool | int | float | str | Stored | Dict | Value | Typed | Object | None"

MAX_DEPTH = 100
MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
SEQUENCES = ("list", "tuple", "size")
SCALARS = frozenset({type(None), bool, int, float, str})
# Version 1 of the Lightning plugin stored a typed value as the dict {MARK: tag, "value": part}.
MARK = "__tidemill__"
# The part of a typed value is its content, or with these tags a list of its details and its content.
DETAILED = frozenset(
    {"dataclass", "defaultdict", "deque", "enum", "namedtuple", "omegaconf", "record", "subclass", "wrapper"}
)
TYPED = DETAILED | {
    *(
        "attributes",
        "bytearray",
        "class",
        "frozenset",
        "namespace",
        "pairs",
        "range",
        "set",
        "slice",
        "unsaved",
    ),
    *("date", "datetime", "time", "timedelta", "decimal", "fraction", "uuid"),
    *("path", "posix_path", "windows_path", "device", "dtype", "layout", "memory_format", "numpy_dtype"),
    *("annealing", "numpy_legacy_random", "numpy_random", "python_random", "torch_random"),
}
_NESTED = (list, dict)
_TENSORS = ("tensor", "parameter", "sharded")
_STRUCTURED = {*MAPPINGS, *_TENSORS, "versioned", "blob", "array", "object", "optimizer", "sparse"}


class Mismatch(Error):
    """The checkpoint is fine, but is not what the caller asked for."""


@dataclass(slots=True, eq=False)
class Stored:
    """A leaf whose bytes are a tensor of the file. Only a numpy array has `descr` and `shape`."""

    tag: str  # "tensor", "parameter", "sharded", "array" or "blob".
    name: str
    requires_grad: bool = False
    descr: Node = None
    shape: list[int] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Dict:
    tag: str
    items: dict[Node, Node]
    versions: Node = None  # Of a module's submodules.


@dataclass(slots=True, eq=False)
class Value:
    """A sequence, a sparse tensor or a plain value, which `values.maker` builds from its parts."""

    tag: str
    parts: list[Node]

    def __repr__(self) -> str:
        return repr([self.tag, *self.parts])


@dataclass(slots=True, eq=False)
class Typed:
    """A set, an enum's member, a dataclass or the like, which `values.make` builds around a plainer value."""

    tag: str
    content: Node
    details: Node = None


@dataclass(slots=True, eq=False)
class Object:
    """What `state_dict()` gave. Only an optimizer has its parameters' shapes and stored names."""

    tag: str
    state: Node
    kind: str
    shapes: list[list[int]] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes an object for each node and no garbage, which collections would scan over and over."""
    if was_on := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def uncompiled(name: str) -> str:
    """A parameter's name as it was before the model, or any layer of it, went through torch.compile."""
    return re.sub(r"(?<![^.])_orig_mod\.", "", name)


def bare(name: str) -> str:
    """A parameter's name without the prefixes of DDP and torch.compile."""
    return re.sub(r"^(module\.)+", "", uncompiled(name))


def is_archive(text: str) -> bool:
    """Whether the metadata lists files that `tidemill pack` stored, and so is no state."""
    return text.startswith('["archive",')


def read_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Error(f"cannot read {where}: its state is not JSON nested at most {MAX_DEPTH} deep") from None


@collector_paused()
def parse(text: str, where: str) -> Node:
    """An unknown tag is refused only when its value is built, so that the other parts can be read."""

    def typed(raw: Any, depth: int) -> Node:
        if type(raw) not in _NESTED:
            return raw  # type: ignore[no-any-return]
        if depth > 2 * MAX_DEPTH:  # Wrappers add levels that a save does not count.
            raise Error(f"cannot read {where}: its state is nested over {MAX_DEPTH} deep")
        match raw:
            case ["tensor" | "parameter" | "sharded" as tag, str(name), bool(requires_grad)]:
                return Stored(tag, name, requires_grad)
            case ["dict" | "ordered" | "counter" as tag, *rest] if len(rest) % 2 == 0:
                items = [typed(each, depth + 1) if type(each) in _NESTED else each for each in rest]
                return Dict(tag, dict(zip(items[::2], items[1::2], strict=True)))
            case ["versioned", state, versions] if isinstance(inner := typed(state, depth + 1), Dict):
                return Dict(inner.tag, inner.items, typed(versions, depth + 1))
            case ["blob", str(name)]:
                return Stored("blob", name)
            case ["array", str(name), descr, list(shape)]:
                return Stored("array", name, False, typed(descr, depth + 1), shape)
            case ["object", state, str(kind)]:
                return Object("object", typed(state, depth + 1), kind)
            case ["optimizer", state, str(kind), list(shapes), list(names)]:
                return Object("optimizer", typed(state, depth + 1), kind, shapes, names)
            case ["sparse", indices, values, list(shape), coalesced]:
                raw = ["sparse", indices, values, ["size", *shape], coalesced]
            case [str(tag), part] if tag in TYPED:
                return _typed_node(tag, typed(part, depth + 1), where)
            case [str(tag), *_] if tag not in _STRUCTURED:
                pass
            case [str(), *_] | dict():
                raise Error(f"cannot read {where}: its state is malformed at {str(raw)[:60]}")
            case _:  # A bare list, as a newer tag may hold.
                raw = ["", *raw]
        return Value(raw[0], [typed(each, depth + 1) if type(each) in _NESTED else each for each in raw[1:]])

    return typed(read_json(text, where), 0)


def _typed_node(tag: Node, part: Node, where: str) -> Node:
    if not isinstance(tag, str) or tag not in TYPED:
        return Value(str(tag), [part])
    if tag not in DETAILED:
        return Typed(tag, part)
    if not isinstance(part, Value) or len(part.parts) != 2:
        raise Error(f"cannot read {where}: its state is malformed at a {tag}")
    first, second = part.parts
    return Typed(tag, first, second) if tag == "deque" else Typed(tag, second, first)


def read_marks(node: Node, where: str) -> Node:
    """The tree with each dict that holds MARK as the typed value that it stands for."""
    if isinstance(node, Typed):
        return Typed(node.tag, read_marks(node.content, where), node.details)
    if isinstance(node, Value):
        return Value(node.tag, [read_marks(each, where) for each in node.parts])
    if not isinstance(node, Dict):
        return node
    items = {key: read_marks(each, where) for key, each in node.items.items()}
    if MARK in items:
        return _typed_node(items[MARK], items.get("value"), where)
    return Dict(node.tag, items, node.versions)


def is_tensor(node: Node) -> TypeGuard[Stored]:
    return isinstance(node, Stored) and node.tag in _TENSORS


def unwrap(node: Node) -> Node:
    if isinstance(node, Typed):
        return unwrap(node.content)
    return unwrap(node.state) if isinstance(node, Object) else node


def plain_key(key: Any) -> Any:
    """What a typed key, stored or live, goes by in a path: a member's value, or a path's text."""
    if isinstance(key, Typed):
        return key.content
    return key.value if isinstance(key, Enum) else str(key) if isinstance(key, PurePath) else key


def children(node: Node) -> dict[Any, Node]:
    """What a dict, a sequence or an object's state holds, by key or position."""
    node = unwrap(node)
    if isinstance(node, Value) and node.tag in SEQUENCES:
        return dict(enumerate(node.parts))
    return node.items if isinstance(node, Dict) else {}


def walk(node: Node, context: C, below: Callable[[C, Node, Node], C]) -> Iterator[tuple[C, Node]]:
    """Each node but the scalars, parents first, with the context `below(parent's context, parent, key)`."""
    yield context, node
    if isinstance(node, Object):
        yield from walk(node.state, below(context, node, None), below)
    elif isinstance(node, Typed):
        for child in (node.content, node.details):
            if type(child) not in SCALARS:
                yield from walk(child, below(context, node, None), below)
    elif isinstance(node, Dict | Value):
        for key, child in node.items.items() if isinstance(node, Dict) else enumerate(node.parts):
            if type(child) not in SCALARS:
                yield from walk(child, below(context, node, key), below)


def paths(node: Node) -> Iterator[tuple[tuple[Any, ...], Node]]:
    """Each node with the keys that lead to it. An object or a typed value has the same as what it holds."""

    def below(keys: tuple[Any, ...], parent: Node, key: Node) -> tuple[Any, ...]:
        return keys if isinstance(parent, Object | Typed) else (*keys, plain_key(key))

    return walk(node, (), below)


def holds(node: Node, *kinds: type) -> bool:
    """Whether the node, or one below it, is of one of these classes."""
    return any(isinstance(each, kinds) for _, each in walk(node, None, lambda *_: None))


def select(node: Node, parts: Iterable[Part], where: str) -> Node:
    """The tree cut down to the given keys. A tuple is a path of keys."""
    wanted: list[Any] = [part if isinstance(part, tuple) else (part,) for part in parts]
    if () in wanted:
        return node
    if not isinstance(node := unwrap(node), Dict):
        raise Mismatch(f"cannot load a part of {where}: it is not a dict")
    chosen = Dict(node.tag, {})
    by_plain_key = {plain_key(key): key for key in node.items if isinstance(key, Typed)}
    for given in dict.fromkeys(path[0] for path in wanted):
        key = given if given in node.items else by_plain_key.get(plain_key(given), given)
        if key not in node.items:
            keys = ", ".join(repr(plain_key(each)) for each in [*node.items][:20])
            raise Mismatch(f"{where} has no part {given!r}; it has {keys}")
        rest = [path[1:] for path in wanted if path[0] == given]
        chosen.items[key] = select(node.items[key], rest, f"{where}: {given}")
    return chosen
