"""The structure of saved state: a JSON tree in the index, whose leaves name tensors. See docs/format.md.

A node is a JSON scalar that stands for itself, or a list that starts with a tag.
"""

import gc
import json
import re
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tidemill._core import Error

Node: TypeAlias = Any
Part: TypeAlias = Hashable | tuple[Hashable, ...]

MAX_DEPTH = 100

MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
SEQUENCES = ("list", "tuple", "size")
DENSE_TENSORS = ("tensor", "parameter", "sharded")
# These hold one node, at position 1, and say something about it after that.
WRAPPERS = ("object", "optimizer", "versioned")


class Mismatch(Error):
    """The checkpoint is fine, but is not what the caller asked for."""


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


def tag(node: Node) -> str | None:
    return node[0] if isinstance(node, list) else None


def unwrap(node: Node) -> Node:
    while tag(node) in WRAPPERS:
        node = node[1]
    return node


def pairs(node: Node) -> Iterator[tuple[Node, Node]]:
    return zip(node[1::2], node[2::2], strict=True)


def is_archive(text: str) -> bool:
    """Whether the metadata lists files that `tidemill pack` stored, and so is no state."""
    return text.startswith('["archive",')


def parse(text: str, where: str) -> Node:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Error(f"cannot read {where}: its state is not JSON nested at most {MAX_DEPTH} deep") from None


def select(node: Node, parts: Iterable[Part], where: str) -> Node:
    """The tree cut down to the given keys. A tuple is a path of keys."""
    paths = [part if isinstance(part, tuple) else (part,) for part in parts]
    if () in paths:
        return node
    node = unwrap(node)
    if tag(node) not in MAPPINGS:
        raise Mismatch(f"cannot load a part of {where}: it is not a dict")
    children = {key: child for key, child in pairs(node) if not isinstance(key, list)}
    chosen = [node[0]]
    for key in dict.fromkeys(path[0] for path in paths):
        if key not in children:
            raise Mismatch(f"{where} has no part {key!r}; it has {', '.join(map(repr, list(children)[:20]))}")
        chosen += [
            key,
            select(children[key], [path[1:] for path in paths if path[0] == key], f"{where}: {key}"),
        ]
    return chosen
