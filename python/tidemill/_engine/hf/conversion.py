"""Between a model's own parameters and the tensors in its Hugging Face files, a few at a time.

The two differ: transformers fuses experts, for one. Only this file imports its private conversion API.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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


def read_pretrained(model: Any, files: Sequence[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """The files' tensors under the names of `model.state_dict()`."""
    homes = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            homes.update(dict.fromkeys(stored.keys(), file))
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected = model.state_dict()
    plain: dict[str, str] = {}
    converted: dict[str, Any] = {}
    unused = set()
    for key in sorted(homes, key=dot_natural_key):  # Experts are stacked in this order.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if name not in expected:
            unused.add(name)
        elif pattern is None:
            plain[name] = key
        else:
            if name not in converted:
                converted[name] = copy.deepcopy(converter_of[pattern])
            converted[name].add_tensor(name, key, pattern, partial(_read, homes[key], key))
    _report_unused(model, unused)

    for name, key in plain.items():
        yield name, _read(homes[key], key)
    for name, converter in converted.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise Error(f"cannot assemble {name} from the weight files: {first_line(error)}") from error
        while results:
            target, value = results.popitem()
            yield target, value[0] if isinstance(value, list) else value


def export_groups(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The names, with those together that go into one stored tensor. To be called before `to_stored`."""
    mapping = get_model_conversion_mapping(model, add_legacy=False)
    model._weight_conversions = [entry for entry in mapping if not isinstance(entry, PrefixChange)]
    renamings, converters = _by_kind([entry.reverse_transform() for entry in model._weight_conversions[::-1]])
    groups = defaultdict(list)
    for name in names:
        groups[rename_source_key(name, renamings, converters, reverse=True)[0]].append(name)
    return list(groups.values())


def to_stored(model: Any, group: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One group's tensors, named and shaped as in the family's published files."""
    return dict(revert_weight_conversion(model, group))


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
            f"the weight files hold {len(info.unexpected_keys)} tensors that this model does not use and "
            f"will not export, such as {min(info.unexpected_keys)}",
            stacklevel=2,
        )
