"""Matches a stored tree against a live state, and restores into it.

Construction compares the two and reports every mismatch before anything is written. `read` then streams the
tensors into place, and `apply` sets the plain values and calls each object's load_state_dict.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tidemill import _core, _tensors
from tidemill._core import Error, HostTensor
from tidemill._state import optimizer_state, optimizers, shards, tree
from tidemill._state.extras import Like, Replicated, RngState
from tidemill._state.flatten import identity, is_stateful, join
from tidemill._state.loader import Loader
from tidemill._state.reader import read_tree
from tidemill._state.tree import Node

# Gives the restored value, once the tensors are read.
Finish: TypeAlias = Callable[[], Any]

_MOST_LISTED = 200
# An unknown object's smaller tensors are handed over as copies: it may not expect to have them written to.
_SMALLEST_LOOSE_IN_PLACE = 1 << 16


class _Mode(Enum):
    USER = auto()  # The caller's own containers: keys must match, and they are updated in place.
    EXACT = auto()  # The state of a module or an Engine: keys must match.
    LOOSE = auto()  # Any other object's state, which may grow as it runs.


def _holds_memory(value: object, depth: int = 0) -> bool:
    if is_stateful(value) or isinstance(value, torch.Tensor | HostTensor | np.ndarray | Like | Replicated):
        return True
    if isinstance(value, dict):
        value = list(value.values())
    if depth > tree.MAX_DEPTH:
        raise Error(
            f"cannot restore into a state that is nested over {tree.MAX_DEPTH} deep, or contains itself"
        )
    return isinstance(value, list | tuple) and any(_holds_memory(item, depth + 1) for item in value)


def _label(dtype: object, shape: Any) -> str:
    return f"{_tensors.dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype}{list(shape)}"


class Restorer:
    @tree.collector_paused()
    def __init__(self, reader: _core.Reader, rank: int, state: object, *, keep_rng: bool = False) -> None:
        """With `keep_rng`, an RngState is left as it is."""
        if not isinstance(state, dict | list) and not _holds_memory(state):
            raise Error(f"cannot restore into a {type(state).__name__} in place; put it in a dict")
        self.left_out: list[str] = []  # The checkpoint's top-level keys that the state does not ask for.
        self._loader = Loader(reader, rank)
        self._keep_rng = keep_rng
        self._problems: list[str] = []
        self._written: dict[object, str] = {}
        self._before_reading: list[Callable[[], None]] = []
        self._last: list[Callable[[], None]] = []
        self._optimizers: list[tuple[str, Optimizer, list[str | None]]] = []
        self._resizable: set[str] = set()
        self._state = state
        self._finish = self._plan(read_tree(reader, rank), state, "", _Mode.USER, top=True)
        self._check_parameter_order()
        if self._problems:
            more = len(self._problems) - _MOST_LISTED
            lines = self._problems[:_MOST_LISTED] + ([f"and {more} more"] if more > 0 else [])
            raise tree.Mismatch(
                f"the state does not match {reader.path}, so it was not restored:\n  " + "\n  ".join(lines)
            )

    def read(self) -> None:
        for action in self._before_reading:
            action()
        self._loader.read()

    def apply(self) -> None:
        self._finish()
        for action in self._last:
            action()

    def _check_parameter_order(self) -> None:
        """An optimizer's state goes by position, so parameters of one shape could swap moments unnoticed."""
        for path, optimizer, names in self._optimizers:
            for index, (parameter, saved) in enumerate(
                zip(optimizers.parameters(optimizer), names, strict=False)
            ):
                here = self._written.get(identity(parameter))
                if saved and here and saved != here:
                    self._mismatch(path, f"parameter {index} is {here} here, {saved} in the checkpoint")

    def _mismatch(self, path: str, text: str) -> Finish:
        self._problems.append(f"{path or 'the state'}: {text}")
        return lambda: None

    def _by_value(self, node: Node, device: torch.device | None = None) -> Finish:
        self._loader.want(node, device)
        return lambda: self._loader.build(node)

    def _describe(self, node: Node) -> str:
        tag = tree.tag(node)
        if tag in tree.DENSE_TENSORS:
            return _label(*self._loader.stored(node[1]))
        if tag == "array":
            return f"an array {_label(self._loader.numpy_dtype(node[2]), node[3])}"
        return f"a {tag}" if tag else repr(node)[:40]

    def _plan(self, node: Node, live: Any, path: str, mode: _Mode, *, top: bool = False) -> Finish:
        if isinstance(live, torch.Tensor | HostTensor):
            return self._tensor(node, live, path, mode)
        if isinstance(live, np.ndarray) and mode is not _Mode.LOOSE:
            return self._array(node, live, path)
        if isinstance(live, Like):
            return self._like(node, live, path)
        if isinstance(live, Replicated):
            finish = self._plan(node, live.value, path, mode)
            return lambda: setattr(live, "value", finish()) or live  # type: ignore[func-returns-value]
        if is_stateful(live):
            return self._object(node, live, path)
        if isinstance(live, dict) and (top or _holds_memory(live)):
            return self._mapping(node, live, path, mode)
        if isinstance(live, list | tuple) and _holds_memory(live):
            return self._sequence(node, live, path, mode)
        finish = self._by_value(node)
        if top and mode is _Mode.USER and tree.tag(node) != "list":
            return self._mismatch(path, f"a list here, {self._describe(node)} in the checkpoint")
        return (lambda: _refill(live, finish())) if mode is _Mode.USER else finish

    def _tensor(self, node: Node, live: Any, path: str, mode: _Mode) -> Finish:
        tag = tree.tag(node)
        if isinstance(live, torch.Tensor):
            if torch.nn.parameter.is_lazy(live):
                return self._by_value(node)
            if live.is_meta:
                return self._mismatch(path, "the tensor is on the meta device; call to_empty() first")
            if live.is_sparse and tag == "sparse" and list(live.shape) == node[3]:
                return self._by_value(node, live.device)
        plain = type(live) in (torch.Tensor, torch.nn.Parameter) and live.layout is torch.strided
        here = _label(live.dtype, live.shape)
        if here != self._describe(node):
            may_grow = mode is _Mode.LOOSE and plain and not (live.is_floating_point() and live.numel())
            if may_grow or (plain and path in self._resizable):
                return self._by_value(node, live.device)
            return self._mismatch(path, f"{here} here, {self._describe(node)} in the checkpoint")
        if isinstance(live, HostTensor):
            self._loader.into(node[1], live)
            return lambda: live
        if not plain and not shards.is_dtensor(live):
            return self._mismatch(
                path, f"a {type(live).__name__} in {live.layout} cannot be restored in place"
            )
        if (
            plain
            and any(step == 0 and size > 1 for size, step in zip(live.shape, live.stride(), strict=True))
            and live.numel()
        ):
            if mode is _Mode.EXACT:
                return self._mismatch(path, "an expanded tensor cannot be restored in place")
            return self._by_value(node, live.device)
        key = identity(live)
        first = self._written.get(key, node[1])
        if mode is _Mode.LOOSE and plain and (first != node[1] or live.nbytes < _SMALLEST_LOOSE_IN_PLACE):
            return self._by_value(node, live.device)
        if first != node[1]:
            return self._mismatch(path, f"tied to {first} here, but a separate tensor in the checkpoint")
        if key not in self._written:
            self._written[key] = node[1]
            self._loader.into(node[1], live)
        return lambda: live

    def _array(self, node: Node, live: np.ndarray[Any, Any], path: str) -> Finish:
        here = f"an array {_label(live.dtype, live.shape)}"
        if here != self._describe(node):
            return self._mismatch(path, f"{here} here, {self._describe(node)} in the checkpoint")
        if live.flags.c_contiguous and live.flags.writeable:
            self._loader.into(node[1], live)
            return lambda: live
        finish = self._by_value(node)
        if not live.flags.writeable:
            return finish
        return lambda: np.copyto(live, finish()) or live  # type: ignore[func-returns-value]

    def _like(self, node: Node, like: Like, path: str) -> Finish:
        template, current = like.template, like.current
        if tree.tag(node) not in tree.DENSE_TENSORS:
            return self._by_value(node, template.device)
        name, shape = self._loader.stored(node[1])
        dtype = like.dtype or _tensors.torch_dtype(name)
        if isinstance(current, torch.Tensor) and not current.is_sparse:
            fits = (current.dtype, list(current.shape)) == (dtype, shape)
            if fits and self._written.get(identity(current), node[1]) == node[1]:
                return self._tensor(node, current, path, _Mode.EXACT)
        sharded = shards.is_dtensor(template)
        if like.dtype or (shape == list(template.shape) and (shape or node[0] == "sharded")):
            return self._tensor(node, torch.empty_like(template, dtype=dtype), path, _Mode.EXACT)
        if sharded and node[0] == "sharded":
            return self._mismatch(
                path, "its sharding cannot be told from its parameter's; take one step first"
            )
        return self._by_value(node, template.device if shape else None)

    def _mapping(self, node: Node, live: dict[Any, Any], path: str, mode: _Mode) -> Finish:
        wrapped, node = node, tree.unwrap(node)
        if tree.tag(node) not in tree.MAPPINGS:
            return self._mismatch(path, f"a dict here, {self._describe(node)} in the checkpoint")
        stored = {self._loader.build(key): child for key, child in tree.pairs(node)}
        renamed = _without_wrappers(stored, live) if mode is _Mode.EXACT else {}
        finishes: dict[Any, Finish] = {}
        for key, child in stored.items():
            key = renamed.get(key, key)
            if key in live and mode is _Mode.EXACT and str(key).endswith("_extra_state"):
                finishes[key] = self._by_value(child, getattr(live[key], "device", None))
            elif key in live:
                finishes[key] = self._plan(child, live[key], join(path, key), mode)
            elif mode is _Mode.LOOSE:
                finishes[key] = self._by_value(child)
            elif live is self._state:
                self.left_out.append(repr(key))
            else:
                self._mismatch(join(path, key), "in the checkpoint, but not here")
        for key, value in live.items():
            if key not in finishes and (mode is not _Mode.LOOSE or isinstance(value, torch.Tensor)):
                self._mismatch(join(path, key), "not in the checkpoint")

        def finish() -> dict[Any, Any]:
            result: Any = live if mode is _Mode.USER else tree.MAPPINGS[node[0]]()
            for key, each in finishes.items():
                result[key] = each()
            if renamed and hasattr(live, "_metadata"):
                result._metadata = live._metadata
            elif tree.tag(wrapped) == "versioned" and hasattr(result, "__dict__"):
                result._metadata = self._loader.build(wrapped[2])
            return result  # type: ignore[no-any-return]

        return finish

    def _sequence(self, node: Node, live: list[Any] | tuple[Any, ...], path: str, mode: _Mode) -> Finish:
        if tree.tag(node) not in tree.SEQUENCES or len(node) - 1 != len(live):
            if mode is _Mode.LOOSE:
                return self._by_value(node)
            found = f"{len(node) - 1}" if tree.tag(node) in tree.SEQUENCES else self._describe(node)
            return self._mismatch(path, f"{len(live)} items here, {found} in the checkpoint")
        if live is self._state and isinstance(live, tuple) and not all(map(_holds_memory, live)):
            return self._mismatch(
                path, "a tuple's plain values cannot be restored in place; use a dict or a list"
            )
        finishes = [self._plan(node[i + 1], item, join(path, i), mode) for i, item in enumerate(live)]
        kind = list if node[0] == "list" else tuple
        if mode is _Mode.USER:
            return lambda: _refill(live, type(live)(each() for each in finishes))
        return lambda: kind(each() for each in finishes)

    def _object(self, node: Node, live: Any, path: str) -> Finish:
        wrapper: Node = node if tree.tag(node) in ("object", "optimizer") else None
        state = wrapper[1] if wrapper else node
        load = live.load_state_dict
        if isinstance(live, RngState):
            finish = self._by_value(state)
            if not self._keep_rng:  # Last, since loading another object may draw random numbers.
                self._last.append(lambda: load(finish()))
            return lambda: live
        if isinstance(live, Optimizer):
            if problems := optimizer_state.compare(live, wrapper, state):
                self._problems += [f"{path or 'the state'}: {problem}" for problem in problems]
                return lambda: live
            if tree.tag(wrapper) == "optimizer":
                self._optimizers.append((path, optimizers.innermost(live), wrapper[4]))
            finish = self._plan(state, optimizer_state.target(live, state), path, _Mode.LOOSE)
            return lambda: optimizer_state.load(live, finish()) or live  # type: ignore[func-returns-value]
        if isinstance(live, LRScheduler) and wrapper and wrapper[2] != type(live).__name__:
            return self._mismatch(path, f"{type(live).__name__} here, {wrapper[2]} in the checkpoint")
        if hasattr(live, "_begin_restore"):
            self._before_reading.append(live._begin_restore)
        if isinstance(live, torch.nn.Module):
            self._resizable.update(join(path, name) for name in _resizable_buffers(live))
        exact = isinstance(live, torch.nn.Module) or hasattr(live, "_restore_target")
        target = live._restore_target() if hasattr(live, "_restore_target") else live.state_dict()
        finish = self._plan(state, target, path, _Mode.EXACT if exact else _Mode.LOOSE, top=exact)

        def finish_object() -> Any:
            load(finish())
            return live

        return finish_object


def _resizable_buffers(model: torch.nn.Module) -> Iterator[str]:
    """Those of modules with their own way of loading, such as the observers of quantisation."""
    for prefix, module in model.named_modules():
        if not type(module)._load_from_state_dict.__module__.startswith("torch.nn."):
            yield from (name for name, _ in module.named_buffers(prefix, recurse=False))


def _refill(live: Any, value: Any) -> Any:
    """Puts a restored list or dict into the caller's own, which other code may refer to."""
    if isinstance(live, list) and isinstance(value, list):
        live[:] = value
    elif isinstance(live, dict) and isinstance(value, dict):
        live.clear()
        live.update(value)
    else:
        return value
    return live


def _without_wrappers(stored: dict[Any, Any], live: dict[Any, Any]) -> dict[str, str]:
    """Stored keys to live ones, where they differ only by the prefixes of DDP and torch.compile."""
    if stored.keys() == live.keys() or not all(isinstance(key, str) for key in (*stored, *live)):
        return {}
    bare_stored, bare_live = ({tree.bare(key): key for key in keys} for keys in (stored, live))
    if len(bare_stored) != len(stored) or len(bare_live) != len(live):
        return {}
    return {key: bare_live[bare] for bare, key in bare_stored.items() if bare_live.get(bare, key) != key}
