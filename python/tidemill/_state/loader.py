"""Builds values from a stored tree: `want` or `into` says where each tensor goes, `read` streams them all in,
and only then does `build` make the Python objects."""

import base64
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tidemill import _core, _gpu, _tensors
from tidemill._checkpoint.request import addressable, describe
from tidemill._core import Error
from tidemill._state import arrays, shards, tree
from tidemill._state.tree import Node


class Loader:
    def __init__(self, reader: _core.Reader, rank: int, device: torch.device | str = "cpu") -> None:
        self._reader = reader
        self._device = torch.device(device)
        self._stored = {name: (dtype, shape) for name, dtype, shape in reader.tensors(rank)}
        self._request = _core.RestoreRequest()
        self._request.rank = rank
        self._devices: set[int] = set()
        self._fresh: dict[str, Any] = {}
        self._parameters: dict[str, torch.nn.Parameter] = {}
        self._targets: list[torch.Tensor] = []
        self._indirect: list[tuple[str, torch.Tensor, tuple[int, ...] | None]] = []

    def stored(self, name: str) -> tuple[str, list[int]]:
        """The dtype and whole shape."""
        if name not in self._stored:
            raise Error(
                f"cannot read {self._reader.path}: it holds no tensor {name}; give the checkpoint's folder"
            )
        return self._stored[name]

    def into(self, name: str, target: Any) -> None:
        """Reads the stored tensor, or a DTensor's part of it, into one that exists."""
        if isinstance(target, _core.HostTensor):
            self._request.add_host(name, target)
        elif isinstance(target, np.ndarray):
            self._request.add(
                name, target.ctypes.data, *arrays.stored_as(target.dtype, target.shape), (), -1, None
            )
        else:
            offset = shards.placement(target, name).offset if shards.is_dtensor(target) else None
            part = shards.local(target)
            if part.nbytes and not part.untyped_storage().nbytes():
                raise Error(f"cannot restore {name}: the tensor's memory has been freed")
            self._targets.append(part)
            if addressable(part):
                self._devices.add(part.get_device())
                self._request.add(name, *describe(part), offset)
            else:
                self._indirect.append((name, part, offset))

    def want(self, node: Node, device: torch.device | None = None) -> None:
        """Allocates every tensor below this node."""
        with self._well_formed():
            self._want(node, device or self._device)

    def _want(self, node: Node, device: torch.device) -> None:
        tag = tree.tag(node)
        if tag in tree.MAPPINGS or tag in tree.SEQUENCES or tag == "sparse":
            for child in node[1:3] if tag == "sparse" else node[1:]:
                if isinstance(child, list):
                    self._want(child, device)
        elif tag in tree.WRAPPERS:
            self._want(node[1], device)
        elif (tag in tree.DENSE_TENSORS or tag in ("array", "blob")) and node[1] not in self._fresh:
            self._fresh[node[1]] = self._allocate(node, device)
            self.into(node[1], self._fresh[node[1]])

    def _allocate(self, node: Node, device: torch.device) -> Any:
        dtype, shape = self.stored(node[1])
        if node[0] == "blob":
            return np.empty(shape, np.uint8)
        if node[0] != "array":
            return torch.empty(shape, dtype=_tensors.torch_dtype(dtype), device=device)
        numpy_dtype = self.numpy_dtype(node[2])
        if arrays.stored_as(numpy_dtype, node[3]) != (dtype, shape):
            raise ValueError(f"{node[1]} has two shapes")
        return np.empty(node[3], numpy_dtype)

    def numpy_dtype(self, descr: Node) -> np.dtype[Any]:
        dtype = np.lib.format.descr_to_dtype(self.build(descr))
        if dtype.hasobject:  # Its bytes would be taken for pointers.
            raise ValueError("an array holds Python objects")
        return dtype

    def read(self) -> None:
        self._stream(self._request, self._devices)
        for name, target, offset in self._indirect:  # One at a time, to bound the extra memory.
            aside = torch.empty(target.shape, dtype=target.dtype, device="cpu")
            request = _core.RestoreRequest()
            request.rank = self._request.rank
            request.add(name, *describe(aside), offset)
            self._stream(request, set())
            target.detach().copy_(aside)
        torch.autograd.graph.increment_version([each for each in self._targets if not each.is_inference()])

    def _stream(self, request: _core.RestoreRequest, devices: set[int]) -> None:
        request.streams = _gpu.current_streams(devices)
        _gpu.warn(_core.restore(self._reader, request))

    def build(self, node: Node) -> Any:
        if type(node) is str:
            return node
        with self._well_formed():
            return self._build(node)

    def _build(self, node: Node) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["tensor" | "sharded", name, requires_grad]:
                return self._fresh[name].requires_grad_() if requires_grad else self._fresh[name]
            case ["parameter", name, requires_grad]:
                return self._parameters.setdefault(name, torch.nn.Parameter(self._fresh[name], requires_grad))
            case ["dict" | "ordered" | "counter" as tag, *_]:
                return tree.MAPPINGS[tag](
                    {self._build(key): self._build(value) for key, value in tree.pairs(node)}
                )
            case ["list", *items]:
                return [self._build(item) for item in items]
            case ["tuple", *items]:
                return tuple(self._build(item) for item in items)
            case ["size", *items]:
                return torch.Size(items)
            case ["object" | "optimizer", state, *_]:
                return self._build(state)
            case ["versioned", state, versions]:
                mapping = self._build(state)
                mapping._metadata = self._build(versions)
                return mapping
        return self._build_rare(node)

    def _build_rare(self, node: Node) -> Any:
        match node:
            case ["int", digits]:
                return int(digits, 16)
            case ["float", bits]:
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case ["complex", real, imaginary]:
                return complex(self._build(real), self._build(imaginary))
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["blob", name]:
                return self._fresh[name].tobytes()
            case ["array", name, _, _]:
                return self._fresh[name]
            case ["scalar", descr, bits]:
                return np.ndarray((), self.numpy_dtype(descr), bytearray.fromhex(bits))[()]
            case ["sparse", indices, values, shape, coalesced]:
                return torch.sparse_coo_tensor(
                    self._build(indices),
                    self._build(values),
                    shape,
                    is_coalesced=coalesced,
                    check_invariants=True,
                )
        raise Error(
            f"cannot read {self._reader.path}: the value {str(node)[:60]} is unknown; upgrade tidemill"
        )

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError, struct.error) as error:
            raise Error(f"cannot read {self._reader.path}: its state is malformed ({error})") from error
