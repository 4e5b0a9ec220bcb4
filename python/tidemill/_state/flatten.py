"""Walks a state once, copying its structure and plain values into a tree and listing its tensors."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer

from tidemill._core import Error, HostTensor
from tidemill._state import optimizers, shards, tree, values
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


def is_stateful(value: object) -> bool:
    return (
        callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
        and not isinstance(value, type)
    )


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def identity(tensor: torch.Tensor) -> object:
    """Equal for two tensors that are tied: the same view of the same memory."""
    part = shards.local(tensor)
    address = part.data_ptr()
    if not address:
        return id(tensor)
    return address, part.dtype, part.shape, part.stride(), part.is_conj(), part.is_neg(), part is tensor


class Flattened:
    @tree.collector_paused()
    def __init__(self, state: object, ranks: int = 1, *, extended: bool = False) -> None:
        """`ranks` save together. `extended` takes `values.EXTENDED` in place of objects with a state_dict."""
        self.leaves: list[Leaf] = []
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._ranks, self._extended = ranks, extended
        self._replicated = False
        self._names: set[str] = set()
        self._tied: dict[object, str] = {}
        self._unnamed: list[tuple[Json, list[torch.Tensor]]] = []
        root = self._node(state, "", 0)
        for node, parameters in self._unnamed:  # Only now, since the model may come after its optimizer.
            node.append([self._tied.get(identity(each)) for each in parameters])
        self.text = json.dumps(root, separators=(",", ":"), check_circular=False)

    def _node(self, value: Any, path: str, depth: int) -> Json:
        kind = type(value)
        if kind is torch.Tensor:
            return self._tensor(value, path)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int or kind is float:
            fits = value.bit_length() < 64 if kind is int else math.isfinite(value)
            return value if fits else values.split(value)
        if depth >= tree.MAX_DEPTH:
            raise Error(
                f"cannot save {path[:200]}: it is nested over {tree.MAX_DEPTH} deep, or contains itself"
            )
        if self._extended and (tagged := values.split_extended(value)):
            return [tagged[0], self._node(tagged[1], path, depth + 1)]
        if kind in _MAPPING_TAGS:
            return self._mapping(value, path, depth + 1)
        if kind in _SEQUENCE_TAGS:
            items = (self._node(item, join(path, i), depth + 1) for i, item in enumerate(value))
            return [_SEQUENCE_TAGS[kind], *items]
        return self._other(value, path, depth + 1)

    def _mapping(self, value: dict[Any, Any], path: str, depth: int) -> Json:
        node = [_MAPPING_TAGS[type(value)]]
        prefix = f"{path}/" if path else ""
        for key, item in value.items():
            node.append(key if type(key) is str else self._key(key, path, depth))
            node.append(self._node(item, f"{prefix}{key}", depth))
        # Module.load_state_dict takes each submodule's version from here.
        versions = getattr(value, "_metadata", None)
        return node if versions is None else ["versioned", node, self._node(versions, path, depth)]

    def _key(self, key: object, path: str, depth: int) -> Json:
        if type(key) is bytes:
            return values.split(key)
        if type(key) is tuple and depth < tree.MAX_DEPTH:
            return ["tuple", *(self._key(item, path, depth + 1) for item in key)]
        if isinstance(key, torch.Tensor) or is_stateful(key):
            raise Error(f"cannot save {path or 'the state'}: it has a {type(key).__name__} as a key")
        return self._node(key, f"a key of {path or 'the state'}", depth)

    def _other(self, value: Any, path: str, depth: int) -> Json:
        kind = type(value)
        if kind is torch.nn.Parameter:
            return self._tensor(value, path)
        if kind is HostTensor:
            return ["tensor", self._add(path, value), False]
        if shards.is_dtensor(value):
            return self._dtensor(value, path)
        if kind is bytes and len(value) > _LONGEST_INLINE_BYTES:
            return ["blob", self._add(path, np.frombuffer(value, np.uint8))]
        if tagged := values.split(value):
            return [self._node(part, path, depth) for part in tagged]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._numpy(value, path, depth)
        if kind is Replicated:
            return self._replicated_node(value.value, path, depth)
        if is_stateful(value):
            if self._extended:  # It would come back as a dict.
                raise Error(f"cannot save {path or 'it'}: it is a {kind.__qualname__}; save its state_dict()")
            return self._object(value, path, depth)
        raise Error(
            f"cannot save {path or 'the state'}: a {kind.__module__}.{kind.__qualname__} is not a tensor, "
            "array, scalar, bytes, dict, list or tuple, and has no state_dict and load_state_dict"
        )

    def _add(self, path: str, value: object, placement: shards.Placement | None = None) -> str:
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()
        while name in self._names:  # {"a/b": x} beside {"a": {"b": y}}, or the keys 1 and "1".
            name += "'"
        self._names.add(name)
        self.leaves.append(Leaf(name, value, self._replicated, placement))
        return name

    def _add_once(self, path: str, tensor: torch.Tensor, placement: shards.Placement | None = None) -> str:
        key = identity(tensor)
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

    def _dtensor(self, dtensor: torch.Tensor, path: str) -> Json:
        placed = shards.placement(dtensor, path)
        if placed.ranks > self._ranks and len(placed.replicas) < placed.ranks:
            raise Error(
                f"cannot save {path}: it is sharded over {placed.ranks} ranks; "
                "give the Checkpointer a group= that holds them all, or save its full_tensor()"
            )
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
        state = self._node(value.state_dict(), path, depth)
        if isinstance(value, Optimizer):
            inner = optimizers.innermost(value)
            self.optimizers.append(inner)
            parameters = optimizers.parameters(inner)
            node = ["optimizer", state, type(inner).__name__, [each.shape for each in parameters]]
            self._unnamed.append((node, parameters))
            return node
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
        return ["object", state, type(value).__name__]
