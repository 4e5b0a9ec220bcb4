"""OmegaConf's containers in a pickle, such as Hydra's hyperparameters. OmegaConf itself is not called."""

import re
import warnings
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from tidemill._convert import deferred
from tidemill._convert.unpickling import Internal, Record, check_size
from tidemill._state.configs import FLAGS
from tidemill._state.flatten import join

# Lightning's note of the class of its hyperparameters. It loads without it.
_TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")
_REFERENCE = re.compile(r"\$\{(\.{0,20})([\w-]+(?:\.[\w-]+)*)\}")


class Config(SimpleNamespace):
    """Stands for a container, with its plain `content` and its `flags`, until tidemill's writer stores it."""


class _Node(Record):
    """One value."""


class _Container(_Node):
    pass


class _Tuple(_Container):
    pass


_VALUES = ("Any", "Boolean", "Bytes", "Float", "Integer", "None", "Path", "String")
ALLOWED = {
    "omegaconf.dictconfig.DictConfig": _Container,
    "omegaconf.listconfig.ListConfig": _Container,
    "omegaconf.tupleconfig.TupleConfig": _Tuple,
    "omegaconf.base.ContainerMetadata": Record,
    "omegaconf.base.Metadata": Record,
    **{f"omegaconf.nodes.{name}Node": _Node for name in _VALUES},
    # The metadata's annotations.
    **{f"typing.{name}": Internal() for name in ("Any", "Dict", "List", "Tuple")},
    **dict.fromkeys(("builtins.tuple", "builtins.Ellipsis"), Internal()),
    "_operator.getitem": Record,
}


def replaced(state: Any, *, keep: bool) -> Any:
    """With `keep`, each container becomes a Config, and otherwise a plain dict or list."""
    for key in _TYPE_KEYS if isinstance(state, dict) else ():
        if state.get(key) is _Container:
            del state[key]
    state = (replacing := _Replacing(keep)).value(state, "", 0)
    if replacing.plain:
        warnings.warn(
            f"convert imports no classes, so plain values take the place of OmegaConf's in "
            f"{deferred.some(replacing.plain)}",
            stacklevel=1,
        )
    if replacing.unresolved:
        warnings.warn(
            f"the interpolations in {deferred.some(replacing.unresolved)} stay as written, without the rest "
            "of their config; give those values yourself",
            stacklevel=1,
        )
    return state


class _Replacing:
    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self._done: dict[int, tuple[Any, Any]] = {}  # It keeps each original, so that no id is used again.
        self._contents: dict[tuple[_Node, bool], Any] = {}
        self.plain: list[str] = []
        self.unresolved: list[str] = []

    def value(self, value: Any, path: str, depth: int) -> Any:
        if not isinstance(value, _Container | dict | list | tuple | Namespace | SimpleNamespace):
            return value
        if id(value) not in self._done:
            check_size(0, depth)
            self._done[id(value)] = value, self._replace(value, path[:200], depth + 1)
        return self._done[id(value)][1]

    def _replace(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, _Container):
            above = _lineage(value)
            # As in a save, interpolations stay as written in a whole config, where they still work.
            content = self._content(value, path, depth, resolve=len(above) > 1 or not self._keep)
            if not self._keep:
                self.plain.append(path)
                return content
            given = (each.state["_metadata"].state["flags"] or {} for each in reversed(above))
            flags = {name: each[name] for each in given for name in FLAGS if each.get(name) is not None}
            return Config(content=content, flags=flags)
        if isinstance(value, tuple):
            return tuple(self.value(each, path, depth) for each in value) if type(value) is tuple else value
        held: Any = value if isinstance(value, dict | list) else vars(value)
        for key in list(held) if isinstance(held, dict) else range(len(held)):
            held[key] = self.value(held[key], join(path, key) if type(key) in (str, int) else path, depth)
        return value

    def _content(self, node: _Node, path: str, depth: int, *, resolve: bool) -> Any:
        if (node, resolve) in self._contents:
            return self._contents[node, resolve]
        check_size(0, depth)

        def below(child: _Node, key: object = None) -> Any:
            inner = join(path, key)[:200] if type(key) in (str, int) else path
            return self._content(child, inner, depth + 1, resolve=resolve)

        held = node.state["_content" if isinstance(node, _Container) else "_val"]
        if isinstance(node, _Container) and isinstance(held, dict):
            held = {key: below(child, key) for key, child in held.items()}
        elif isinstance(node, _Container) and isinstance(held, list | tuple):
            held = (tuple if isinstance(node, _Tuple) else list)(map(below, held))
        elif resolve and isinstance(held, str) and "${" in held:
            if target := _referred(node, held):
                held = below(target)
            else:
                self.unresolved.append(path)
        return self._contents.setdefault((node, resolve), held)


def _lineage(node: _Node) -> list[_Node]:
    """The node, and then each container above it."""
    found = [node]
    while (parent := found[-1].state["_parent"]) is not None:
        check_size(0, len(found))
        found.append(parent)
    return found


def _referred(node: _Node, text: str) -> _Node | None:
    """For one reference to another key. Any other interpolation may call a resolver, which is code."""
    above = _lineage(node)
    if not (match := _REFERENCE.fullmatch(text)) or len(match[1]) >= len(above):
        return None
    found: Any = above[len(match[1]) or -1]
    for key in match[2].split("."):
        held = found.state.get("_content") if found else None
        found = held.get(key) if isinstance(held, dict) else None
    return found if isinstance(found, _Node) else None
