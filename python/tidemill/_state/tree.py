"""The structure of a saved state, parsed from its JSON (see docs/format.md), and the one walk over it."""

import gc
import json
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeGuard, TypeVar

from tidemill._core import Error

C = TypeVar("C")
Part: TypeAlias = Hashable | tuple[Hashable, ...]
Node: TypeAlias = "bool | int | float | str | Stored | Dict | Value | Object | None"

MAX_DEPTH = 100
MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
SEQUENCES = ("list", "tuple", "size")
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
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def bare(name: str) -> str:
    """A parameter's name without the prefixes of DDP and torch.compile."""
    return re.sub(r"^(module\.|_orig_mod\.)+", "", name)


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
        if not isinstance(raw, list | dict):
            return raw  # type: ignore[no-any-return]
        if depth > 2 * MAX_DEPTH:  # Wrappers add levels that a save does not count.
            raise Error(f"cannot read {where}: its state is nested over {MAX_DEPTH} deep")
        match raw:
            case ["tensor" | "parameter" | "sharded" as tag, str(name), bool(requires_grad)]:
                return Stored(tag, name, requires_grad)
            case ["dict" | "ordered" | "counter" as tag, *rest] if len(rest) % 2 == 0:
                items = [typed(each, depth + 1) for each in rest]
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
            case [str(tag), *_] if tag not in _STRUCTURED:
                pass
            case [str(), *_] | dict():
                raise Error(f"cannot read {where}: its state is malformed at {str(raw)[:60]}")
            case _:  # A bare list, as a newer tag may hold.
                raw = ["", *raw]
        return Value(raw[0], [typed(each, depth + 1) for each in raw[1:]])

    return typed(read_json(text, where), 0)


def is_tensor(node: Node) -> TypeGuard[Stored]:
    return isinstance(node, Stored) and node.tag in _TENSORS


def unwrap(node: Node) -> Node:
    return unwrap(node.state) if isinstance(node, Object) else node


def children(node: Node) -> dict[Any, Node]:
    """What a dict, a sequence or an object's state holds, by key or position."""
    node = unwrap(node)
    if isinstance(node, Value) and node.tag in SEQUENCES:
        return dict(enumerate(node.parts))
    return node.items if isinstance(node, Dict) else {}


def walk(node: Node, context: C, below: Callable[[C, Node, Node], C]) -> Iterator[tuple[C, Node]]:
    """Each node, parents first, with a context: `below(the parent's context, the parent, the key)`."""
    yield context, node
    if isinstance(node, Object):
        yield from walk(node.state, below(context, node, None), below)
    elif isinstance(node, Dict | Value):
        for key, child in node.items.items() if isinstance(node, Dict) else enumerate(node.parts):
            yield from walk(child, below(context, node, key), below)


def paths(node: Node) -> Iterator[tuple[tuple[Any, ...], Node]]:
    """Each node with the keys that lead to it. An object and its state have the same."""
    root: tuple[Any, ...] = ()
    return walk(node, root, lambda keys, parent, key: keys if isinstance(parent, Object) else (*keys, key))


def select(node: Node, parts: Iterable[Part], where: str) -> Node:
    """The tree cut down to the given keys. A tuple is a path of keys."""
    wanted: list[Any] = [part if isinstance(part, tuple) else (part,) for part in parts]
    if () in wanted:
        return node
    if not isinstance(node := unwrap(node), Dict):
        raise Mismatch(f"cannot load a part of {where}: it is not a dict")
    chosen = Dict(node.tag, {})
    for key in dict.fromkeys(path[0] for path in wanted):
        if key not in node.items:
            raise Mismatch(f"{where} has no part {key!r}; it has {', '.join(map(repr, [*node.items][:20]))}")
        rest = [path[1:] for path in wanted if path[0] == key]
        chosen.items[key] = select(node.items[key], rest, f"{where}: {key}")
    return chosen
