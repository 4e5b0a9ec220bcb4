"""Sorts a state's tensors into weights, moments, gradients and the rest.

What saved a tensor decides (a module, an optimizer, `Gradients`). In plain dicts, the keys above it do.
"""

import re
from typing import TypeGuard

from tidemill._state import tree
from tidemill._state.tree import Dict, Node, Object, Stored

COMPONENTS = ("weights", "moments", "gradients", "other")

_OBJECTS = {"Gradients": "gradients", "RngState": "other"}
_ENGINE_KEYS = {"version", "config", "generation_config", "model", "optimizer"}
_KEYS = {
    "gradients": re.compile(r"grads?|gradients?"),
    "moments": re.compile(r"opt|optim|optimi[sz]ers?|(max_)?exp_avg(_sq)?|momentum(_buffer)?|moments"),
    "weights": re.compile(r"model|module|state_dict|ema|weights?|bias|params|parameters"),
}


def is_engine(node: Node) -> bool:
    return tree.children(node).keys() >= _ENGINE_KEYS


def is_tensor_or_array(node: Node) -> TypeGuard[Stored]:
    return isinstance(node, Stored) and node.tag != "blob"


def classify(node: Node) -> dict[str, str]:
    """The component of each stored name. Of tied tensors, the first decides."""
    found: dict[str, str] = {}
    for (component, _), each in tree.walk(node, ("other", False), of_child):
        if is_tensor_or_array(each):
            found.setdefault(
                each.name, "weights" if (each.tag, component) == ("parameter", "other") else component
            )
    return found


def _of_key(key: str, outer: str) -> str:
    words = re.split(r"[./]", key.lower())
    for component, pattern in _KEYS.items():
        # Moments and gradients are listed under their parameters' names, which say "weight".
        if component == outer or any(pattern.fullmatch(word) for word in words):
            return component
    return outer


def of_child(context: tuple[str, bool], parent: Node, key: Node) -> tuple[str, bool]:
    """The context is a component, and whether it is certain."""
    component, certain = context
    match parent:
        case Object("optimizer") | Dict(_, {"param_groups": _}):
            return "moments", True
        case Object(kind=kind) if kind in _OBJECTS:
            return _OBJECTS[kind], True
        case Dict() if parent.versions is not None:
            return "weights", True
    return context if certain or not isinstance(key, str) else (_of_key(key, component), False)
