"""Between a model's own parameters and the tensors in its Hugging Face files, a few at a time.

The two differ: transformers fuses experts, for one. Only this file imports its private conversion API.
"""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from tidemill._core import Error
from tidemill._engine.hf.source import first_line
from tidemill._engine.hf.stored import Stored
from tidemill._engine.hf.versions import importing_internals
from tidemill._engine.published import FP8, Published, Stack, plain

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

_MOVE_WHOLE_BLOCKS = ("MergeModulelist", "Concatenate")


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


class Pretrained:
    """The files' tensors under the names of `model.state_dict()`, each in the form it was published in."""

    def __init__(self, model: Any, stored: Stored) -> None:
        self._model, self._stored = model, stored
        self._match = found = match(model, stored.keys)
        self._converter_of = {
            pattern: each for each in _by_kind(found.transforms)[1] for pattern in each.source_patterns
        }
        # The keys that go into each conversion, by the first name that comes out.
        self._inputs: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for key, (name, pattern) in found.converted.items():
            self._inputs[name].append((key, pattern))
        for key in found.used:
            stored.require_values(key)
        self._key_of = {name: key for key, name in found.plain.items()}
        self.forms = {name: stored.form(key) for name, key in self._key_of.items()}
        self._conversion_of: dict[str, str] = {}
        for first in self._inputs:
            forms = self._convert(first, stored.form)
            self.forms |= forms
            self._conversion_of |= dict.fromkeys(forms, first)

    def read(self, name: str) -> Published:
        if name in self._conversion_of:
            return self._convert(self._conversion_of[name], self._stored.read)[name]
        return self._stored.read(self._key_of[name])

    def __iter__(self) -> Iterator[tuple[str, Published]]:
        for name, found in self.lazily():
            yield name, found.whole() if isinstance(found, Stack) else found
            del found

    def lazily(self) -> Iterator[tuple[str, Published | Stack]]:
        """Fused experts are left unread, since a rank needs only some of them."""
        _report_unused(self._model, set(self._match.unused.values()))
        self._stored.report_unneeded()
        for key, name in self._match.plain.items():
            yield name, self._stored.read(key)
        for first in self._inputs:
            if self._is_stack(first):
                yield first, Stack(self.forms[first], partial(self._stacked, first))
                continue
            results = self._convert(first, self._stored.read)
            while results:
                yield results.popitem()

    def _is_stack(self, first: str) -> bool:
        """Whether row i of the only result comes from the i-th tensor of each pattern alone."""
        stack, *joins = steps = self._converter_of[self._inputs[first][0][1]].operations
        kinds = [type(step).__name__ for step in steps]
        if kinds != list(_MOVE_WHOLE_BLOCKS[: len(kinds)]) or first not in self.forms or stack.dim != 0:
            return False
        shape = self.forms[first].shape
        counts = Counter(pattern for _, pattern in self._inputs[first])
        return set(counts.values()) == {shape[0]} and all(join.dim % len(shape) for join in joins)

    def _stacked(self, first: str, rows: range) -> Published:
        by_pattern = defaultdict(list)
        for key, pattern in self._inputs[first]:
            by_pattern[pattern].append((key, pattern))
        chosen = [each for inputs in by_pattern.values() for each in inputs[rows.start : rows.stop]]
        return self._convert(first, self._stored.read, chosen)[first]

    def _convert(
        self, first: str, get: Callable[[str], Published], only: list[tuple[str, str]] | None = None
    ) -> dict[str, Published]:
        """FP8 stays so if its scales can be transposed, stacked or joined just as its codes are."""
        inputs = only or self._inputs[first]
        run = partial(self._run, first, inputs)
        forms = [self._stored.form(key).parts for key, _ in self._inputs[first]]
        schemes = {self._stored.form(key).scheme for key, _ in self._inputs[first]}
        steps = self._converter_of[self._inputs[first][0][1]].operations
        if schemes == {FP8} and [type(step).__name__ for step in steps] == ["Transpose"]:
            (codes, scales), (step,) = get(self._inputs[first][0][0]).parts, steps
            ((name, turned),) = run(lambda _: codes.view(torch.uint8)).items()
            if not step.check_dims or turned.shape != codes.shape:
                scales = scales.transpose(step.dim0, step.dim1).contiguous()
            return {name: Published(FP8, (turned.view(codes.dtype), scales))}
        if (
            schemes == {FP8}
            and all(type(step).__name__ in _MOVE_WHOLE_BLOCKS for step in steps)
            and len({(codes.dtype, codes.shape, scales.shape) for codes, scales in forms}) == 1
        ):
            parts = {key: get(key).parts for key, _ in inputs}
            joined = run(lambda key: parts[key][0].view(torch.uint8))
            grids, dtype = run(lambda key: parts[key][1]), forms[0][0].dtype
            return {name: Published(FP8, (joined[name].view(dtype), grids[name])) for name in joined}
        return {name: plain(each) for name, each in run(lambda key: get(key).values()).items()}

    def _run(
        self, first: str, inputs: list[tuple[str, str]], get: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converter_of[self._inputs[first][0][1]])
        for key, pattern in inputs:
            converter.add_tensor(first, key, pattern, partial(get, key))
        try:
            results = converter.convert(first, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise Error(f"cannot assemble {first} from the weight files: {first_line(error)}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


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
        if same := {key: tensor for name, tensor in group.items() for key in self._keys_of.get(name, ())}:
            return same
        stored = revert_weight_conversion(self._model, group)
        return {self._converted.get(self._unprefixed(key), key): tensor for key, tensor in stored.items()}

    def _unprefixed(self, key: str) -> str:
        """transformers adds or removes this prefix as it loads, and has no transform that undoes that."""
        return key.removeprefix(f"{self._model.base_model_prefix}.")


def _by_kind(mapping: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    return renamings, [entry for entry in mapping if isinstance(entry, WeightConverter)]


def _report_unused(model: Any, names: set[str]) -> None:
    info = SimpleNamespace(missing_keys=set(), unexpected_keys=names)
    model._adjust_missing_and_unexpected_keys(info)
    if info.unexpected_keys:
        warnings.warn(
            f"the weight files hold {len(info.unexpected_keys)} tensors that this model does not use, such "
            f"as {min(info.unexpected_keys)}; they are not trained, and an export copies them from there",
            stacklevel=2,
        )
