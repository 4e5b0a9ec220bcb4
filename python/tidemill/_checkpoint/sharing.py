"""Finds the tensors that several ranks hold, and gives each part to one rank to store."""

from collections import defaultdict

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error, HostTensor
from tidemill._state import arrays, optimizers, shards, tree
from tidemill._state.flatten import Flattened


@tree.collector_paused()
def share_out(flat: Flattened, ranks: Ranks) -> None:
    """Sets the `share` of each such leaf."""
    data_parallel = _data_parallel_storages(flat, ranks.size)
    placed, parts = [], []
    for leaf in flat.leaves:
        value = leaf.value
        if type(value) is HostTensor and value.ranks:  # It carries its own place.
            if set(value.ranks) != set(ranks.members):
                raise Error(f"cannot save {leaf.name}: {shards.needs_its_group(value.ranks)}")
        elif (where := leaf.placement) and len(where.replicas) == 1:
            leaf.share = where.shape, where.boxes[0].offset, True
        elif where:
            placed.append((leaf, where.shape, where.boxes[0].offset))
            parts.append((shards.local(value).nbytes, leaf.name, where.replicas))
        elif leaf.replicated or (
            data_parallel and torch.is_tensor(value) and value.untyped_storage().data_ptr() in data_parallel
        ):
            shape = (
                arrays.stored_as(value.dtype, value.shape)[1]
                if isinstance(value, np.ndarray)
                else value.shape
            )
            placed.append((leaf, tuple(shape), (0,) * len(shape)))
            parts.append((getattr(value, "nbytes", 1), leaf.name, ranks.members))
    writers = _choose_writers(parts)
    for leaf, whole, offset in placed:
        leaf.share = whole, offset, writers[leaf.name] == ranks.members[ranks.rank]


def _choose_writers(parts: list[tuple[int, str, tuple[int, ...]]]) -> dict[str, int]:
    """Gives each (bytes, name, replicas) to the replica with the least so far, the same on each."""
    loads: defaultdict[tuple[int, ...], defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
    writers = {}
    for size, name, replicas in sorted(parts, reverse=True):
        load = loads[replicas]
        writer = replicas[len(load)] if len(load) < len(replicas) else min(load, key=load.__getitem__)
        load[writer] += size
        writers[name] = writer
    return writers


def _data_parallel_storages(flat: Flattened, ranks: int) -> set[int]:
    """DDP's parameters and their optimizer state. Not its buffers, which differ between ranks."""
    replicated: set[torch.Tensor] = set()
    for module in flat.modules:
        inner = getattr(module, "_orig_mod", module)
        if isinstance(inner, DistributedDataParallel) and inner.process_group.size() == ranks:
            replicated.update(inner._module_parameters)
    if not replicated:
        return set()
    found = optimizers.storages(replicated)
    stepped = {each for optimizer in flat.optimizers for each in optimizers.parameters(optimizer)}
    # Optimizers that leave some out may be this rank's share, as under ZeRO.
    if all(each in stepped for each in replicated if each.requires_grad):
        for optimizer in flat.optimizers:
            found |= optimizers.storages(optimizers.with_state(optimizer, replicated))
    return found - {0}
