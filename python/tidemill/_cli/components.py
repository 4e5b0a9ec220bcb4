"""Sorts a state's tensors into weights, moments, gradients and the rest.

What saved a tensor decides (a module, an optimizer, `Gradients`). In plain dicts, the keys above it do.
"""

import re
from collections.abc import Iterator

from tidemill._state import tree
from tidemill._state.tree import Node

COMPONENTS = ("weights", "moments", "gradients", "other")

_OBJECTS = {"Gradients": "gradients", "RngState": "other"}
_KEYS = {
    "gradients": re.compile(r"grads?|gradients?"),
    "moments": re.compile(r"opt|optim|optimi[sz]ers?|(max_)?exp_avg(_sq)?|momentum(_buffer)?|moments"),
    "weights": re.compile(r"model|module|state_dict|ema|weights?|bias|params|parameters"),
}


def classify(node: Node) -> dict[str, str]:
    """The component of each stored name. Of tied tensors, the first decides."""
    found: dict[str, str] = {}
    for name, component in _walk(node, "other", certain=False):
        found.setdefault(name, component)
    return found


def _of_key(key: str, outer: str) -> str:
    words = re.split(r"[./]", key.lower())
    for component, pattern in _KEYS.items():
        # Moments and gradients are listed under their parameters' names, which say "weight".
        if component == outer or any(pattern.fullmatch(word) for word in words):
            return component
    return outer


def _walk(node: Node, component: str, *, certain: bool) -> Iterator[tuple[str, str]]:
    tag = tree.tag(node)
    if tag in tree.DENSE_TENSORS or tag == "array":
        yield node[1], "weights" if tag == "parameter" and component == "other" else component
    elif tag == "optimizer":
        yield from _walk(node[1], "moments", certain=True)
    elif tag == "versioned":
        yield from _walk(node[1], "weights", certain=True)
    elif tag == "object":
        known = _OBJECTS.get(node[2])
        yield from _walk(node[1], known or component, certain=certain or bool(known))
    elif tag in tree.MAPPINGS:
        if "param_groups" in node[1::2]:
            component, certain = "moments", True
        for key, child in tree.pairs(node):
            by_key = not certain and isinstance(key, str)
            yield from _walk(child, _of_key(key, component) if by_key else component, certain=certain)
    elif tag in tree.SEQUENCES or tag == "sparse":
        for child in node[1:3] if tag == "sparse" else node[1:]:
            yield from _walk(child, component, certain=certain)
