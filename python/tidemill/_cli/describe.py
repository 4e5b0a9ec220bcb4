"""The tensors and sizes of a file or a checkpoint, from its indexes alone."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tidemill import _core
from tidemill._archive import members
from tidemill._cli.components import COMPONENTS, classify
from tidemill._cli.saved import Saved, well_formed
from tidemill._state import tree
from tidemill._state.reader import read_tree, sizes

Facts = dict[str, Any]


def _sizes(raw: int, stored: int) -> Facts:
    return {"raw_bytes": raw, "stored_bytes": stored, "ratio": raw / stored if stored else None}


def _total(items: Iterable[Facts]) -> Facts:
    items = list(items)
    return _sizes(sum(item["raw_bytes"] for item in items), sum(item["stored_bytes"] for item in items))


def _tensors(reader: _core.Reader) -> list[Facts]:
    """The shards of a tensor, and the copies that several ranks saved, count as one."""
    found: dict[tuple[object, ...], Facts] = {}
    for rank in range(reader.ranks):
        with well_formed(reader.path):
            components = classify(read_tree(reader, rank))
        for name, dtype, shape, raw, stored in reader.entries(rank):
            described = {
                "name": name,
                "dtype": dtype,
                "shape": shape,
                "component": components.get(name, "other"),
            }
            tensor = found.setdefault((name, dtype, *shape), described | _sizes(0, 0))
            tensor |= _total([tensor, _sizes(raw, stored)])
    return list(found.values())


def _files(reader: _core.Reader) -> Iterator[Facts]:
    entries = iter(reader.entries(0))
    for member in members.parse(reader):
        if member.kind == "file":
            own = list(itertools.islice(entries, member.tensors))
            name = member.path or (own[0][0].rpartition("@")[0] if own else "")
            yield {"name": name} | _total(_sizes(raw, stored) for *_, raw, stored in own)


def describe(saved: Saved) -> Facts:
    reader = saved.open()
    facts = {"path": saved.path, "step": reader.step, "ranks": reader.ranks} | _sizes(*sizes(reader))
    if tree.is_archive(reader.metadata(0)):
        return facts | {"kind": "archive", "files": list(_files(reader))}
    tensors = _tensors(reader)
    components = {}
    for component in COMPONENTS:
        if own := [tensor for tensor in tensors if tensor["component"] == component]:
            components[component] = {"tensors": len(own)} | _total(own)
    kind = "file" if saved.is_file else "checkpoint"
    return facts | {"kind": kind, "components": components, "tensors": tensors}
