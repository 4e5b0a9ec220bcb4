"""Carries out one rank's plan for dcp.load."""

import io
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from tidemill import _core, _tensors
from tidemill._core import Error
from tidemill._state import shards, tree
from tidemill._state.loader import Loader
from tidemill.integrations._dcp_contents import Entry

# How much a load may set aside for tensors that it cannot read in place, beyond the last one.
_MOST_ASIDE_BYTES = 256 << 20


def read_items(
    reader: _core.Reader, items: list[tuple[ReadItem, Entry]], planner: LoadPlanner, *, is_dcps: bool
) -> None:
    # Another planner may hand out the same buffer for each item.
    alone = type(planner).resolve_tensor is not DefaultLoadPlanner.resolve_tensor
    for rank in sorted({entry.rank for _, entry in items}):
        batch = _Batch(loader := Loader(reader, rank), planner)
        values = []
        for item, entry in (each for each in items if each[1].rank == rank):
            if isinstance(entry.node, tree.Stored) and (is_dcps or tree.is_tensor(entry.node)):
                batch.add(item, entry.node.name)
            else:
                loader.want(entry.node)
                values.append((item, entry))
            if alone or batch.aside_bytes > _MOST_ASIDE_BYTES:
                batch.read()
        batch.read()
        for item, entry in values:
            planner.load_bytes(item, _pickled(item, entry, loader, planner))


def _pickled(item: ReadItem, entry: Entry, loader: Loader, planner: LoadPlanner) -> io.BytesIO:
    """A planner takes other values only as torch.save's bytes. These are made here, and not read."""
    name = item.dest_index.fqn
    live = getattr(planner, "state_dict", {}).get(name)
    if shards.is_dtensor(live):
        raise Error(f"cannot load {name} into a DTensor: it is no plain tensor; use Checkpointer.restore")
    wants_names = isinstance(live, list) and any(isinstance(each, str) for each in live)
    value = entry.as_names if wants_names and entry.as_names else loader.build(entry.node)
    try:
        torch.save(value, stream := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Error(f"cannot hand {name} to DCP: {error}; use Checkpointer.restore") from None
    stream.seek(0)
    return stream


class _Batch:
    """Items that are read together, so that small ones share requests and threads."""

    def __init__(self, loader: Loader, planner: LoadPlanner) -> None:
        self._loader, self._planner = loader, planner
        self._items: list[tuple[Any, torch.Tensor | None, torch.Tensor]] = []
        self._storages: set[int] = set()
        self.aside_bytes = 0

    def add(self, item: Any, name: str) -> None:
        stored_dtype, shape = self._loader.stored(name)
        dtype, target, offset = _tensors.torch_dtype(stored_dtype), None, None
        if item.type != LoadItemType.BYTE_IO:
            # The metadata shows each tensor as one chunk, so this offset is in the whole tensor.
            target, offset = self._planner.resolve_tensor(item).detach(), item.storage_offsets
            if (shape := list(target.shape)) != list(item.lengths):
                raise Error(
                    f"cannot load {name}: the plan reads {list(item.lengths)} into a tensor of {shape}"
                )
        if type(target) is torch.Tensor and target.dtype == dtype and target.data_ptr():
            # Two threads must not decode into the same memory, as they would for tied weights.
            if (buffer := target).untyped_storage().data_ptr() in self._storages:
                self.read()
            self._storages.add(buffer.untyped_storage().data_ptr())
        else:  # DCP converts a dtype that differs.
            buffer = torch.empty(shape, dtype=dtype, device="cpu")
            self.aside_bytes += buffer.nbytes
        self._loader.into(name, buffer, offset)
        self._items.append((item, target, buffer))

    def read(self) -> None:
        items, self._items, self._storages, self.aside_bytes = self._items, [], set(), 0
        self._loader.read()
        for item, target, buffer in items:
            if target is None:
                self._planner.load_bytes(item, io.BytesIO(buffer.numpy().tobytes()))
            else:
                self._planner.commit_tensor(item, target if buffer is target else target.copy_(buffer))
