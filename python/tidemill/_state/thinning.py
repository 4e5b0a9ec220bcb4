"""What `keep_weights` drops from a checkpoint, and what is left of its tree."""

from collections.abc import Collection

from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.components import is_engine, of_child
from tidemill._state.tree import Dict, Node, Object, Stored, Typed, Value

_DROPPED = ("moments", "gradients")


def droppable(metadata: str) -> list[str]:
    """The stored names of optimizer state and gradients. Whatever may be part of a model stays."""
    if not metadata:
        return []
    dropped, kept = set[str](), set[str]()
    for (component, _), node in tree.walk(tree.parse(metadata, "a checkpoint"), ("other", False), _below):
        if isinstance(node, Stored):
            (dropped if component in _DROPPED and node.tag != "parameter" else kept).add(node.name)
    return sorted(dropped - kept)


def _below(context: tuple[str, bool], parent: Node, key: Node) -> tuple[str, bool]:
    if isinstance(parent, Dict) and is_engine(parent):
        return "moments" if key == "optimizer" else "weights", True
    component, certain = of_child(context, parent, key)
    # A model's layer may be called `grad` or `momentum`. A whole Engine is often saved as `model`.
    if not certain and component in _DROPPED and (context[0] == "weights" or "." in str(key)):
        return context
    return component, certain


def why_missing(path: str) -> str:
    return f"keep_weights has thinned {path} to its weights, so it holds no optimizer state and no gradients"


def refuse(name: str, path: str) -> Error:
    return Error(
        f"cannot read {name}: {why_missing(path)}. Restore the model alone, with partial=True, or take a "
        "checkpoint that is whole; `tidemill inspect` lists them"
    )


def without(node: Node, dropped: Collection[str], left_out: list[str], path: str = "") -> Node:
    """The tree without its parts whose tensors have all been dropped. In a sequence they become None."""

    def is_gone(child: Node, key: object) -> bool:
        names = [each.name for _, each in tree.paths(child) if isinstance(each, Stored)]
        if gone := bool(names) and all(name in dropped for name in names):
            left_out.append(f"{path}{key}")
        return gone

    match node:
        case Object():
            return Object(
                node.tag, without(node.state, dropped, left_out, path), node.kind, node.shapes, node.names
            )
        case Typed():
            return Typed(node.tag, without(node.content, dropped, left_out, path), node.details)
        case Dict():
            items = {
                key: without(child, dropped, left_out, f"{path}{tree.plain_key(key)}/")
                for key, child in node.items.items()
                if not is_gone(child, tree.plain_key(key))
            }
            return Dict(node.tag, items, node.versions)
        case Value() if node.tag in tree.SEQUENCES:
            parts = [
                None if is_gone(child, index) else without(child, dropped, left_out, f"{path}{index}/")
                for index, child in enumerate(node.parts)
            ]
            return Value(node.tag, parts)
    return node
