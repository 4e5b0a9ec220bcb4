"""Which of a DeepSpeed engine's tensors may be read after a save has returned, and the fence for them."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tidemill._checkpoint import pending
from tidemill._state import optimizers

# Each of these overwrites or frees the state. True if a training loop may call it after every save.
_WRITERS = {"offload_states": True, "reload_states": True, "load_checkpoint": False}
# What safe_set_full_fp32_param and its kin call: on the optimizer under stage 3, and else on the parameter.
_SETTERS = ("set_full_hp_param", "set_local_hp_param")
# On the engine, and as ids, since weak references are cleared before a finaliser runs.
_QUEUES = "_tidemill_queues"

_fenced: weakref.WeakSet[Any] = weakref.WeakSet()
# An engine whose step or load raises stays here until it completes a step, or is restored.
changing: weakref.WeakSet[Any] = weakref.WeakSet()


def install(engine: Any) -> None:
    if engine in _fenced:
        return
    _fenced.add(engine)
    # Not `step`, which does nothing during gradient accumulation. This runs after an overflow too.
    engine._take_model_step = _step_behind_fence(engine, engine._take_model_step)
    for name, loop in _WRITERS.items():
        if hasattr(type(engine), name):
            setattr(engine, name, _BehindFence(getattr(engine, name), loop))
    engine.destroy = functools.partial(_destroy_behind_fence, engine, engine.destroy)
    reference = weakref.ref(engine)
    optimizers.claimed[_inner(engine)] = lambda: [] if (alive := reference()) is None else _unchanging(alive)


def begin_save(engine: Any) -> None:
    # The queue that is saving is among these. Any that saved the engine before and is not has ended.
    vars(engine)[_QUEUES] = tuple(map(id, tuple(pending.unsettled)))
    # Each time, since DeepSpeed gives the parameters new methods when it loads a checkpoint.
    for owner in [engine.optimizer] if engine.zero_optimization_partition_weights() else engine.param_names:
        for name in _SETTERS:
            if (method := getattr(owner, name, None)) is not None and type(method) is not _BehindFence:
                setattr(owner, name, _BehindFence(method, loop=True))


def _step_behind_fence(engine: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def fenced(*args: Any, **kwargs: Any) -> Any:
        # In this order, so that a save on another thread either is refused or is fenced.
        changing.add(engine)
        pending.fence_all(loop=True)
        result = step(*args, **kwargs)
        changing.discard(engine)
        return result

    return fenced


def _destroy_behind_fence(engine: Any, destroy: Callable[[], None]) -> None:
    """It frees pinned memory, whoever holds the tensor. The engine's finaliser calls it too, at any time, so
    this leaves other engines' saves and their probation alone."""
    queues = [each for each in tuple(pending.unsettled) if id(each) in vars(engine).get(_QUEUES, ())]
    # The collector may run on a save's own thread, which must not wait. Each buffer has a finaliser as well.
    if queues and gc.is_finalized(engine) and threading.current_thread() is not threading.main_thread():
        return
    for queue in queues:
        queue.fence(False)
    destroy()


class _BehindFence:
    def __init__(self, method: Callable[..., Any], loop: bool) -> None:
        self.__wrapped__, self._loop = method, loop

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pending.fence_all(loop=self._loop)
        return self.__wrapped__(*args, **kwargs)


def _inner(engine: Any) -> Any:
    return optimizers.innermost(engine.optimizer)


def _unchanging(engine: Any) -> list[torch.Tensor]:
    """What only the engine's step writes to. Frozen parameters are left out: they may be an EMA."""
    inner = _inner(engine)
    # DeepSpeed may update Muon's momentum during backward. A schedule-free optimizer's eval() writes weights.
    if hasattr(inner, "eval") or any(group.get("use_muon") for group in inner.param_groups):
        return []
    tensors = [*optimizers.parameters(inner), *getattr(engine.optimizer, "fp32_partitioned_groups_flat", ())]
    # Stage 3 empties the groups between steps, and gives a second optimizer what it has not offloaded.
    for optimizer in (inner, getattr(engine.optimizer, "backup_optimizer", None)):
        for state in () if optimizer is None else optimizer.state.values():
            tensors += filter(torch.is_tensor, state.values())
    if not engine.zero_optimization_partition_weights():
        tensors += (each for each in engine.param_names if each.requires_grad)
    return list({id(each): each for each in tensors}.values())
