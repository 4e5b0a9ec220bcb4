"""What any checkpoint holds, under the flat names that DCP gives the same state."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from tidemill import _core, _tensors
from tidemill._core import Error
from tidemill._state import parameter_names, thinning, tree
from tidemill._state.reader import read_tree
from tidemill._state.tree import Dict, Node, Object, Stored, Typed, Value, children
from tidemill.integrations._dcp_tree import ORIGIN, Path

# DCP looks into these as into a plain dict or list, and keeps any other typed value whole.
_CONTAINERS = ("defaultdict", "subclass", "omegaconf")
# Every rank stores its optimizer's count of steps for itself, but they all count alike.
_STEP_COUNT = re.compile(r"(.*\.)?state\..+\.step")


@dataclass(slots=True)
class Entry:
    path: Path
    node: Node
    rank: int
    # A group's "params" as get_state_dict lists them. They have the same flat name as the positions have.
    as_names: list[str] | None = None


class _Listed(dict[str, Any]):
    """Answers to second names too, but does not list them, or a state rebuilt from it would hold both."""

    second: dict[str, Any]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.second

    def __missing__(self, name: str) -> Any:
        return self.second[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Contents:
    """The names of all ranks, as DCP has them. Where several ranks saved a name, `rank`'s value counts."""

    @tree.collector_paused()
    def __init__(self, reader: _core.Reader, rank: int) -> None:
        self._path = reader.path
        self._first: dict[str, Entry] = {}
        self._second: dict[str, Entry] = {}
        self._tensors: dict[int, dict[str, tuple[str, list[int]]]] = {}
        self._dropped: dict[int, set[str]] = {}
        self._in_file: dict[int, set[str]] = {}
        self.per_rank: set[str] = set()  # Names whose value depends, or may depend, on the rank.
        root = read_tree(reader)
        self.is_dcps = isinstance(root, Object) and root.kind == ORIGIN
        if self.is_dcps:
            leaves = ((path, node) for path, node in tree.paths(root) if isinstance(node, Stored))
            self._first = {node.name: Entry(path, node, 0) for path, node in leaves}
        else:
            for each in (rank, *range(rank), *range(rank + 1, reader.ranks)):
                self._add_rank(reader, each, read_tree(reader, each) if each else root)
        for each in {entry.rank for entry in (*self._first.values(), *self._second.values())}:
            self._tensors[each] = {name: (dtype, shape) for name, dtype, shape in reader.tensors(each)}
            self._dropped[each] = set(reader.dropped(each))

    def _add_rank(self, reader: _core.Reader, rank: int, root: Node) -> None:
        if "pytorch-lightning_version" in children(root):
            root = tree.read_marks(root, self._path)
        if not isinstance(_opened(root), Dict):
            raise Error(f"DCP loads only a dict, and {self._path} holds something else; use tidemill.load")
        self._in_file[rank] = {name for name, *_ in reader.entries(rank)} if reader.ranks > 1 else set()
        seen = set()
        for path, node in _flat(root, ()):
            if (name := _flat_name(path)) in seen:
                raise Error(f"two values in {self._path} would both be {name} to DCP; use tidemill.load")
            seen.add(name)
            self._add(self._first, Entry(path, node, rank))
        for entry in self._by_name(root, rank):
            self._add(self._second, entry)

    def _add(self, entries: dict[str, Entry], new: Entry) -> None:
        old = entries.setdefault(name := _flat_name(new.path), new)
        if old.rank == new.rank or name in self.per_rank:
            return
        copied = any(
            each.tag != "sharded" and all(each.name in self._in_file[one.rank] for one in (old, new))
            for each in _stored(new.node)
        )
        if repr(old.node) != repr(new.node) or (copied and not _STEP_COUNT.fullmatch(name)):
            self.per_rank.add(name)

    def _by_name(self, root: Node, rank: int) -> Iterator[Entry]:
        """Modules and optimizers as get_state_dict names their parts."""
        modules, optimizers = [], []
        for keys, node in tree.paths(root):
            if isinstance(node, Dict) and node.versions is not None:
                modules.append((keys, node))
            elif isinstance(node, Dict | Object) and children(node).keys() >= {"state", "param_groups"}:
                optimizers.append((keys, node))
        known: dict[str | None, str] = {}
        for keys, module in modules:
            for key, child in module.items.items():
                if (name := tree.bare(str(key))) != key:
                    yield from (Entry(*each, rank) for each in _flat(child, (*keys, name)))
                known |= {each.name: name for each in _stored(child) if each.name not in known}
        for keys, optimizer in optimizers:
            names = [known.get(each) for each in getattr(optimizer, "names", ())]
            for index, group in children(children(optimizer)["param_groups"]).items():
                settings = children(group)
                positions = list(children(settings.get("params")).values())
                own = list(children(settings.get("param_names")).values())
                named = parameter_names.of_group(positions, own, names)
                if named is None:
                    continue
                listing = self._first.get(_flat_name((*keys, "param_groups", index, "params")))
                if listing and listing.rank == rank:
                    listing.as_names = named
                states = children(children(optimizer)["state"])
                for position, name in zip(positions, named, strict=True):
                    if position in states:
                        below = _flat(states[position], (*keys, "state", name))
                        yield from (Entry(*each, rank) for each in below)
                    for key in settings.keys() - {"params"}:  # With flatten_optimizer_state_dict=True.
                        yield Entry((*keys, "param_groups", name, str(key)), settings[key], rank)

    def entry(self, name: str) -> Entry | None:
        return self._first.get(name) or self._second.get(name)

    def refuse_if_thinned(self, name: str, entry: Entry) -> None:
        if any(each.name in self._dropped[entry.rank] for each in _stored(entry.node)):
            raise Error(
                f"cannot load {name}: {thinning.why_missing(self._path)}. Load the model alone, or take a "
                "checkpoint that is whole; `tidemill inspect` lists them"
            )

    def described(self, entry: Entry) -> TensorStorageMetadata | BytesStorageMetadata:
        """Each tensor shows as one chunk: the core finds the shards that a read needs."""
        if not tree.is_tensor(node := entry.node):
            return BytesStorageMetadata()
        if node.name not in self._tensors[entry.rank]:
            raise Error(f"{self._path} holds no tensor {node.name}; give the checkpoint's folder")
        dtype, shape = self._tensors[entry.rank][node.name]
        whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
        return TensorStorageMetadata(TensorProperties(_tensors.torch_dtype(dtype)), whole.sizes, [whole])

    def metadata(self) -> Metadata:
        items = _Listed({name: self.described(entry) for name, entry in self._first.items()})
        items.second = {name: self.described(entry) for name, entry in self._second.items()}
        return Metadata(items, planner_data={name: entry.path for name, entry in self._first.items()})


def _flat_name(path: Path) -> str:
    return ".".join(map(str, path))


def _stored(node: Node) -> list[Stored]:
    if isinstance(node, Stored):
        return [node]
    return [each for _, each in tree.walk(node, None, lambda *_: None) if isinstance(each, Stored)]


def _opened(node: Node) -> Node:
    """An object's state, or the plain container behind one of another class."""
    if isinstance(node, Object):
        return _opened(node.state)
    if isinstance(node, Typed) and node.tag in _CONTAINERS and isinstance(node.content, Dict):
        return node.content
    return node


def _is_entered(node: Node) -> bool:
    """DCP enters every mapping, and a list that holds a tensor or a mapping. A tuple stays whole."""
    if isinstance(node := _opened(node), Value) and node.tag == "list":
        return any(tree.is_tensor(each) or _is_entered(each) for each in node.parts)
    return isinstance(node, Dict)


def _flat(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    if not _is_entered(node := _opened(node)):
        yield path, node
        return
    for key, child in children(node).items():
        yield from _flat(child, (*path, _key_text(key) if isinstance(node, Dict) else key))


def _key_text(key: Node) -> str:
    if isinstance(key, Value) and key.tag == "tuple":
        return str(tuple(key.parts))
    if isinstance(key, Typed) and key.tag == "enum":
        *_, kind, member = children(key.details).values()
        return f"{str(kind).rpartition('.')[2]}.{member}"
    return str(tree.plain_key(key))
