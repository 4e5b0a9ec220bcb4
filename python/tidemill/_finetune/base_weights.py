"""Reads the frozen weights that a checkpoint leaves out from the model that training began with."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedConfig

from tidemill import Error
from tidemill._engine.adapter import Read
from tidemill._engine.base import Base, digest
from tidemill._engine.hf import source, vocabulary
from tidemill._engine.hf.conversion import Pretrained
from tidemill._engine.hf.skeleton import Skeleton


def completing(read: Read, base: Base, config: PreTrainedConfig, places: Iterable[str]) -> Read:
    """Returns a `read` that has the base's weights too, and checks each against the checkpoint's digest."""
    found = _find(base, places)
    skeleton = Skeleton(config)
    weights = {weight.name: weight for weight in skeleton.weights}
    files = Pretrained(skeleton.model, found.stored)

    def complete(name: str) -> torch.Tensor:
        if name not in base.digests:
            return read(name)
        stored = next((each for each in weights[name].names if each in files.forms), None)
        weight = files.read(stored) if stored else None
        if weight is None or digest(weight) != base.digests[name]:
            raise Error(f"cannot export the checkpoint: {base.refusal(found.name, name)}, with --model")
        values = weight.values()
        grown = vocabulary.fit(values, weights[name].shape, vocabulary.size(found.config))
        return grown.to(values.dtype).to(torch.float32, copy=True)

    return complete


def _find(base: Base, places: Iterable[str]) -> source.Source:
    reason = "it was made from random weights"
    for place in filter(None, places):
        try:
            return source.resolve(place)
        except Error as error:
            reason = str(error)
    raise Error(
        f"cannot export the checkpoint without the frozen weights of its base model: {reason}. "
        "--model NAME|DIR says where that is now"
    )
