"""Between a model's own parameters and the tensors in its Hugging Face files, a few at a time.

The two differ: transformers fuses experts, for one. Only this file imports its private conversion API.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tidemill._core import Error
from tidemill._engine.hf.source import first_line
from tidemill._engine.hf.versions import importing_internals

with importing_internals():
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        PrefixChange,
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
        revert_weight_conversion,
    )


@dataclass
class Match:
    """What becomes of each of the files' tensors. A key is a name in the files, and a name is the model's."""

    transforms: list[Any]
    plain: dict[str, str] = field(default_factory=dict)
    # The name, and the converter's pattern that matched.
    converted: dict[str, tuple[str, str]] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)

    @property
    def used(self) -> set[str]:
        return {*self.plain, *self.converted}


def homes(files: Iterable[Path]) -> dict[str, Path]:
    """The file that holds each key."""
    found = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            found.update(dict.fromkeys(stored.keys(), file))
    return found


def match(model: Any, keys: Iterable[str]) -> Match:
    found = Match(get_model_conversion_mapping(model))
    renamings, converters = _by_kind(found.transforms)
    expected = model.state_dict()
    for key in sorted(keys, key=dot_natural_key):  # Experts are stacked in this order.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if name not in expected:
            found.unused[key] = name
        elif pattern is None:
            found.plain[key] = name
        else:
            found.converted[key] = name, pattern
    return found


def read_pretrained(model: Any, files: Sequence[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """The files' tensors under the names of `model.state_dict()`."""
    file_of = homes(files)
    found = match(model, file_of)
    converter_of = {
        pattern: each for each in _by_kind(found.transforms)[1] for pattern in each.source_patterns
    }
    converted: dict[str, Any] = {}
    for key, (name, pattern) in found.converted.items():
        if name not in converted:
            converted[name] = copy.deepcopy(converter_of[pattern])
        converted[name].add_tensor(name, key, pattern, partial(_read, file_of[key], key))
    _report_unused(model, set(found.unused.values()))

    for key, name in found.plain.items():
        yield name, _read(file_of[key], key)
    for name, converter in converted.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise Error(f"cannot assemble {name} from the weight files: {first_line(error)}") from error
        while results:
            target, value = results.popitem()
            yield target, value[0] if isinstance(value, list) else value


class Naming:
    """Stores a model's tensors under a source's `keys`, or without any as the family's published files do.

    `aliases` gives the one name that stands for each name of a tied parameter.
    """

    def __init__(self, model: Any, keys: Iterable[str] | None, aliases: dict[str, str]) -> None:
        self._model = model
        self._keys_of = defaultdict(list)
        self._converted: dict[str, str] = {}
        if keys is None:
            mapping = get_model_conversion_mapping(model, add_legacy=False)
            model._weight_conversions = [entry for entry in mapping if not isinstance(entry, PrefixChange)]
            return
        found = match(model, keys)
        model._weight_conversions = [entry for entry in found.transforms if entry.was_used()]
        for key, name in found.plain.items():
            self._keys_of[aliases.get(name, name)].append(key)
        self._converted = {self._unprefixed(key): key for key in found.converted}

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """The names, with those together that go into one stored tensor."""
        reverse = [entry.reverse_transform() for entry in self._model._weight_conversions[::-1]]
        renamings, converters = _by_kind(reverse)
        groups = defaultdict(list)
        for name in names:
            keys = self._keys_of.get(name) or rename_source_key(name, renamings, converters, reverse=True)
            groups[keys[0]].append(name)
        return list(groups.values())

    def to_stored(self, group: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """One group's tensors, named and shaped as in the files."""
        if plain := {key: tensor for name, tensor in group.items() for key in self._keys_of.get(name, ())}:
            return plain
        stored = revert_weight_conversion(self._model, group)
        return {self._converted.get(self._unprefixed(key), key): tensor for key, tensor in stored.items()}

    def _unprefixed(self, key: str) -> str:
        """transformers adds or removes this prefix as it loads, and has no transform that undoes that."""
        return key.removeprefix(f"{self._model.base_model_prefix}.")


def _by_kind(mapping: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    return renamings, [entry for entry in mapping if isinstance(entry, WeightConverter)]


def _read(file: Path, key: str) -> torch.Tensor:
    # Opened anew for each tensor, or the file's mapped pages would add up to a second copy of the model.
    try:
        with safe_open(file, "pt") as stored:
            tensor: torch.Tensor = stored.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot read {key} from {file}: {first_line(error)}") from None
    if tensor.is_floating_point() and tensor.element_size() < 2:
        raise Error(f"{key} in {file} is quantised ({tensor.dtype}); training needs full-precision weights")
    return tensor


def _report_unused(model: Any, names: set[str]) -> None:
    info = SimpleNamespace(missing_keys=set(), unexpected_keys=names)
    model._adjust_missing_and_unexpected_keys(info)
    if info.unexpected_keys:
        warnings.warn(
            f"the weight files hold {len(info.unexpected_keys)} tensors that this model does not use, such "
            f"as {min(info.unexpected_keys)}; they are not trained, and an export copies them from there",
            stacklevel=2,
        )
