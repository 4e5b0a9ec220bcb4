"""Finds the live object that a `state_dict()` came from, and remembers what its steps have outdated."""

import gc
import operator
import weakref
from collections.abc import Iterator
from itertools import chain, compress, tee
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tidemill._core import HostTensor
from tidemill._state import optimizers, tree

T = TypeVar("T")

engines: weakref.WeakSet[Any] = weakref.WeakSet()

_KINDS = (Optimizer, LRScheduler, torch.amp.GradScaler, torch.nn.Module)
_found: dict[type, list[weakref.ref[Any]]] = {kind: [] for kind in _KINDS}
# For each optimizer that has stepped: whether its state_dict() has been called since its last step.
_asked: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
# For each ZeroRedundancyOptimizer: a small part of what it had consolidated before its last step.
_outdated: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()


def note_step(optimizer: Optimizer) -> None:
    # A wrapper that skips Optimizer.__init__ may take hooks for its step, and no others.
    if type(optimizer).state_dict is Optimizer.state_dict and "_optimizer_state_dict_post_hooks" in vars(
        optimizer
    ):
        if optimizer not in _asked:
            optimizer.register_state_dict_post_hook(note_asked)
        _asked[optimizer] = False
    if shards := vars(optimizer).get("_all_state_dicts"):
        _outdated[optimizer] = shards[0]["param_groups"]


def note_asked(optimizer: Optimizer, _state: object) -> None:
    if optimizer in _asked:
        _asked[optimizer] = True


def renewed(optimizer: Optimizer) -> dict[str, Any] | None:
    """Its state_dict(), if every one that the program holds is known to be older than its last step."""
    if _asked.get(optimizer, True):
        return None
    state = optimizer.state_dict()
    _asked[optimizer] = False
    return state


def is_consolidated(zero: Any) -> bool:
    """Whether this rank's ZeroRedundancyOptimizer has gathered the others' state since its last step."""
    shards = zero._all_state_dicts
    return bool(shards) and shards[0]["param_groups"] is not _outdated.get(zero)


def engine_of(part: dict[Any, Any]) -> Any:
    """The Engine whose state_dict() this is, or is a dict in. None if there is none."""
    if not engines:
        return None
    if "version" in part and "config" in part and isinstance(part.get("optimizer"), dict):
        part = part["optimizer"]
    if "step" in part and isinstance(part.get("exp_avg"), dict):
        part = part["exp_avg"]
    elif not {HostTensor, torch.Tensor}.issuperset(map(type, part.values())):
        return None
    if type(handle := next(iter(part.values()), None)) is not HostTensor:
        return None
    return next((each for each in engines if each._owns(handle)), None)


def is_of_sharded_engine(part: dict[Any, Any]) -> bool:
    """If so, all of it but the rows of the weights and moments is the same on every rank."""
    return (engine := engine_of(part)) is not None and engine._state.shards.size > 1


def known(kind: type[T]) -> list[T]:
    """The objects of this kind that the last `search` found, and the optimizers that have stepped."""
    alive: list[Any] = [each for reference in _found[kind] if (each := reference()) is not None]
    alive += optimizers.stepped if kind is Optimizer else ()
    return list({id(each): each for each in alive}.values())


@tree.collector_paused()
def search() -> None:
    """Asks the garbage collector for every optimizer, scheduler, scaler and module, which takes a while."""
    kinds = {id(each) for kind in _KINDS for each in _subclasses(kind)}
    # All in one call with no bytecode in it: a thread that is building a tuple fails if we hold that tuple.
    everything, again = tee(chain.from_iterable(map(operator.call, [gc.get_objects])))
    objects = list(compress(everything, map(kinds.__contains__, map(id, map(type, again)))))
    for kind in _KINDS:
        _found[kind] = [weakref.ref(each) for each in objects if isinstance(each, kind)]


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    below: list[type] = type.__subclasses__(kind)
    for each in below:
        yield from _subclasses(each)
