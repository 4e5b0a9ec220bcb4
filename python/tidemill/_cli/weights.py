"""Finds the weights in a saved state."""

import warnings
from typing import NamedTuple

from tidemill import _core
from tidemill._archive.safetensors_format import byte_size
from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.components import classify, is_engine, is_tensor_or_array
from tidemill._state.reader import read_tree
from tidemill._state.tree import Dict, Node, Object, Typed, Value

Keys = tuple[str, ...]

_MODEL_KEYS = ("model", "state_dict", "model_state_dict")


class Weight(NamedTuple):
    rank: int
    stored_name: str
    dtype: str
    shape: list[int]


def _parts(root: Node) -> dict[Keys, Node]:
    """Every node by its keys, parents first."""
    found: dict[Keys, Node] = {}
    for keys, node in tree.paths(root):
        found.setdefault(tuple(map(str, keys)), node)
    return found


def _models(parts: dict[Keys, Node]) -> list[Keys]:
    """The parts that surely are models, or else those that could be."""
    components = classify(parts[()])
    sure, possible, passed = [], [], None
    for keys, node in parts.items():
        if passed is not None and keys[: len(passed)] == passed:
            continue
        below, inner = tree.children(node), tree.unwrap(node)
        is_module = isinstance(inner, Dict) and inner.versions is not None
        if is_engine(node) or (below and (is_module or (keys and keys[-1] in _MODEL_KEYS))):
            passed = keys
            if any(is_tensor_or_array(child) for _, child in tree.paths(node)):
                sure.append(keys)
        elif isinstance(node, Object) and node.kind == "RngState":
            passed = keys
        else:
            direct = {components[child.name] for child in below.values() if is_tensor_or_array(child)}
            if direct & {"weights", "other"} or (is_tensor_or_array(node) and not keys):
                possible.append(keys)
    return sure or possible


def is_trainers(root: Node) -> bool:
    """Whether TidemillTrainer saved rank 0's tree. A user's loop may have these keys, but not this text."""
    parts = tree.children(root)
    text = parts.get("trainer_state")
    return isinstance(text, str) and '"stateful_callbacks"' in text and "model" in parts


def choose(root: Node, key: str | None, where: str) -> tuple[Keys, Node]:
    """The part named by `key`, or else the only model, with the keys that lead to it."""
    parts = _parts(root)
    models = _models(parts)
    chosen = models if key is None else [keys for keys in parts if "/".join(keys) == key.strip("/")][:1]
    if len(chosen) == 1:
        return chosen[0], parts[chosen[0]]
    names = ["/".join(keys) or "/" for keys in models] or list(map(str, tree.children(root)))
    problem = (
        f"has no part {key!r}" if key is not None else "holds several models" if models else "holds no model"
    )
    raise Error(f"{where} {problem}; choose with --key, from: {', '.join(names[:20]) or 'nothing'}")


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
        for name, stored_name in _tensors(read_tree(reader, rank), keys).items():
            if stored_name not in stored:
                raise Error(f"{reader.path} holds no tensor {stored_name}; give the checkpoint's folder")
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


def _tensors(state: Node, root: Keys) -> dict[str, str]:
    found: dict[str, str] = {}
    for path, node in tree.paths(state):
        if (keys := tuple(map(str, path)))[: len(root)] != root:
            continue
        name = tree.uncompiled(".".join(keys[len(root) :] or root)) or "tensor"
        if is_tensor_or_array(node) and found.setdefault(name, node.name) != node.name:
            raise Error(f"cannot export {name}: two tensors would have that name; choose one with --key")
        if isinstance(node, Value) and node.tag == "sparse":
            raise Error(f"cannot export {name}: safetensors holds no sparse tensors")
        if isinstance(node, Typed) and node.tag == "wrapper":
            raise Error(
                f"cannot export {name}: safetensors holds no tensor subclasses, such as quantised weights; "
                "restore the model, and export it with the library that made them"
            )
    return found
