"""Reads a tidemill checkpoint or file as one state, whatever the number of ranks that saved it."""

import warnings
from collections.abc import Callable
from typing import Any

from tidemill import _core, _tensors
from tidemill._convert import dcp_reader, deferred, ranks, torch_reader
from tidemill._convert.deferred import Deferred, Piece, Values
from tidemill._convert.files import Files
from tidemill._core import Error
from tidemill._state import thinning, tree, values
from tidemill._state.classes import Classes, Name, label
from tidemill._state.loader import Loader
from tidemill._state.reader import read_tree
from tidemill._state.tree import Node, Object, Stored, Typed, Value
from tidemill.integrations._dcp_tree import ORIGIN

LIGHTNING_KEY = "pytorch-lightning_version"
# What the output may name. Whether any other class is found would depend on what happens to be imported.
_KNOWN_PACKAGES = ("argparse", "collections", "torch", "types")


class _Classes(Classes):
    def find(self, name: Name, fits: Callable[[Any], bool]) -> Any:
        return super().find(name, fits) if str(name[0]).partition(".")[0] in _KNOWN_PACKAGES else None

    def missing(self, name: Name, stand_in: str) -> None:
        self.warn(f"convert imports no classes, so {stand_in} takes the place of each {label(name)}")


class Source(Loader):
    def __init__(self, reader: _core.Reader, rank: int | None, spool: Files) -> None:
        """With a `rank`, it is what that rank saved."""
        if rank is not None and rank >= reader.ranks:
            raise Error(f"{reader.path} has no rank {rank}: the last is {reader.ranks - 1}")
        root = read_tree(reader)
        _refuse_zero(root, reader.path)
        # A TidemillWriter stores the whole tree with rank 0, and all but tensors as DCP's pickles.
        self._is_dcps = isinstance(root, Object) and root.kind == ORIGIN
        super().__init__(reader, 0 if self._is_dcps else rank or 0, classes=_Classes())
        self._spool = spool
        self._loaders: dict[int, Loader] = {}
        self._values: dict[tuple[int, str], Values] = {}
        self._owners: dict[Stored, int] = {}
        self._built: dict[tuple[Values, str, bool], Deferred] = {}
        self._optimizers: list[tuple[object, list[str | None]]] = []
        if not self._is_dcps:
            root, self._owners = ranks.merge(reader, rank)
        if LIGHTNING_KEY in tree.children(root):
            root = tree.read_marks(root, reader.path)
        self.root = root
        # Whether the stored tree describes the output as it is, with its objects and classes.
        self.is_verbatim = not (self._is_dcps or reader.thinned) and (reader.ranks == 1 or rank is not None)

    def tensors(self) -> dict[str, Values]:
        """By their stored names, for a state that `is_verbatim`."""
        nodes = tree.walk(self.root, None, lambda *_: None)
        return {node.name: self._values_of(node) for _, node in nodes if isinstance(node, Stored)}

    def text(self) -> str:
        return self._reader.metadata(self._rank)

    def state(self) -> Any:
        root, left_out = self.root, list[str]()
        if self._reader.thinned:
            dropped = {name for rank in range(self._reader.ranks) for name in self._reader.dropped(rank)}
            root = thinning.without(root, dropped, left_out)
        if left_out:
            reason = thinning.why_missing(self._reader.path)
            warnings.warn(f"{deferred.some(left_out)} is left out: {reason}", stacklevel=1)
        state = self.build(root)
        _drop_unsaved(state)
        return dcp_reader.mend_keys(state) if self._is_dcps else state

    @property
    def parameters(self) -> dict[int, list[Values | None]]:
        """Those of each optimizer in `state()`, by the id of its dict."""
        return {
            id(built): [self._values.get((self._rank, name or "")) for name in names]
            for built, names in self._optimizers
        }

    def _loader(self, node: Node) -> tuple[int, Loader]:
        rank = self._owners.get(node, self._rank) if isinstance(node, Stored) else self._rank
        if rank not in self._loaders:
            self._loaders[rank] = Loader(self._reader, rank)
        return rank, self._loaders[rank]

    def _values_of(self, node: Stored) -> Values:
        rank, loader = self._loader(node)
        name, (stored_dtype, shape) = node.name, loader.stored(node.name)
        dtype = _tensors.torch_dtype(stored_dtype)

        def pieces() -> list[Piece]:
            return deferred.single(ranks.read(self._reader, rank, {name: (stored_dtype, shape)})[name])

        made = Values(dtype, tuple(shape), pieces, mapped=False, sharded=node.tag == "sharded")
        return self._values.setdefault((rank, name), made)

    def _build(self, node: Node) -> Any:
        if tree.is_tensor(node):
            held = self._values_of(node)
            made = Deferred(held, node.requires_grad, node.tag == "parameter")
            return self._built.setdefault((held, node.tag, node.requires_grad), made)
        if isinstance(node, Stored) or (isinstance(node, Value) and node.tag == "sparse"):
            _, loader = self._loader(node.parts[0] if isinstance(node, Value) else node)
            loader.want(node)
            loader.read()
            value = loader.build(node)
            if self._is_dcps and isinstance(node, Stored):
                return torch_reader.load(
                    memoryview(value), f"{node.name} in {self._reader.path}", self._spool
                )
            return value
        built = super()._build(node)
        if isinstance(node, Object) and node.names:
            self._optimizers.append((built, node.names))
        return built

    def make(self, node: Typed, content: Any) -> Any:
        if node.tag == "wrapper":
            raise Error(
                f"{self._reader.path} holds a {label(self._build(node.details)['class'])}, a tensor subclass "
                "that only its own library can make; import that, and use tidemill.load and torch.save"
            )
        if node.tag == "namedtuple":  # The usual stand-in cannot be pickled.
            self.classes.missing(self._build(node.details), "a plain tuple")
            return tuple(content.values())
        return super().make(node, content)


def _refuse_zero(root: Node, path: str) -> None:
    """Its partitions are flat tensors of each rank's own, so the output would only seem to be whole."""
    for each in map(tree.children, tree.children(root).values()):
        if each.keys() >= {"stage", "model_states", "optim_states"} and each["stage"]:
            raise Error(
                f"{path} holds DeepSpeed's ZeRO partitions, which convert cannot join; use consolidate or "
                "to_deepspeed from tidemill.integrations.deepspeed, or `tidemill export` for a Trainer's"
            )


def _drop_unsaved(state: Any) -> None:
    """The Lightning plugin marks the hyperparameters that it could not save, and has warned of them."""
    for _, value in deferred.walk(state):
        for key in [key for key in value if value[key] is values.UNSAVED] if isinstance(value, dict) else ():
            del value[key]
