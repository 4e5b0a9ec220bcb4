"""The optimizer steps that have begun and not ended. A save of their tensors would mix two steps."""

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType

import torch
from torch.optim import Optimizer

from tidemill._core import Error
from tidemill._state import optimizers
from tidemill._state.flatten import Flattened

# By the optimizer's id: itself, and the id of its `state`, which load_state_dict replaces. A step that raises
# stays here until the next one ends.
begun: dict[int, tuple[weakref.ref[Optimizer], int]] = {}
# PyTorch's wrapper, which calls the hooks and the step itself.
_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# The wrappers of these libraries update nothing themselves, and Lightning's runs forward and backward.
_ONLY_DELEGATE = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


class Torn(Error):
    pass


def begin(optimizer: Optimizer) -> None:
    key = id(optimizer)
    begun[key] = weakref.ref(optimizer, lambda _: begun.pop(key, None)), id(getattr(optimizer, "state", None))


def end(optimizer: Optimizer) -> None:
    begun.pop(id(optimizer), None)


def depth(optimizer: Optimizer) -> int:
    """How many calls of its step this thread is inside."""
    return sum(_calls_step(frame, optimizer) for frame in _stack())


def unfinished() -> list[Optimizer]:
    found = ((reference(), state) for reference, state in tuple(begun.values()))
    hooked = [each for each, state in found if each is not None and id(getattr(each, "state", None)) == state]
    return [*hooked, *filter(None, map(_unhooked, sys._current_frames().values()))]


def _unhooked(innermost: FrameType) -> Optimizer | None:
    """A wrapper such as Lookahead, which skips Optimizer.__init__ and so runs no hooks, if a thread is in its
    own part of a step."""
    for frame in _stack(innermost):
        if frame.f_code is _WRAPPER:
            break
        if frame.f_code.co_name == "step" and isinstance(optimizer := frame.f_locals.get("self"), Optimizer):
            delegates = frame.f_globals.get("__name__", "").startswith(_ONLY_DELEGATE)
            if not delegates and not getattr(type(optimizer).step, "hooked", False):
                return optimizer
    return None


def includes(flat: Flattened, stepping: list[Optimizer], what: str) -> bool:
    """Whether the state has a part in these steps, which were `unfinished` before it was walked. That is
    refused, except to a step's own hooks."""
    found = False
    for optimizer in stepping:
        saved = optimizers.storages(leaf.value for leaf in flat.leaves if torch.is_tensor(leaf.value)) - {0}
        inner = optimizers.innermost(optimizer)
        known = hasattr(inner, "param_groups") and hasattr(inner, "state")
        owned = optimizers.storages(
            optimizers.with_state(inner, optimizers.parameters(inner)) if known else ()
        )
        if optimizer not in flat.optimizers and not saved & owned:
            continue
        found = True
        if not _in_a_hook(optimizer):
            raise Torn(
                f"cannot save {what}: {type(optimizer).__name__}.step() is running or was cut short by an "
                "exception, so some parameters may be updated and others not. Save between steps; to do so "
                "on a signal, give the Checkpointer stop_signals= and ask should_stop() after each step"
            )
    return found


def _stack(innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calls_step(frame: FrameType, optimizer: Optimizer) -> bool:
    return frame.f_code is _WRAPPER and frame.f_locals.get("self") is optimizer


def _handles_a_signal(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    return any(
        each is frame.f_back for each in (*map(values.get, names), *(more if type(more) is tuple else ()))
    )


def _in_a_hook(optimizer: Optimizer) -> bool:
    """Whether the caller is one of the step's hooks, which run before or after the whole update."""
    for frame in _stack():
        if frame.f_back is None or _handles_a_signal(frame):
            break
        if _calls_step(frame.f_back, optimizer):
            # By name, since torch.compile replaces the code.
            step = getattr(frame.f_back.f_locals["func"], "__code__", frame.f_code)
            return frame.f_code.co_qualname != step.co_qualname
    return False
