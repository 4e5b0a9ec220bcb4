"""Accelerate turns FSDP on only for accelerators, although FSDP2 runs on the CPU under gloo."""

from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

_initialise = AcceleratorState.__init__


def allow_fsdp_on_the_cpu() -> None:
    """For the rest of this process."""

    def initialise(state: Any, *args: Any, **kwargs: Any) -> None:
        _initialise(state, *args, **kwargs)
        if kwargs.get("fsdp_plugin") is not None and state.distributed_type == DistributedType.MULTI_CPU:
            state.fsdp_plugin = kwargs["fsdp_plugin"]
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialise
