"""Builds values from a stored tree: `want` or `into` says where each tensor goes, `read` streams them all in,
and only then does `build` make the Python objects."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tidemill import _core, _gpu, _tensors
from tidemill._core import CorruptionError, Error
from tidemill._state import arrays, shards, thinning, tree, values
from tidemill._state.classes import Classes
from tidemill._state.tree import Dict, Node, Object, Stored, Typed, Value

_MALFORMED = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(RuntimeError, TypeError, ValueError, struct.error),
)


class Loader:
    def __init__(
        self, reader: _core.Reader, rank: int, device: Any = "cpu", classes: Classes | None = None
    ) -> None:
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise Error(f"cannot load to the device {device!r}: {str(error).splitlines()[0]}") from error
        self._reader, self._rank = reader, rank
        self.classes = classes or Classes()
        self._stored = {name: (dtype, shape) for name, dtype, shape in reader.tensors(rank)}
        self._dropped = set(reader.dropped(rank))
        self._request = _core.RestoreRequest()
        self._fresh: dict[str, Any] = {}
        self._parameters: dict[str, torch.nn.Parameter] = {}
        self._unchecked: list[Value] = []
        self._direct: list[torch.Tensor] = []
        self._indirect: list[tuple[str, torch.Tensor, Sequence[int] | None]] = []

    def stored(self, name: str) -> tuple[str, list[int]]:
        """The dtype and whole shape."""
        if name in self._dropped:
            raise thinning.refuse(name, self._reader.path)
        if name not in self._stored:
            path = self._reader.path
            raise Error(f"cannot read {path}: it holds no tensor {name}; give the checkpoint's folder")
        return self._stored[name]

    def into(self, name: str, target: Any, offset: Sequence[int] | None = None) -> None:
        """Reads the stored tensor into one that exists: its part at `offset`, or a DTensor's own part."""
        if isinstance(target, _core.HostTensor):
            return self._request.add_host(name, target)
        if isinstance(target, np.ndarray):
            return self._request.add(name, *arrays.describe(target), None)
        if not shards.is_dtensor(target):
            return self._into_tensor(name, target, offset)
        for box in shards.placement(target, name).boxes:
            self._into_tensor(name, box.of(shards.local(target)), box.offset)

    def _into_tensor(self, name: str, part: torch.Tensor, offset: Sequence[int] | None) -> None:
        if part.nbytes and not part.untyped_storage().nbytes():
            raise Error(f"cannot restore {name}: the tensor's memory has been freed")
        if _tensors.addressable(part):
            self._direct.append(part)
            self._request.add(name, *_tensors.describe(part), offset)
        else:
            self._indirect.append((name, part, offset))

    def are_equal(self, first: str, second: str, like: torch.Tensor) -> bool:
        """Whether two stored tensors have the same bits in the part that `like` holds. Reads them at once."""
        dtype, shape = self.stored(first)
        whole = shards.Box((0,) * len(shape), (), tuple(shape))
        for box in shards.placement(like, first).boxes if shards.is_dtensor(like) else [whole]:
            pair = torch.empty(2, *box.shape, dtype=_tensors.torch_dtype(dtype), device="cpu")
            request = _core.RestoreRequest()
            request.rank = self._rank
            for name, part in zip((first, second), pair, strict=True):
                request.add(name, *_tensors.describe(part), box.offset)
            if pair.numel():
                _core.restore(self._reader, request)
                if not torch.equal(*pair.view(2, -1).view(torch.uint8)):
                    return False
        return True

    def want(self, node: Node, device: torch.device | None = None) -> None:
        """Allocates every tensor below this node."""
        for _, each in tree.walk(node, None, lambda *_: None):
            if isinstance(each, Stored) and each.name not in self._fresh:
                self._fresh[each.name] = self._allocate(each, device or self._device)
                self.into(each.name, self._fresh[each.name])
            elif isinstance(each, Value) and each.tag == "sparse":
                self._unchecked.append(each)

    def _allocate(self, node: Stored, device: torch.device) -> Any:
        dtype, shape = self.stored(node.name)
        if tree.is_tensor(node):
            return torch.empty(shape, dtype=_tensors.torch_dtype(dtype), device=device)
        if node.tag == "blob":
            return np.empty(shape, np.uint8)
        with self.well_formed():
            if arrays.stored_as(numpy_dtype := self.numpy_dtype(node), node.shape) != (dtype, shape):
                raise ValueError(f"{node.name} has two shapes")
            return np.empty(node.shape, numpy_dtype)

    def numpy_dtype(self, node: Stored) -> np.dtype[Any]:
        with self.well_formed():
            return arrays.dtype_of(self._build(node.descr))

    def read(self) -> None:
        """Reads all that was asked for since the last call."""
        indirect, self._indirect = self._indirect, []
        self._stream()
        for name, target, offset in indirect:  # One at a time, to bound the extra memory.
            self.into(name, aside := torch.empty(target.shape, dtype=target.dtype, device="cpu"), offset)
            self._stream()
            target.detach().copy_(aside)
        while self._unchecked:
            self._check_sparse(self._unchecked.pop())

    def _check_sparse(self, node: Value) -> None:
        """Before any object is given it, and on the host: on a GPU, a failed check ends the CUDA context."""
        with self.well_formed():
            indices, numbers, shape, coalesced = self._each(node.parts)
            try:
                values.sparse(indices.cpu(), torch.zeros(()).expand(numbers.shape), shape, coalesced)
            except (RuntimeError, ValueError) as error:
                name = getattr(node.parts[0], "name", "a sparse tensor")
                raise CorruptionError(
                    f"cannot read {self._reader.path}: {name} is not valid: {error}"
                ) from None

    def _stream(self) -> None:
        request, self._request = self._request, _core.RestoreRequest()
        targets, self._direct = self._direct, []
        request.rank = self._rank
        request.streams = _gpu.current_streams({each.get_device() for each in targets})
        _gpu.warn(_core.restore(self._reader, request))
        torch.autograd.graph.increment_version([each for each in targets if not each.is_inference()])

    def build(self, node: Node) -> Any:
        if type(node) in tree.SCALARS:
            return node
        with self.well_formed():
            return self._build(node)

    def key(self, node: Node) -> Any:
        if type(node) in tree.SCALARS:
            return node
        return values.hashable(self.build(node)) if tree.holds(node, Typed) else self.build(node)

    def make(self, node: Typed, content: Any) -> Any:
        with self.well_formed():
            return values.make(node.tag, content, self._build(node.details), self.classes)

    def _build(self, node: Node) -> Any:
        if isinstance(node, Dict):
            items = node.items
            keys = list(map(self.key, items))
            built: Any = tree.MAPPINGS[node.tag](values.mapping(keys, self._each(items.values())))
            if node.versions is not None:
                built._metadata = self._build(node.versions)
            return built
        if isinstance(node, Value):
            return values.maker(node.tag, self._reader.path)(*self._each(node.parts))
        if isinstance(node, Typed):
            return self.make(node, self._build(node.content))
        if isinstance(node, Stored):
            fresh = self._fresh[node.name]
            if node.tag == "parameter":
                return self._parameters.setdefault(node.name, torch.nn.Parameter(fresh, node.requires_grad))
            if node.tag == "blob":
                return fresh.tobytes()
            return fresh.requires_grad_() if node.requires_grad else fresh
        return self._build(node.state) if isinstance(node, Object) else node

    def _each(self, nodes: Iterable[Node]) -> list[Any]:
        return [node if type(node) in tree.SCALARS else self._build(node) for node in nodes]

    @contextmanager
    def well_formed(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise Error(f"cannot read {self._reader.path}: its state is malformed ({error})") from error
