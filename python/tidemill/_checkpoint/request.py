"""The one way from tensors to the snapshot engine: what is read in place, copied and kept alive."""

from typing import Any

import numpy as np
import torch

from tidemill import _core, _gpu, _tensors
from tidemill._checkpoint.options import Encoding
from tidemill._state import arrays, shards, tree
from tidemill._state.flatten import Leaf

# Below this, copying a host tensor at once costs less than watching it.
_SMALLEST_LAZY_BYTES = 4096
# Up to this much of what is not lazy is copied on its GPU, so that `save` need not wait for the GPU. These
# are the only copies that a save makes there.
_MOST_CLONED_BYTES = 64 << 20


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
    def __init__(
        self, metadata: str, leaves: list[Leaf], *, owned: set[int] | None = None, blocking: bool = False
    ) -> None:
        """A lazy save reads the `owned` storages in place, and a `blocking` one, which is waited for, all."""
        self.request = _core.Request()
        self.request.metadata = metadata
        self._owned, self._blocking = owned or set(), blocking
        self._clone_budget = 0 if owned is None else _MOST_CLONED_BYTES
        # The name of a tensor in each owned storage that is read in place.
        self.lazy: dict[int, str] = {}
        self._watch = _Watch()
        self._alive: list[object] = [leaves]
        self._devices: set[int] = set()
        for leaf in leaves:
            add = self._add_tensor if isinstance(leaf.value, torch.Tensor) else self._add_other
            add(leaf.name, leaf.value)
            if leaf.share:
                self.request.share_last(*leaf.share)
        self.request.streams = _gpu.current_streams(self._devices)
        self.request.watch(self._watch)

    def start(
        self, engine: _core.Snapshotter, sink: _core.Sink, started: list[_core.Save], *, eager: bool
    ) -> None:
        """Appends the save to `started` with no bytecode in between, so Ctrl-C cannot lose track of it."""
        started.extend(map(engine.save, [self.request], [sink], [eager]))

    def _add_other(self, name: str, value: Any) -> None:
        if isinstance(value, _core.HostTensor):
            self.request.add_host(name, value)
        else:
            array = np.asarray(value, order="C")
            self._alive.append(array)
            self.request.add(name, *arrays.describe(array), False)

    def _add_tensor(self, name: str, given: torch.Tensor) -> None:
        tensor = shards.local(given)
        size, storage = tensor.nbytes, tensor.untyped_storage()
        if storage.nbytes() == 0 and size:
            raise _core.Error(f"cannot save {name}: its memory has been freed")
        address = storage.data_ptr()
        lazy = self._blocking or address in self._owned
        if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
            lazy = lazy and size >= _SMALLEST_LAZY_BYTES
            copy = None
        else:
            copy = self._copy(tensor, lazy)
            self._devices.add((tensor if copy is None else copy).get_device())
        if copy is not None:
            # Nobody else can change the copy, so it need not be staged as well.
            given = tensor = copy
            storage, lazy = copy.untyped_storage(), True
            address = storage.data_ptr()
        elif lazy:
            self.lazy[address] = name
        if lazy:
            # An inference tensor has no version; any tensor on the same storage keeps that alive.
            watched = _UNCHANGING if given.is_inference() else given
            self._watch.entries.append((name, watched, watched._version, storage, address))
        self.request.add(name, *_tensors.describe(tensor), lazy)

    def _copy(self, tensor: torch.Tensor, lazy: bool) -> torch.Tensor | None:
        """None if it is to be read where it lies."""
        in_place = _tensors.readable(tensor)
        if _gpu.holds(tensor) and not (in_place and lazy) and tensor.nbytes <= self._clone_budget:
            self._clone_budget -= tensor.nbytes
            return tensor.detach().clone() if in_place else _tensors.dense(tensor)
        return None if in_place else _tensors.on_host(tensor)


def save_now(metadata: str, leaves: list[Leaf], encoding: Encoding, sink: _core.Sink) -> None:
    """Saves and waits. No optimizer fences it, so it may run beside training if the tensors are copies."""
    snapshotter, prepared = encoding.snapshotter(), Prepared(metadata, leaves, blocking=True)
    started: list[_core.Save] = []
    try:
        prepared.start(snapshotter, sink, started, eager=False)
    finally:
        for each in started:  # It reads the tensors in place, so even an interrupt waits.
            each.result()
    _gpu.warn(snapshotter.take_warnings(), stacklevel=4)


with torch.inference_mode(False):
    _UNCHANGING = torch.empty(0, device="cpu")
