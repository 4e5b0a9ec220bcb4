"""Makes one tree of those that the ranks saved. Other formats have no place for a value of each rank."""

import hashlib
import math
import warnings
from collections import Counter
from typing import TypeAlias

import numpy as np

from tidemill import _core
from tidemill._convert import deferred
from tidemill._convert.deferred import Elements
from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.flatten import join
from tidemill._state.reader import read_tree
from tidemill._state.tree import Dict, Node, Object, Stored, Typed, Value

# The dtype and shape of each stored name.
Described: TypeAlias = dict[str, tuple[str, list[int]]]

_BATCH_BYTES = 32 << 20


def read(reader: _core.Reader, rank: int, wanted: Described) -> dict[str, Elements]:
    request, found = _core.RestoreRequest(), {}
    request.rank = rank
    for name, (dtype, shape) in wanted.items():
        found[name] = np.empty(shape, f"V{_core.element_size(dtype)}")
        request.add(name, found[name].ctypes.data, dtype, shape, (), -1, None)
    _core.restore(reader, request)
    return found


def merge(reader: _core.Reader, chosen: int | None) -> tuple[Node, dict[Stored, int]]:
    """The tree, and the rank of each leaf that is not the first or chosen rank's."""
    first = chosen or 0
    root = read_tree(reader, first)
    if reader.ranks == 1:
        return root, {}
    merging = _Merging(reader, first, unite=chosen is None)
    for rank in range(reader.ranks):
        if rank != first:
            merging.add(root, rank)
    if merging.differing and chosen is None:
        raise Error(
            f"the {reader.ranks} ranks of {reader.path} saved different values of "
            f"{deferred.some(merging.differing)}, and the output has room for one. Give --rank 0 to take "
            "that rank's; sharded tensors are still converted whole"
        )
    if merging.differing:
        names = deferred.some(merging.differing)
        warnings.warn(f"the other ranks' own values of {names} are left out", stacklevel=1)
    return root, merging.owners


class _Merging:
    def __init__(self, reader: _core.Reader, first: int, *, unite: bool) -> None:
        """With `unite`, keys that only other ranks have are added, as those of a pipeline's stages."""
        self._reader, self._first, self._unite = reader, first, unite
        held = Counter(name for rank in range(reader.ranks) for name in {x[0] for x in reader.entries(rank)})
        self._in_several_files = {name for name, count in held.items() if count > 1}
        self._digests: dict[tuple[int, str], object] = {}
        self._to_compare: list[tuple[str, Stored, Stored]] = []
        self.owners: dict[Stored, int] = {}
        self.differing: dict[str, None] = {}

    def add(self, root: Node, rank: int) -> None:
        self._to_compare = []
        self._merge(root, read_tree(self._reader, rank), "", rank)
        pairs = [
            (path, (self.owners.get(old, self._first), old.name), (rank, new.name))
            for path, old, new in self._to_compare
            if path not in self.differing
        ]
        needed = {each for _, *pair in pairs for each in pair} - self._digests.keys()
        for owner in {owner for owner, _ in needed}:
            self._digest(owner, [name for each, name in needed if each == owner])
        self.differing |= {path: None for path, old, new in pairs if self._digests[old] != self._digests[new]}

    def _digest(self, rank: int, names: list[str]) -> None:
        """In batches, since most are an optimizer's counts of steps."""
        stored = {name: (dtype, shape) for name, dtype, shape in self._reader.tensors(rank)}
        dropped, batch, size = set(self._reader.dropped(rank)), Described(), 0
        for name in names:
            self._digests[rank, name] = None
            if name in stored and name not in dropped:
                batch[name] = dtype, shape = stored[name]
                size += math.prod(shape) * _core.element_size(dtype)
            if size > _BATCH_BYTES or name == names[-1]:
                self._digests |= {
                    (rank, each): (
                        stored[each],
                        hashlib.sha256(found.reshape(-1).view(np.uint8).data).digest(),
                    )
                    for each, found in read(self._reader, rank, batch).items()
                }
                batch, size = {}, 0

    def _merge(self, old: Node, new: Node, path: str, rank: int) -> None:
        match old, new:
            case Object(), Object() if old.kind == new.kind:
                self._merge(old.state, new.state, path, rank)
            case Dict(), Dict():
                self._merge_dicts(old, new, path, rank)
            case Typed(), Typed() if (old.tag, repr(old.details)) == (new.tag, repr(new.details)):
                self._merge(old.content, new.content, path, rank)
            case Value(), Value() if (old.tag, len(old.parts)) == (new.tag, len(new.parts)):
                for index, pair in enumerate(zip(old.parts, new.parts, strict=True)):
                    is_leaf = type(pair[0]) in tree.SCALARS
                    self._merge(*pair, path if is_leaf else join(path, index), rank)
            case Stored(), Stored() if (old.tag, repr(old.descr)) == (new.tag, repr(new.descr)):
                if old.name != new.name or (old.tag != "sharded" and old.name in self._in_several_files):
                    self._to_compare.append((path, old, new))
            case _ if type(old) is not type(new) or old != new:
                self.differing[path] = None

    def _merge_dicts(self, old: Dict, new: Dict, path: str, rank: int) -> None:
        keys = {repr(key): key for key in old.items}  # A typed key is equal only to itself.
        for key, child in new.items.items():
            below = join(path, tree.plain_key(key))
            if repr(key) in keys:
                self._merge(old.items[keys[repr(key)]], child, below, rank)
            elif self._unite:
                old.items[key] = child
                self.owners |= {each: rank for _, each in tree.paths(child) if isinstance(each, Stored)}
            else:
                self.differing[below] = None
        if self._unite and isinstance(old.versions, Dict) and isinstance(new.versions, Dict):
            old.versions.items = new.versions.items | old.versions.items
