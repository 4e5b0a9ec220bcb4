"""How a checkpoint holds the contents of DeepSpeed's files, and how they are read back.

Each rank stores {"version", "stage", "files", "model_states", "optim_states"}. The last two are what
DeepSpeed would have pickled into that rank's files, or None, and "files" has those files' names.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from tidemill import _core
from tidemill._checkpoint import pending
from tidemill._core import Error
from tidemill._state import tree
from tidemill._state.classes import Classes
from tidemill._state.loader import Loader
from tidemill._state.reader import read_at, read_tree
from tidemill._storage.location import Location, PathLike, locate

T = TypeVar("T")
# An open reader, one checkpoint's folder, or a folder of them, whose last commit is taken.
Source: TypeAlias = _core.Reader | Location | PathLike

VERSION = 1
MODEL, OPTIM = "model_states", "optim_states"
ZERO = "optimizer_state_dict"  # Where the second file has the ZeRO optimizer's state.
_SCALERS = ("LossScaler", "DynamicLossScaler")


def stored(stage: int, files: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    """`files` has the name and the contents of MODEL and OPTIM, if this rank has them."""
    contents: dict[str, Any] = {part: files[part][1] if part in files else None for part in (MODEL, OPTIM)}
    if OPTIM in files and (scaler := contents[OPTIM][ZERO].get("loss_scaler")) is not None:
        if type(scaler).__name__ not in _SCALERS:
            raise Error(f"cannot save DeepSpeed's state: its loss scaler is a {type(scaler).__name__}")
        contents[OPTIM][ZERO]["loss_scaler"] = {"class": type(scaler).__name__, "attributes": vars(scaler)}
    names = {part: name for part, (name, _) in files.items()}
    return {"version": VERSION, "stage": stage, "files": names, **contents}


def reading(source: Source, key: str, action: Callable[["Saved"], T]) -> T:
    if isinstance(source, _core.Reader):
        return action(Saved(source, key))
    location = source if isinstance(source, Location) else locate(source)
    pending.join_all(location.path)
    return read_at(location, lambda reader: action(Saved(reader, key)))


class Saved:
    """An engine's state in an open checkpoint."""

    def __init__(self, reader: _core.Reader, key: str) -> None:
        # Its classes are found only among the modules that are imported.
        import deepspeed  # noqa: F401

        self._reader, self._key = reader, key
        self._trees: dict[int, dict[Any, tree.Node]] = {}
        self.path, self.ranks = reader.path, reader.ranks
        self.stage: int = self._build(0, self._parts(0)["stage"])

    def names(self, rank: int) -> dict[str, str]:
        """Of the files that this rank has, by MODEL and OPTIM."""
        return dict(self._build(rank, self._parts(rank)["files"]))

    def read(self, rank: int, part: str, *, moments: bool = True) -> dict[str, Any]:
        """One file's contents. Without `moments`, its optimizer has no state for any parameter."""
        node = self._parts(rank)[part]
        contents: dict[str, Any] = self._build(rank, node if moments else _without_moments(node, part))
        if part == OPTIM and (scaler := contents[ZERO].get("loss_scaler")) is not None:
            contents[ZERO]["loss_scaler"] = self._scaler(scaler)
        return contents

    def _parts(self, rank: int) -> dict[Any, tree.Node]:
        if rank not in self._trees:
            parts = tree.children(tree.children(read_tree(self._reader, rank)).get(self._key))
            if type(version := parts.get("version")) is int and version > VERSION:
                raise _core.Unreadable(
                    f"{self.path} has DeepSpeed's state in a newer layout; upgrade tidemill"
                )
            if version != VERSION or not parts.keys() >= {"stage", "files", MODEL, OPTIM}:
                raise tree.Mismatch(f"{self.path} has no DeepSpeed engine's state under {self._key!r}")
            self._trees[rank] = parts
        return self._trees[rank]

    def _build(self, rank: int, node: tree.Node) -> Any:
        loader = Loader(self._reader, rank, "cpu", Classes(stand_ins=False))
        loader.want(node)
        loader.read()
        return loader.build(node)

    def _scaler(self, saved: dict[str, Any]) -> object:
        from deepspeed.runtime.fp16 import loss_scaler

        if saved["class"] not in _SCALERS:
            raise Error(f"cannot read {self.path}: it has an unknown loss scaler, {saved['class']!a}")
        scaler = object.__new__(getattr(loss_scaler, saved["class"]))
        vars(scaler).update(saved["attributes"])
        return scaler


def _without_moments(node: tree.Node, part: str) -> tree.Node:
    """Only DeepSpeed's own optimizer is emptied: `client_state` may hold another."""

    def emptied(node: tree.Node) -> tree.Node:
        if not isinstance(node, tree.Dict):
            return node
        if "param_groups" in node.items:
            return tree.Dict(node.tag, {**node.items, "state": tree.Dict("dict", {})})
        return tree.Dict(node.tag, {key: emptied(each) for key, each in node.items.items()}, node.versions)

    items, key = tree.children(node), ZERO if part == OPTIM else "optimizer"
    return tree.Dict("dict", {**items, key: emptied(items.get(key))})
