"""The frozen weights that a PEFT checkpoint leaves out: which they are, and whether they stay the same."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tidemill import _tensors
from tidemill._state import shards
from tidemill.integrations import _trainer_record as record

_SAMPLES = 16


def gathered(tensor: object, *, to_change: bool = False) -> AbstractContextManager[object]:
    """Makes whole a parameter that ZeRO stage 3 has partitioned. Every rank enters."""
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    deepspeed = importlib.import_module("deepspeed")
    context: AbstractContextManager[object] = deepspeed.zero.GatheredParameters(
        [tensor], 0 if to_change else None
    )
    return context


def digests(model: torch.nn.Module, stored: Iterable[str], rank: int) -> dict[str, str]:
    """Of all but `stored`, on rank 0. Every rank calls it, since a weight may have to be gathered."""
    leave_out, found = set(stored), {}
    for key, value in model.state_dict(keep_vars=True).items():
        if (name := record.canonical(key)) in leave_out or not hasattr(value, "dtype"):
            continue
        with gathered(value):
            whole = value.full_tensor() if shards.is_dtensor(value) else value
            if rank == 0:
                found[name] = record.digest(whole)
    return found


def is_quantised(module: torch.nn.Module) -> bool:
    """Whether its own weight is a tensor subclass, or is packed into a buffer as GPTQ's and AWQ's are."""
    weights = (shards.local(each) for each in module._parameters.values() if each is not None)
    if not all(map(_tensors.is_plain, weights)):
        return True
    return "qweight" in module._buffers or "weight_packed" in module._buffers


def is_resized(base: Any) -> bool:
    """Whether the vocabulary differs from that of the model's files. It does not ask the Hub."""
    if not (name := getattr(base, "name_or_path", "")):
        return False
    try:
        published = type(base.config).from_pretrained(name, local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = {getattr(each.get_text_config(), "vocab_size", None) for each in (published, base.config)}
    return len(sizes) > 1


class Watch:
    """Notices a write by the tensor's version counter, or one through `.data` by a few of its values."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._versions = {name: _tensors.version(each) for name, each in tensors.items()}
        self._samples = _sample(tensors)

    def changed(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        """Since the last call. It takes the same names each time."""
        found = {name for name, each in tensors.items() if _tensors.version(each) > self._versions[name]}
        before, self._samples = self._samples, _sample(tensors)
        for names, now in self._samples.items():
            # A model that has been cast or moved is watched anew.
            if (then := before.get(names)) is not None and not torch.equal(then, now.to(then.device)):
                rows = (then != now.to(then.device)).any(dim=1).tolist()
                found.update(name for name, differs in zip(names[1:], rows, strict=True) if differs)
        return found


def _sample(tensors: Mapping[str, torch.Tensor]) -> dict[tuple[str, ...], torch.Tensor]:
    """A row of bytes for each tensor, in one table for each device and dtype, keyed by that and the names."""
    groups: defaultdict[object, dict[str, torch.Tensor]] = defaultdict(dict)
    with torch.no_grad():
        for name, tensor in tensors.items():
            part = shards.local(tensor)
            if (
                (size := part.numel())
                and part.is_contiguous()
                and not (part.is_meta or hasattr(part, "ds_id"))
            ):
                row = part.as_strided((_SAMPLES,), ((size - 1) // (_SAMPLES - 1),))
                groups[part.device, part.dtype][name] = row
        return {
            (str(kind), *rows): torch.stack([*rows.values()]).view(torch.uint8)
            for kind, rows in groups.items()
        }
