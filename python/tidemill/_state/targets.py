"""Decides where each stored tensor goes in a restore: into the live tensor, or into a new one."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from tidemill import _tensors
from tidemill._core import HostTensor
from tidemill._state import shards, tree
from tidemill._state.extras import Like
from tidemill._state.flatten import identity
from tidemill._state.loader import Loader
from tidemill._state.tree import Dict, Node, Object, Stored, Typed, Value

# Gives the restored value, once the tensors are read.
Finish: TypeAlias = Callable[[], Any]

# An unknown object's smaller tensors are handed over as copies: it may not expect to have them written to.
_SMALLEST_LOOSE_IN_PLACE = 1 << 16


class Mode(Enum):
    USER = auto()  # The caller's own containers: keys must match, and they are updated in place.
    EXACT = auto()  # The state of a module or an Engine: keys must match.
    LOOSE = auto()  # Any other object's state, which may grow as it runs.


def _label(dtype: object, shape: Any) -> str:
    return f"{_tensors.dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype}{list(shape)}"


class Targets:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.problems: list[str] = []
        self.written: dict[object, str] = {}  # The stored name that each live tensor is filled from.
        self.resizable: set[str] = set()  # The paths of buffers that may change their shape.
        self.fresh: list[Node] = []  # What is restored by value, and so whole and into new tensors.
        self.has_shards = False  # Whether any target is a DTensor.
        self._lazy: list[tuple[Any, list[int]]] = []

    def mismatch(self, path: str, text: str) -> Finish:
        self.problems.append(f"{path or 'the state'}: {text}")
        return lambda: None

    def differs(self, path: str, here: str, node: Node) -> Finish:
        return self.mismatch(path, f"{here} here, {self._describe(node)} in the checkpoint")

    def _describe(self, node: Node) -> str:
        if isinstance(node, Stored) and node.tag == "array":
            return f"an array {_label(self._loader.numpy_dtype(node), node.shape)}"
        if tree.is_tensor(node):
            return _label(*self._loader.stored(node.name))
        return (
            f"a {node.tag}" if isinstance(node, Stored | Dict | Value | Typed | Object) else repr(node)[:40]
        )

    def by_value(self, node: Node, device: torch.device | None = None) -> Finish:
        self._loader.want(node, device)
        self.fresh.append(node)
        return lambda: self._loader.build(node)

    def filled_from(self, live: torch.Tensor) -> str | None:
        return self.written.get(id(live) if is_lazy(live) else identity(live))

    def materialise(self) -> None:
        """Gives lazy modules' tensors their shapes, which an optimizer needs even if it is loaded first."""
        for live, shape in self._lazy:
            if is_lazy(live):
                live.materialize(tuple(shape))

    def _lazy_tensor(self, node: Node, live: Any, path: str) -> Finish:
        if not tree.is_tensor(node) or self._loader.stored(node.name)[0] != _tensors.dtype_name(live.dtype):
            return self.differs(path, f"a lazy {_tensors.dtype_name(live.dtype)} tensor", node)
        if (first := self.written.setdefault(id(live), node.name)) != node.name:
            return self.mismatch(path, f"tied to {first} here, but a separate tensor in the checkpoint")
        self._lazy.append((live, self._loader.stored(node.name)[1]))
        saved = self.by_value(node)

        def finish() -> Any:
            live.detach().copy_(saved().detach())
            return live

        return finish

    def tensor(self, node: Node, live: Any, path: str, mode: Mode) -> Finish:
        if isinstance(live, torch.Tensor):
            if is_lazy(live):
                return self._lazy_tensor(node, live, path)
            if live.is_meta:
                return self.mismatch(path, "the tensor is on the meta device; call to_empty() first")
            match node:
                case Value("sparse", [_, _, Value(_, shape), _]) if live.is_sparse and shape == [*live.shape]:
                    return self.by_value(node, live.device)
        plain = _tensors.is_plain(live)
        here = _label(live.dtype, live.whole_shape if isinstance(live, HostTensor) else live.shape)
        if not isinstance(node, Stored) or here != self._describe(node):
            may_grow = mode is Mode.LOOSE and plain and not (live.is_floating_point() and live.numel())
            if may_grow or (plain and path in self.resizable):
                return self.by_value(node, live.device)
            return self.differs(path, here, node)
        if isinstance(live, HostTensor):
            self._loader.into(node.name, live)
            return lambda: live
        if not plain and not shards.is_dtensor(live):
            return self.mismatch(
                path, f"a {type(live).__name__} in {live.layout} cannot be restored in place"
            )
        self.has_shards |= not plain
        if plain and live.numel() and any(live.stride(i) == 0 and n > 1 for i, n in enumerate(live.shape)):
            if mode is Mode.EXACT:
                return self.mismatch(path, "an expanded tensor cannot be restored in place")
            return self.by_value(node, live.device)
        key = identity(live)
        first = self.written.get(key, node.name)
        if mode is Mode.LOOSE and plain and (first != node.name or live.nbytes < _SMALLEST_LOOSE_IN_PLACE):
            return self.by_value(node, live.device)
        # DCP stores a model's tied weights once under each name, and so does a state_dict() of clones.
        if first != node.name and not (mode is Mode.EXACT and self._loader.are_equal(first, node.name, live)):
            return self.mismatch(path, f"tied to {first} here, but a separate tensor in the checkpoint")
        if key not in self.written:
            self.written[key] = node.name
            self._loader.into(node.name, live)
        return lambda: live

    def array(self, node: Node, live: np.ndarray[Any, Any], path: str) -> Finish:
        here = f"an array {_label(live.dtype, live.shape)}"
        if not isinstance(node, Stored) or here != self._describe(node):
            return self.differs(path, here, node)
        if live.flags.c_contiguous and live.flags.writeable:
            self._loader.into(node.name, live)
            return lambda: live
        finish = self.by_value(node)
        if not live.flags.writeable:
            return finish
        return lambda: np.copyto(live, finish()) or live  # type: ignore[func-returns-value]

    def like(self, node: Node, like: Like, path: str) -> Finish:
        template, current = like.template, like.current
        if not tree.is_tensor(node):
            return self.by_value(node, template.device)
        if is_lazy(template):
            return self.by_value(node, template.device if self._loader.stored(node.name)[1] else None)
        stored_dtype, shape = self._loader.stored(node.name)
        dtype = like.dtype or _tensors.torch_dtype(stored_dtype)
        if isinstance(current, torch.Tensor) and not current.is_sparse:
            fits = (current.dtype, list(current.shape)) == (dtype, shape)
            if fits and self.written.get(identity(current), node.name) == node.name:
                return self.tensor(node, current, path, Mode.EXACT)
        if like.dtype or (shape == list(template.shape) and (shape or node.tag == "sharded")):
            return self.tensor(node, torch.empty_like(template, dtype=dtype), path, Mode.EXACT)
        if shards.is_dtensor(template) and node.tag == "sharded":
            return self.mismatch(
                path, "its sharding cannot be told from its parameter's; take one step first"
            )
        return self.by_value(node, template.device if shape else None)
