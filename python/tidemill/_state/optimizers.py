"""What PyTorch's optimizers own, and so what may be read lazily: nothing else is sure to be fenced."""

import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.optim import Optimizer

from tidemill import _tensors
from tidemill._state.shards import local

# Every optimizer that has stepped, so that a state of bare state_dict()s is lazy too.
stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# A framework may step an optimizer on flat copies or shards, and then update the model from them. Its
# integration fences all of that, and lists here what changes at no other time.
claimed: weakref.WeakKeyDictionary[Optimizer, Callable[[], list[torch.Tensor]]] = weakref.WeakKeyDictionary()


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside the wrappers of accelerate and Lightning."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def with_state(optimizer: Optimizer, chosen: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Each of these parameters, and its tensors in the optimizer's state."""
    state = optimizer.state
    for parameter in chosen:
        yield parameter
        for value in (state.get(parameter) or {}).values():
            if isinstance(value, torch.Tensor):
                yield value


def storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The addresses of the storages behind these tensors."""
    return {part.untyped_storage().data_ptr() for part in map(local, tensors) if _tensors.is_plain(part)}


def _frees_storage(parameter: torch.Tensor) -> bool:
    """FSDP1 and DeepSpeed free a parameter's memory in mid-step, whoever holds the tensor."""
    marks = parameter.__dict__
    return "_fsdp_flattened" in marks or "_is_flat_param" in marks or "ds_id" in marks


def owned(in_state: Iterable[Optimizer]) -> list[torch.Tensor]:
    """The tensors that only a fenced step is known to change."""
    everyone = {*in_state, *stepped}
    # A schedule-free optimizer rewrites the weights in its train() and eval().
    switched = {
        id(each) for optimizer in everyone if hasattr(optimizer, "eval") for each in parameters(optimizer)
    }
    tensors: list[torch.Tensor] = []
    for optimizer in everyone:
        if optimizer in claimed:
            tensors += claimed[optimizer]()
            continue
        chosen = [each for each in parameters(optimizer) if id(each) not in switched]
        # An optimizer that skips Optimizer.__init__ never runs the hook that fences.
        if getattr(type(optimizer).step, "hooked", False) and not any(map(_frees_storage, chosen)):
            tensors += with_state(optimizer, chosen)
    return tensors
