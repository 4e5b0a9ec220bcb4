"""The Trainer's state under DeepSpeed: the engine's, and the weights that the engine leaves out."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper

from tidemill import _core
from tidemill._checkpoint.ranks import Ranks
from tidemill._state import tree
from tidemill._state.loader import Loader
from tidemill._state.reader import read_tree
from tidemill.integrations import _deepspeed_state
from tidemill.integrations._trainer_frozen import gathered

KEY = "deepspeed"

refuse_unsupported = _deepspeed_state.refuse_unsupported


def own_scheduler(scheduler: Any) -> dict[str, Any]:
    """The Trainer's, unless the engine holds it."""
    return {} if isinstance(scheduler, DeepSpeedSchedulerWrapper) else {"scheduler": scheduler}


def engine_state(engine: Any, *, has_adapters: bool) -> dict[str, Any]:
    return {KEY: _deepspeed_state.capture(engine, exclude_frozen_parameters=has_adapters)}


def restore_engine(engine: Any, reader: _core.Reader, ranks: Ranks, *, has_adapters: bool) -> None:
    _deepspeed_state.restore(engine, reader, KEY, load_module_strict=not has_adapters, ranks=ranks)


def on_rank_0(tensors: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Whole tensors there, and nothing on the other ranks."""
    found: dict[int, Any] = {}
    for each in tensors.values():
        if id(each) not in found:
            with gathered(each):
                if torch.is_tensor(each) and rank == 0:
                    found[id(each)] = (
                        each.detach().to("cpu", copy=True) if hasattr(each, "ds_id") else each.detach()
                    )
                else:
                    found[id(each)] = each
    return {name: found[id(each)] for name, each in tensors.items()} if rank == 0 else {}


def fill(tensors: Mapping[str, Any], reader: _core.Reader, key: str) -> None:
    """From what `on_rank_0` gave, with one tensor in memory at a time."""
    saved = tree.children(tree.children(read_tree(reader)).get(key))
    for name, live in tensors.items():
        if not torch.is_tensor(live):
            continue
        if name not in saved:
            raise tree.Mismatch(f"cannot restore {reader.path}: it has no {key}/{name}")
        loader = Loader(reader, 0)
        loader.want(saved[name])
        loader.read()
        value = loader.build(saved[name])
        with gathered(live, to_change=True):
            if value.shape != live.shape:
                raise tree.Mismatch(
                    f"cannot restore {reader.path}: {key}/{name} is {list(live.shape)} here, and "
                    f"{list(value.shape)} in the checkpoint"
                )
            live.detach().copy_(value)
