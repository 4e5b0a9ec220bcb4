"""Turns a state into a request for the snapshot engine: what is lazy, shared and kept alive."""

from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from tidemill import _core, _gpu, _tensors
from tidemill._checkpoint.ranks import Ranks
from tidemill._state import arrays, optimizers, shards, tree
from tidemill._state.flatten import Flattened, Leaf

# Below this, copying a host tensor at once costs less than watching it.
_SMALLEST_LAZY_BYTES = 4096
# Up to this much of what is not lazy is copied on its GPU, so that `save` need not wait for the GPU. These
# are the only copies that a save makes there.
_MOST_CLONED_BYTES = 64 << 20


def addressable(tensor: torch.Tensor) -> bool:
    """Whether the core can read and write this tensor where it lies."""
    return readable(tensor) and (tensor.is_cpu or tensor.is_contiguous())


def readable(tensor: torch.Tensor) -> bool:
    """Whether the core can read this tensor where it lies."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_cpu or (
        _gpu.holds(tensor) and (tensor.is_contiguous() or tensor.dim() <= _core.MAX_GATHER_DIMS)
    )


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a tensor that is not `readable`, by PyTorch's own copy."""
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def describe(tensor: torch.Tensor) -> tuple[int, str, tuple[int, ...], tuple[int, ...], int]:
    strides = () if tensor.is_contiguous() else tensor.stride()
    return tensor.data_ptr(), _tensors.dtype_name(tensor.dtype), tensor.shape, strides, tensor.get_device()


class _Watch:
    """Keeps the lazy tensors' memory alive while the core holds this, and tells if one was changed."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, torch.Tensor, int, torch.UntypedStorage, int]] = []

    def __call__(self) -> str:
        for name, tensor, version, storage, address in self.entries:
            if tensor._version != version or storage.data_ptr() != address:
                return name
        return ""


class Prepared:
    """The tensors that are not lazy stay valid as long as this object."""

    @tree.collector_paused()
    def __init__(self, state: object, ranks: Ranks | None, *, lazy: bool, blocking: bool = False) -> None:
        """With `blocking` the caller waits for the whole save, so everything may be read in place."""
        self._flat = Flattened(state, ranks.size if ranks else 1)
        self.request = _core.Request()
        self.request.metadata = self._flat.text
        self._owned = optimizers.owned_storages(self._flat.optimizers) if lazy and not blocking else set()
        self._blocking = blocking
        self._clone_budget = _MOST_CLONED_BYTES if lazy else 0
        self._watch = _Watch()
        self._copies: list[object] = []
        self._devices: set[int] = set()

        shared = self._shared(ranks) if ranks and ranks.size > 1 else {}
        for leaf in self._flat.leaves:
            self._add(leaf)
            if leaf.name in shared:
                self.request.share_last(*shared[leaf.name])
        self.request.streams = _gpu.current_streams(self._devices)
        self.request.watch(self._watch)

    def start(
        self, engine: _core.Snapshotter, sink: _core.Sink, started: list[_core.Save], *, eager: bool
    ) -> None:
        """Appends the save to `started` with no bytecode in between, so Ctrl-C cannot lose track of it."""
        started.extend(map(engine.save, [self.request], [sink], [eager]))

    def _add(self, leaf: Leaf) -> None:
        name, value, _, _ = leaf
        if isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
        elif isinstance(value, _core.HostTensor):
            self.request.add_host(name, value)
        else:
            array = np.ascontiguousarray(value)
            self._copies.append(array)
            self.request.add(
                name, array.ctypes.data, *arrays.stored_as(value.dtype, value.shape), (), -1, False
            )

    def _add_tensor(self, name: str, given: torch.Tensor) -> None:
        tensor = shards.local(given)
        size = tensor.nbytes
        storage = tensor.untyped_storage()
        if storage.nbytes() == 0 and size:
            raise _core.Error(f"cannot save {name}: its memory has been freed")
        on_gpu = _gpu.holds(tensor)
        in_place = readable(tensor)
        lazy = (
            in_place
            and (on_gpu or size >= _SMALLEST_LAZY_BYTES)
            and (self._blocking or storage.data_ptr() in self._owned)
        )
        cloned = on_gpu and not lazy and size <= self._clone_budget
        if cloned:
            self._clone_budget -= size
            tensor = tensor.detach().clone() if in_place else _tensors.dense(tensor)
        elif not in_place:
            tensor = on_host(tensor)
        if cloned or not in_place:
            # Nobody else can change the copy, so it need not be staged as well.
            given, storage, lazy = tensor, tensor.untyped_storage(), True
        self._devices.add(tensor.get_device())
        if lazy:
            # An inference tensor has no version; any tensor on the same storage keeps that alive.
            watched = _UNCHANGING if given.is_inference() else given
            self._watch.entries.append((name, watched, watched._version, storage, storage.data_ptr()))
        self.request.add(name, *describe(tensor), lazy)

    def _shared(self, ranks: Ranks) -> dict[str, tuple[Any, Any, bool]]:
        """Global shape, offset, and whether this rank stores it, for each tensor that several ranks hold."""
        data_parallel = self._data_parallel_storages(ranks)
        placed: dict[str, tuple[Any, Any]] = {}
        parts = []
        for name, value, replicated, where in self._flat.leaves:
            if where is not None:
                placed[name] = where.shape, where.offset
                parts.append((shards.local(value).nbytes, name, where.replicas))
            elif replicated or (
                isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() in data_parallel
            ):
                shape = (
                    arrays.stored_as(value.dtype, value.shape)[1]
                    if isinstance(value, np.ndarray)
                    else value.shape
                )
                placed[name] = shape, [0] * len(shape)
                parts.append((getattr(value, "nbytes", 1), name, ranks.members))
        writers = shards.choose_writers(parts)
        return {name: (*where, writers[name] == ranks.members[ranks.rank]) for name, where in placed.items()}

    def _data_parallel_storages(self, ranks: Ranks) -> set[int]:
        """DDP's parameters and their optimizer state. Not its buffers, which differ between ranks."""
        replicated: set[torch.Tensor] = set()
        for module in self._flat.modules:
            inner = getattr(module, "_orig_mod", module)
            if isinstance(inner, DistributedDataParallel) and inner.process_group.size() == ranks.size:
                replicated.update(inner._module_parameters)
        found = optimizers.storages(replicated)
        stepped = {each for optimizer in self._flat.optimizers for each in optimizers.parameters(optimizer)}
        # Optimizers that leave some out may be this rank's share, as under ZeRO.
        if all(each in stepped for each in replicated if each.requires_grad):
            for optimizer in self._flat.optimizers:
                found |= optimizers.storages(optimizers.with_state(optimizer, replicated))
        return found - {0}


with torch.inference_mode(False):
    _UNCHANGING = torch.empty(0, device="cpu")
