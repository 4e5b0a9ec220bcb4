"""DCP's metadata as one of our state trees. DCP itself would pickle it."""

import json
from typing import Any, TypeAlias

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItemType

from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.flatten import Json

# Where a value lies in the nested state: a string is a dict's key, and a number a position in a list.
Path: TypeAlias = tuple[str | int, ...]

# What a rank's one WriteResult stands for.
WHOLE_RANK = MetadataIndex("")
ORIGIN = "torch.distributed.checkpoint"


def from_plans(plans: list[SavePlan]) -> str:
    """The whole state's tree. Its tensors and opaque bytes are stored under DCP's flat names."""
    paths: dict[str, Path] = {}
    leaves: dict[str, Json] = {}
    for plan in plans:
        if not isinstance(plan.planner_data, dict | None):
            raise Error(f"the planner's data, a {type(plan.planner_data).__name__}, would need pickle")
        paths.update(plan.planner_data or {})
        for item in plan.items:
            name = item.index.fqn
            leaves[name] = ["blob", name] if item.type == WriteItemType.BYTE_IO else ["tensor", name, False]
    root: dict[Any, Any] = {}
    for name, leaf in leaves.items():
        path = paths.get(name, (name,))
        if not isinstance(path, tuple) or not 0 < len(path) < tree.MAX_DEPTH:
            raise Error(f"cannot save {name[:200]}: its path is not a tuple of under {tree.MAX_DEPTH} keys")
        place: Any = root
        for key in path[:-1]:
            place = place.setdefault(key, {}) if isinstance(place, dict) else None
        if not isinstance(place, dict) or place.setdefault(path[-1], leaf) is not leaf:
            raise Error(f"cannot save {name}: another rank has a value of another kind in its place")
    return json.dumps(["object", _node(root), ORIGIN], separators=(",", ":"))


def _node(value: Any) -> Json:
    if not isinstance(value, dict):
        return value
    if value and all(type(key) is int and key >= 0 for key in value):
        return ["list", *(_node(value.get(index)) for index in range(max(value) + 1))]
    return ["dict", *(each for key, child in value.items() for each in (key, _node(child)))]
