"""Finds the weights in a saved state."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

from tidemill import _core
from tidemill._archive.safetensors_format import byte_size
from tidemill._cli.components import classify
from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.reader import read_tree
from tidemill._state.tree import Node

Keys = tuple[str, ...]

_TENSORS = (*tree.DENSE_TENSORS, "array")
_MODEL_KEYS = ("model", "state_dict", "model_state_dict")
_ENGINE_KEYS = {"version", "config", "generation_config", "model", "optimizer"}


class Weight(NamedTuple):
    rank: int
    stored_name: str
    dtype: str
    shape: list[int]


def children(node: Node) -> dict[str, Node]:
    node = tree.unwrap(node)
    if tree.tag(node) in tree.MAPPINGS:
        return {str(key): child for key, child in tree.pairs(node)}
    return (
        dict(zip(map(str, range(len(node))), node[1:], strict=False))
        if tree.tag(node) in tree.SEQUENCES
        else {}
    )


def is_engine(node: Node) -> bool:
    return children(node).keys() >= _ENGINE_KEYS


def _walk(node: Node, keys: Keys = ()) -> Iterator[tuple[Keys, Node]]:
    yield keys, node
    for key, child in children(node).items():
        yield from _walk(child, (*keys, key))


def _models(node: Node, components: dict[str, str], keys: Keys = ()) -> Iterator[tuple[Keys, bool]]:
    """Each part that could be a model, and whether it surely is one."""
    tag, below = tree.tag(node), children(node)
    is_module = "versioned" in (tag, tag == "object" and tree.tag(node[1]))
    if is_engine(node) or (below and (is_module or (keys and keys[-1] in _MODEL_KEYS))):
        if any(tree.tag(child) in _TENSORS for _, child in _walk(node)):
            yield keys, True
    elif not (tag == "object" and node[2] == "RngState"):
        direct = {components[child[1]] for child in below.values() if tree.tag(child) in _TENSORS}
        if direct & {"weights", "other"} or (tag in _TENSORS and not keys):
            yield keys, False
        for key, child in below.items():
            yield from _models(child, components, (*keys, key))


def choose(node: Node, key: str | None, where: str) -> Keys:
    """The keys that lead to the part named by `key`, or else to the only model."""
    found = list(_models(node, classify(node)))
    models = [keys for keys, known in found if known] or [keys for keys, _ in found]
    if key is not None:
        named = (keys for keys, _ in _walk(node) if "/".join(keys) == key.strip("/"))
        if (chosen := next(named, None)) is not None:
            return chosen
    elif len(models) == 1:
        return models[0]
    parts = ["/".join(keys) or "/" for keys in models] or list(children(node))
    problem = (
        f"has no part {key!r}" if key is not None else "holds several models" if models else "holds no model"
    )
    raise Error(f"{where} {problem}; choose with --key, from: {', '.join(parts[:20]) or 'nothing'}")


def part(node: Node, keys: Keys) -> Node:
    for key in keys:
        node = children(node).get(key)
    return node


def gather(reader: _core.Reader, keys: Keys, ranks: range) -> dict[str, Weight]:
    """The tensors below `keys`, named with dots as in a state_dict. A tied one has each of its names."""
    weights: dict[str, Weight] = {}
    whole_copies: set[str] = set()
    repeated: dict[str, None] = {}
    for rank in ranks:
        stored = {name: Weight(rank, name, dtype, shape) for name, dtype, shape in reader.tensors(rank)}
        whole = {
            name for name, dtype, shape, raw, _ in reader.entries(rank) if 0 < raw == byte_size(dtype, shape)
        }
        for name, stored_name in _tensors(part(read_tree(reader, rank), keys), keys).items():
            first = weights.setdefault(name, stored[stored_name])
            if first.stored_name != stored_name or (name in whole_copies and stored_name in whole):
                repeated[name] = None
            if stored_name in whole:
                whole_copies.add(name)
    if repeated:
        warnings.warn(
            f"several ranks saved their own {', '.join(list(repeated)[:3])}"
            f"{f' and {len(repeated) - 3} more' * (len(repeated) > 3)}; the lowest rank's are exported, "
            "and --rank picks another",
            stacklevel=1,
        )
    if not weights:
        raise Error(f"{reader.path} holds no tensors under {'/'.join(keys) or 'its root'}")
    return weights


def _tensors(node: Node, root: Keys) -> dict[str, str]:
    found: dict[str, str] = {}
    for keys, child in _walk(node):
        name = ".".join(keys or root) or "tensor"
        if tree.tag(child) in _TENSORS:
            if found.setdefault(name, child[1]) != child[1]:
                raise Error(f"cannot export {name}: two tensors would have that name; choose one with --key")
        elif tree.tag(child) == "sparse":
            raise Error(f"cannot export {name}: safetensors holds no sparse tensors")
    return found
