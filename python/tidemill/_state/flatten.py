"""Walks a state once, copying its structure and plain values into a tree and listing its tensors."""

import hashlib
import json
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer

from tidemill._core import Error, HostTensor
from tidemill._state import classes, objects, optimizers, owners, shards, tree, values, wrappers
from tidemill._state.extras import Replicated

# A node as JSON holds it. A save makes no `tree.Node`, which would lengthen its stall.
Json: TypeAlias = Any

_LONGEST_INLINE_BYTES = 1024
_MAPPING_TAGS: dict[type, str] = {kind: tag for tag, kind in tree.MAPPINGS.items()}
_SEQUENCE_TAGS: dict[type, str] = {list: "list", tuple: "tuple", torch.Size: "size"}


@dataclass(slots=True)
class Leaf:
    name: str
    value: Any  # A strided tensor, a DTensor, a HostTensor or a numpy array.
    replicated: bool = False
    placement: shards.Placement | None = None  # Of a DTensor.
    # If several ranks hold the tensor: its whole shape, this part's offset, and whether this rank stores it.
    share: tuple[Sequence[int], Sequence[int], bool] | None = None


@dataclass
class Loadable:
    """A state that will be loaded and not restored, so what would come back as a stand-in is refused."""

    state: object


def is_stateful(value: object) -> bool:
    # Subclasses of dict often answer getattr from their items, with a KeyError or a new item.
    owner = type(value) if isinstance(value, dict) else value
    return (
        callable(getattr(owner, "state_dict", None))
        and callable(getattr(owner, "load_state_dict", None))
        and not isinstance(value, type)
    )


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def identity(tensor: torch.Tensor) -> object:
    """Equal for two tensors that are tied: the same view of the same memory."""
    part = shards.local(tensor)
    if type(part) is not torch.Tensor and wrappers.is_wrapper_class(type(part)):
        return next(map(identity, wrappers.inner(part).values()), id(tensor))
    return _view(tensor, part)


def _view(tensor: torch.Tensor, part: torch.Tensor) -> object:
    if not (address := part.data_ptr()):
        return id(tensor)
    return address, part.dtype, part.shape, part.stride(), part.is_conj(), part.is_neg(), part is tensor


class Flattened:
    @tree.collector_paused()
    def __init__(self, state: object, ranks: int = 1) -> None:
        """`ranks` save together."""
        self.leaves: list[Leaf] = []
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._ranks, self._loadable = ranks, isinstance(state, Loadable)
        self._replicated = False
        self._dtensor_class = classes.look_up("torch.distributed.tensor", "DTensor")
        self._names: set[str] = set()
        self._tied: dict[object, str] = {}
        self._unnamed: list[tuple[Json, list[torch.Tensor]]] = []
        self._given: list[tuple[Optimizer, str, int]] = []  # How many tensors each optimizer gave.
        root = self._node(state.state if isinstance(state, Loadable) else state, "", 0)
        for node, parameters in self._unnamed:  # Only now, since the model may come after its optimizer.
            node.append([self._tied.get(identity(each)) for each in parameters])
        for optimizer, path, count in self._given:
            objects.warn_of_unsaved_state(optimizer, path, count, lambda each: identity(each) in self._tied)
        self.text = json.dumps(root, separators=(",", ":"), check_circular=False)

    def _node(self, value: Any, path: str, depth: int) -> Json:
        kind = type(value)
        if kind is torch.Tensor:
            return self._tensor(value, path)
        if kind is self._dtensor_class:
            return self._dtensor(value, path, depth + 1)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int or kind is float:
            fits = value.bit_length() < 64 if kind is int else math.isfinite(value)
            return value if fits else values.split(value)
        if depth >= tree.MAX_DEPTH:
            raise Error(
                f"cannot save {path[:200]}: it is nested over {tree.MAX_DEPTH} deep, or contains itself"
            )
        if kind in _MAPPING_TAGS:
            return self._mapping(value, path, depth + 1)
        if kind in _SEQUENCE_TAGS:
            if all(type(item) is int and item.bit_length() < 64 for item in value):
                return [_SEQUENCE_TAGS[kind], *value]
            items = (self._node(item, join(path, i), depth + 1) for i, item in enumerate(value))
            return [_SEQUENCE_TAGS[kind], *items]
        return self._other(value, path, depth + 1)

    def _mapping(self, value: dict[Any, Any], path: str, depth: int) -> Json:
        if self._loadable and tree.MARK in value:  # Its reader takes such a dict for a typed value.
            return ["pairs", self._node(list(value.items()), path, depth)]
        if self._ranks > 1 and not self._replicated and owners.is_of_sharded_engine(value):
            return self._replicated_node(value, path, depth)
        node = [_MAPPING_TAGS[type(value)]]
        prefix = f"{path}/" if path else ""
        for key, item in value.items():
            plain = type(key) is str or (type(key) is int and key.bit_length() < 64)
            node += key if plain else self._key(key, path, depth), self._node(item, f"{prefix}{key}", depth)
        # Module.load_state_dict takes each submodule's version from here.
        versions = getattr(value, "_metadata", None)
        return node if versions is None else ["versioned", node, self._versions(versions, path, depth)]

    def _versions(self, versions: Any, path: str, depth: int) -> Json:
        """What `_node` gives, but quickly for the usual table, which has an entry for every submodule."""
        if type(versions) is not OrderedDict:
            return self._node(versions, path, depth)
        node: Json = ["ordered"]
        for name, entry in versions.items():
            usual = type(entry) is dict and len(entry) == 1 and type(entry.get("version")) is int
            if not usual or type(name) is not str:
                return self._node(versions, path, depth)
            node += name, ["dict", "version", entry["version"]]
        return node

    def _key(self, key: object, path: str, depth: int) -> Json:
        if type(key) is bytes:
            return values.split(key)
        if type(key) is tuple and depth < tree.MAX_DEPTH:
            return ["tuple", *(self._key(item, path, depth + 1) for item in key)]
        if isinstance(key, torch.Tensor) or is_stateful(key):
            raise Error(f"cannot save {path or 'the state'}: it has a {type(key).__name__} as a key")
        node = self._node(key, f"a key of {path or 'the state'}", depth)
        if type(node) is list and tree.holds(tree.parse(json.dumps(node), path), tree.Stored, tree.Object):
            raise Error(f"cannot save {path or 'the state'}: one of its keys holds a tensor or an object")
        return node

    def _other(self, value: Any, path: str, depth: int) -> Json:
        kind = type(value)
        if kind is torch.nn.Parameter:
            return self._tensor(value, path)
        if kind is HostTensor:
            return self._host_tensor(value, path)
        if shards.is_dtensor(value):
            return self._dtensor(value, path, depth)
        if kind is bytes and len(value) > _LONGEST_INLINE_BYTES:
            return ["blob", self._add(path, np.frombuffer(value, np.uint8))]
        if tagged := values.split(value):
            return [self._node(part, path, depth) for part in tagged]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._numpy(value, path, depth)
        if kind is Replicated:
            return self._replicated_node(value.value, path, depth)
        if is_stateful(value):
            if self._loadable:
                raise Error(f"cannot save {path or 'it'}: it is a {kind.__qualname__}; save its state_dict()")
            return self._object(value, path, depth)
        if kind is classes.look_up("torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
            return self._node(value.trigger_wait(), path, depth)
        return self._typed(value, path, depth)

    def _typed(self, value: Any, path: str, depth: int) -> Json:
        refusal = f"cannot save {path or 'the state'}"
        if torch.nn.parameter.is_lazy(value):
            raise Error(f"{refusal}: it belongs to a lazy module; run one forward pass first")
        try:
            parts = None if isinstance(value, torch.Tensor) and value.is_nested else values.take_apart(value)
        except (Error, NotImplementedError) as error:
            raise Error(f"{refusal}: {error}") from error
        if parts is None:
            raise Error(
                f"{refusal}: only pickle could store a {type(value).__module__}.{type(value).__qualname__}; "
                "give it state_dict and load_state_dict, or save plain values in its place"
            )
        if self._loadable and parts.kind and not classes.is_findable(parts.kind):
            raise Error(f"{refusal}: define {parts.kind.__qualname__} at the top level of a module")
        if self._loadable and parts.tag == "defaultdict" and parts.details == "?":
            raise Error(f"{refusal}: a defaultdict's factory must be a built-in type, such as list")
        content = self._node(parts.content, path, depth)
        if self._replicated and parts.tag in ("set", "frozenset"):  # Each process has its own order.
            content[1:] = sorted(content[1:], key=json.dumps)
        if parts.tag not in tree.DETAILED:
            return [parts.tag, content]
        details = self._node(parts.details, join(path, "(details)"), depth)
        return [parts.tag, ["list", content, details] if parts.tag == "deque" else ["list", details, content]]

    def _add(self, path: str, value: object, placement: shards.Placement | None = None) -> str:
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()
        while name in self._names:  # {"a/b": x} beside {"a": {"b": y}}, or the keys 1 and "1".
            name += "'"
        self._names.add(name)
        if placement is None or len(placement.boxes) == 1:
            self.leaves.append(Leaf(name, value, self._replicated, placement))
        else:
            self.leaves += (Leaf(name, part, placement=one) for part, one in shards.split(value, placement))
        return name

    def _add_once(self, path: str, tensor: Any, placement: shards.Placement | None = None) -> str:
        key = _view(tensor, tensor if placement is None else tensor._local_tensor)
        if (name := self._tied.get(key)) is None:
            name = self._tied[key] = self._add(path, tensor, placement)
        return name

    def _tensor(self, tensor: torch.Tensor, path: str) -> Json:
        if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            what = (
                "on the meta device" if tensor.is_meta else "quantised" if tensor.is_quantized else "nested"
            )
            raise Error(f"cannot save {path or 'the state'}: the tensor is {what}")
        if tensor.layout is not torch.strided:
            if tensor.layout is not torch.sparse_coo:
                raise Error(
                    f"cannot save {path or 'the state'}: {tensor.layout} is refused; use to_sparse_coo()"
                )
            indices = self._tensor(tensor._indices(), join(path, "indices"))
            numbers = self._tensor(tensor._values(), join(path, "values"))
            return ["sparse", indices, numbers, list(tensor.shape), tensor.is_coalesced()]
        tag = "tensor" if type(tensor) is torch.Tensor else "parameter"
        return [tag, self._add_once(path, tensor), tensor.requires_grad]

    def _host_tensor(self, tensor: HostTensor, path: str) -> Json:
        if (ranks := len(tensor.ranks)) and ranks != self._ranks:
            raise Error(f"cannot save {path}: {shards.needs_its_group(tensor.ranks)}")
        return ["sharded" if ranks else "tensor", self._add(path, tensor), False]

    def _dtensor(self, dtensor: Any, path: str, depth: int) -> Json:
        placed = shards.placement(dtensor, path)
        if placed.ranks > self._ranks and len(placed.replicas) < placed.ranks:
            raise Error(
                f"cannot save {path}: it is sharded over {placed.ranks} ranks; "
                "give the Checkpointer a group= that holds them all, or save its full_tensor()"
            )
        if type(dtensor._local_tensor) is not torch.Tensor and wrappers.is_wrapper(dtensor):
            # Only its class knows how the shards fit, so each rank stores its own.
            outer, self._replicated = self._replicated, False
            node = self._typed(dtensor, path, depth)
            self._replicated = outer
            return node
        # Equal names on two meshes prove nothing: they may be two stages of a pipeline.
        name = path if placed.ranks >= self._ranks else f"{path}@{placed.first_rank}"
        return ["sharded", self._add_once(name, dtensor, placed), False]

    def _numpy(self, value: Any, path: str, depth: int) -> Json:
        dtype = value.dtype
        descr = None if dtype.hasobject else np.lib.format.dtype_to_descr(dtype)
        if descr is None or np.lib.format.descr_to_dtype(descr) != dtype:
            raise Error(
                f"cannot save {path or 'the state'}: the numpy dtype {dtype} cannot be stored without pickle"
            )
        if isinstance(value, np.generic):
            return ["scalar", self._node(descr, path, depth), value.tobytes()[: dtype.itemsize].hex()]
        name = self._tied.get(id(value)) or self._tied.setdefault(id(value), self._add(path, value))
        return ["array", name, self._node(descr, path, depth), list(value.shape)]

    def _replicated_node(self, value: object, path: str, depth: int) -> Json:
        outer, self._replicated = self._replicated, True
        node = self._node(value, path, depth)
        if self._ranks > 1:
            # The ranks compare tensors, so the plain values take part as one.
            digest = hashlib.sha256(json.dumps(node).encode()).digest()
            self._add(f"{path} (its plain values)", np.frombuffer(digest, np.uint8))
        self._replicated = outer
        return node

    def _object(self, value: Any, path: str, depth: int) -> Json:
        first = len(self.leaves)
        state = self._node(objects.state_to_save(value, path), path, depth)
        if objects.is_optimizer(value):
            self._given.append((value, path, len(self.leaves) - first))
            inner = optimizers.innermost(value)
            self.optimizers.append(inner)
            parameters = optimizers.parameters(inner)
            node = ["optimizer", state, type(inner).__name__, objects.parameter_shapes(parameters, path)]
            self._unnamed.append((node, parameters))
            return node
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
        return ["object", state, type(value).__name__]
