"""What `keep_weights` drops from a checkpoint, and what is left of its tree."""

from collections import defaultdict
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
    names = defaultdict[tuple[str, bool], set[str]](set)
    for context, node in tree.walk(tree.parse(metadata, "a checkpoint"), ("other", False), _below):
        if isinstance(node, Stored):
            names[("weights", True) if node.tag == "parameter" else context].add(node.name)
    # A key such as `opt` is believed only if there are weights elsewhere, and no surer optimizer.
    has_weights = names["weights", True] or names["weights", False]
    chosen = {(each, not has_weights or bool(names[each, True])) for each in _DROPPED}
    dropped = {name for context in chosen for name in names[context]}
    return sorted(dropped.difference(*(each for context, each in names.items() if context not in chosen)))


def _below(context: tuple[str, bool], parent: Node, key: Node) -> tuple[str, bool]:
    if isinstance(parent, Dict) and is_engine(parent):
        return "moments" if key == "optimizer" else "weights", True
    if isinstance(parent, Dict) and "param_groups" in parent.items and context != ("moments", True):
        return ("moments", True) if key == "state" else context
    component, certain = of_child(context, parent, key)
    # A model's layer may be called `grad` or `momentum`.
    if not certain and component in _DROPPED and (context[0] == "weights" or "." in str(key)):
        return context
    # Some optimizers hold their parameters, under `params`.
    return ("weights", False) if not certain and key in ("params", "parameters") else (component, certain)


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
