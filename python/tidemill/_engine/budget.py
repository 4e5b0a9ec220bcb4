"""Divides the host's memory, once, between the Engine's state and all else that a run holds."""

import warnings
from functools import lru_cache

from tidemill._core import Error
from tidemill._engine import offload
from tidemill._engine.host import Host
from tidemill._engine.memory import Budget, Footprint, Load, MemoryModel

# What a run adds to a process that has imported PyTorch: the tokenizer, kernels' code and scratch space,
# and the checkpoint writers' buffers.
_RUNTIME_BYTES = 100 << 20
# Of the host's memory, what state that could be on disk leaves for errors of estimate.
_MARGIN_SHARE = 0.05
# The step that `tidemill train` takes by default.
_ORDINARY_LOAD = Load(tokens=8192, micro_batch_tokens=4096, seq_len=1024, masked=False)

# A search for advice or for a batch size asks for the same room many times.
_arrange = lru_cache(maxsize=32)(offload.arrange)


def process_budget(
    host_memory: int | None, device: int | None = None, staging: int | None = None, host: Host | None = None
) -> Budget:
    """`host_memory` and `staging` are for all the ranks on a host, and what they hold already counts."""
    host = host or Host.survey()
    staging = None if staging is None else staging // host.ranks
    return Budget((host_memory or host.memory) // host.ranks, device, staging, host.resident + _RUNTIME_BYTES)


def with_offload(model: MemoryModel, load: Load, budget: Budget, update: str) -> Budget:
    """Moves to disk as much of the state as steps of that size need. If that is not enough, all of it."""
    plan = Footprint(model, load, budget._replace(offload=None), update)
    margin = int(_MARGIN_SHARE * budget.host)
    if model.device_type == "cpu":
        # The host's allocator holds on to some of the working tensors that a step has freed.
        margin += plan.working_bytes // 2
    room = budget.host - (plan.host_bytes - plan.offload.memory_bytes) - margin
    if budget.staging and plan.offload.memory_bytes + plan.staging_bytes > room:
        # Once any state is on disk, a save needs no staging.
        room = min(room, plan.offload.memory_bytes - 1)
    chosen = _arrange(model.shares, model.element_bytes, streaming=update == "streaming", room=max(room, 0))
    return budget._replace(offload=chosen)


def host_budget(
    model: MemoryModel, *, host_memory: int | None, on_disk: bool, update: str, host: Host | None = None
) -> Budget:
    """For an Engine made from Python, which does not know its batches yet. Call it before allocating."""
    host = host or Host.survey()
    if host_memory is None and not on_disk:
        return Budget(max(0, host.memory // host.ranks - host.resident), None, None, runtime=0)
    budget = process_budget(host_memory, host=host)
    allowed = f"{budget.host:,}" + f" for each of this host's {host.ranks} ranks" * (host.ranks > 1)
    if on_disk:
        budget = with_offload(model, _ORDINARY_LOAD, budget, update)
    own = Footprint(model, _ORDINARY_LOAD, budget, update).offload.memory_bytes
    own += model.slot_bytes if model.device_type == "cpu" else 0
    if on_disk and own + budget.runtime > budget.host:
        warnings.warn(
            f"with all its state on disk, the Engine still needs {own:,} bytes of host memory for buffers, "
            f"and the rest of the process {budget.runtime:,}, but host_memory is {allowed}",
            stacklevel=2,
        )
    if not on_disk and own + budget.runtime > budget.host:
        raise Error(
            f"the Engine needs {own:,} bytes of host memory and the rest of the process {budget.runtime:,}, "
            f"but host_memory is {allowed}: pass offload_dir to keep the rest on disk, "
            "or raise host_memory"
        )
    return budget
