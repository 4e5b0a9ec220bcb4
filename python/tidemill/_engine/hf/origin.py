"""What an export needs of the model that training began with, kept so that the model may move or go.

Only the tensors that the Engine does not hold, such as a vision tower, stay behind in the source's files.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from tidemill._core import Error
from tidemill._engine.hf import config_files, conversion, models, side_files, source, tokenizer_files
from tidemill._engine.hf.stored import Stored
from tidemill._engine.published import PLAIN, Published
from tidemill._tensors import dtype_name

_SAMPLE_ELEMENTS = 2048


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A run's checkpoints store these fields, so docs/layouts.md specifies them."""

    name: str
    folder: str
    files: side_files.Files
    # The source's names for the tensors that the Engine holds. None if they are not known.
    tensors: list[str] | None = None
    # The source's other tensors, each with a digest.
    unused: dict[str, str] = field(default_factory=dict)
    # The dtype of each of `tensors` that is exported as it came: Gemma 3's vision tower.
    kept_dtypes: dict[str, str] = field(default_factory=dict)
    # Those of `tensors` whose last two dimensions transformers swaps as it loads, but not as it saves.
    transposed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    complete: bool = True
    # Only if training used another than the source's.
    chat_template: str | None = None
    # Whether the tokenizer is known to be the one that training used, so that nobody will save another.
    settled: bool = False

    @classmethod
    def of(cls, found: source.Source, model: Any) -> Self:
        """`model` is the transformers model that the source's weights load into."""
        stored = found.stored
        match = conversion.match(model, stored.keys)
        used = match.used
        vision = {key: stored.form(key) for key in sorted(used) if models.is_vision(key)}
        files, left_out, complete = side_files.read(found.name, found.folder)
        weights = {source.WEIGHTS_INDEX, *(file.name for file in found.weight_files)}
        return cls(
            name=found.name,
            folder=str(found.folder.absolute()),
            files=files,
            tensors=sorted(used),
            unused={key: _digest(stored.read(key)) for key in sorted(stored.keys - used)},
            kept_dtypes={
                key: dtype_name(form.parts[0].dtype) for key, form in vision.items() if form.scheme == PLAIN
            },
            transposed=_transposed(match, stored, model),
            left_out=[name for name in left_out if name not in weights],
            complete=complete,
        )

    def trained_with(self, chat_template: str | None, stop_tokens: Iterable[int]) -> Self:
        files = config_files.with_stop_tokens(self.files, stop_tokens)
        if chat_template is not None:
            files = tokenizer_files.with_template(files, chat_template)
        return replace(self, files=files, chat_template=chat_template, settled=True)

    def unused_tensors(self, folder: str | Path) -> dict[str, Published] | None:
        """None unless the model in `folder` has them all, unchanged. They stay readable if it then goes."""
        if not self.unused:
            return {}
        if not Path(folder).is_dir():
            return None
        config = source.config_from_text(side_files.as_text(self.files[side_files.CONFIG]))
        try:
            stored = Stored(source.weight_files(str(folder)), config)
            found = {key: stored.read(key) for key in stored.keys & self.unused.keys()}
        except (Error, OSError, SafetensorError):
            return None
        return found if {key: _digest(each) for key, each in found.items()} == self.unused else None


def _transposed(match: conversion.Match, stored: Stored, model: Any) -> list[str]:
    """Qwen3-VL-MoE's experts, as published. transformers 4 and vLLM read them only that way round."""
    weights = model.state_dict()
    return [
        key
        for key, (name, _) in match.converted.items()
        if key == name and (shape := stored.form(key).shape) != weights[name].shape
        if len(shape) == 3 and shape == weights[name].mT.shape
    ]


def _digest(weight: Published) -> str:
    digest = hashlib.sha256(str(list(weight.shape)).encode())
    for flat in (part.reshape(-1) for part in weight.parts):
        for sample in (flat[:_SAMPLE_ELEMENTS], flat[-_SAMPLE_ELEMENTS:]):
            digest.update(sample.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:32]
