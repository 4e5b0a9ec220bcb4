"""Matches a stored tree against a live state, and restores into it.

Construction compares the two and reports every mismatch before anything is written. `read` then streams the
tensors into place, and `apply` sets the plain values and calls each object's load_state_dict.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tidemill._core import Error, HostTensor, Reader
from tidemill._state import optimizer_state, optimizers, tree
from tidemill._state.extras import Like, Replicated, RngState
from tidemill._state.flatten import identity, is_stateful, join
from tidemill._state.loader import Loader
from tidemill._state.reader import read_tree
from tidemill._state.targets import Finish, Mode, Targets
from tidemill._state.tree import Dict, Node, Object, Value

_MOST_LISTED = 200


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


class Restorer:
    @tree.collector_paused()
    def __init__(self, reader: Reader, rank: int, state: object) -> None:
        """A rank past those that saved takes the values of `rank % ranks`, and keeps its own RngState."""
        if not isinstance(state, dict | list) and not _holds_memory(state):
            raise Error(f"cannot restore into a {type(state).__name__} in place; put it in a dict")
        self.reader = reader
        self.left_out: list[str] = []  # The checkpoint's top-level keys that the state does not ask for.
        self._loader = Loader(reader, rank % reader.ranks)
        self._keep_rng = rank >= reader.ranks
        self._targets = Targets(self._loader)
        self._before_reading: list[Callable[[], None]] = []
        self._last: list[Callable[[], None]] = []
        self._optimizers: list[tuple[str, Optimizer, list[str | None]]] = []
        self._state = state
        self._finish = self._plan(read_tree(reader, rank % reader.ranks), state, "", Mode.USER, top=True)
        self._check_parameter_order()
        if problems := self._targets.problems:
            more = len(problems) - _MOST_LISTED
            lines = problems[:_MOST_LISTED] + ([f"and {more} more"] if more > 0 else [])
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
            filled = (self._targets.written.get(identity(each)) for each in optimizers.parameters(optimizer))
            for index, (here, saved) in enumerate(zip(filled, names, strict=False)):
                if saved and here and saved != here:
                    self._targets.mismatch(
                        path, f"parameter {index} is {here} here, {saved} in the checkpoint"
                    )

    def _plan(self, node: Node, live: Any, path: str, mode: Mode, *, top: bool = False) -> Finish:
        if isinstance(live, torch.Tensor | HostTensor):
            return self._targets.tensor(node, live, path, mode)
        if isinstance(live, np.ndarray) and mode is not Mode.LOOSE:
            return self._targets.array(node, live, path)
        if isinstance(live, Like):
            return self._targets.like(node, live, path)
        if isinstance(live, Replicated):
            finish = self._plan(node, live.value, path, mode)
            return lambda: setattr(live, "value", finish()) or live  # type: ignore[func-returns-value]
        if is_stateful(live):
            return self._object(node, live, path)
        if isinstance(live, dict) and (top or _holds_memory(live)):
            return self._mapping(node, live, path, mode)
        if isinstance(live, list | tuple) and _holds_memory(live):
            return self._sequence(node, live, path, mode)
        finish = self._targets.by_value(node)
        if top and mode is Mode.USER and not (isinstance(node, Value) and node.tag == "list"):
            return self._targets.differs(path, "a list", node)
        return (lambda: _refill(live, finish())) if mode is Mode.USER else finish

    def _mapping(self, node: Node, live: dict[Any, Any], path: str, mode: Mode) -> Finish:
        if not isinstance(saved := tree.unwrap(node), Dict):
            return self._targets.differs(path, "a dict", saved)
        stored = {self._loader.build(key): child for key, child in saved.items.items()}
        renamed = _without_wrappers(stored, live) if mode is Mode.EXACT else {}
        finishes: dict[Any, Finish] = {}
        for key, child in stored.items():
            key = renamed.get(key, key)
            if key in live and mode is Mode.EXACT and str(key).endswith("_extra_state"):
                finishes[key] = self._targets.by_value(child, getattr(live[key], "device", None))
            elif key in live:
                finishes[key] = self._plan(child, live[key], join(path, key), mode)
            elif mode is Mode.LOOSE:
                finishes[key] = self._targets.by_value(child)
            elif live is self._state:
                self.left_out.append(repr(key))
            else:
                self._targets.mismatch(join(path, key), "in the checkpoint, but not here")
        for key, value in live.items():
            if key not in finishes and (mode is not Mode.LOOSE or isinstance(value, torch.Tensor)):
                self._targets.mismatch(join(path, key), "not in the checkpoint")

        def finish() -> dict[Any, Any]:
            result: Any = live if mode is Mode.USER else tree.MAPPINGS[saved.tag]()
            for key, each in finishes.items():
                result[key] = each()
            if renamed and hasattr(live, "_metadata"):
                result._metadata = live._metadata
            elif node is saved and saved.versions is not None and hasattr(result, "__dict__"):
                result._metadata = self._loader.build(saved.versions)
            return result  # type: ignore[no-any-return]

        return finish

    def _sequence(self, node: Node, live: list[Any] | tuple[Any, ...], path: str, mode: Mode) -> Finish:
        is_sequence = isinstance(node, Value) and node.tag in tree.SEQUENCES
        items = tree.children(node) if is_sequence else {}
        if len(items) != len(live):
            if mode is Mode.LOOSE:
                return self._targets.by_value(node)
            return self._targets.differs(path, f"{len(live)} items", len(items) if is_sequence else node)
        if live is self._state and isinstance(live, tuple) and not all(map(_holds_memory, live)):
            return self._targets.mismatch(
                path, "a tuple's plain values cannot be restored in place; use a dict or a list"
            )
        finishes = [self._plan(items[i], item, join(path, i), mode) for i, item in enumerate(live)]
        kind = list if isinstance(node, Value) and node.tag == "list" else tuple
        if mode is Mode.USER:
            return lambda: _refill(live, type(live)(each() for each in finishes))
        return lambda: kind(each() for each in finishes)

    def _object(self, node: Node, live: Any, path: str) -> Finish:
        wrapper, state = (node, node.state) if isinstance(node, Object) else (None, node)
        load = live.load_state_dict
        if isinstance(live, RngState):
            finish = self._targets.by_value(state)
            if not self._keep_rng:  # Last, since loading another object may draw random numbers.
                self._last.append(lambda: load(finish()))
            return lambda: live
        if isinstance(live, Optimizer):
            if problems := optimizer_state.compare(live, wrapper, state):
                for problem in problems:
                    self._targets.mismatch(path, problem)
                return lambda: live
            if wrapper:
                self._optimizers.append((path, optimizers.innermost(live), wrapper.names))
            finish = self._plan(state, optimizer_state.target(live, state), path, Mode.LOOSE)
            return lambda: optimizer_state.load(live, finish()) or live  # type: ignore[func-returns-value]
        if isinstance(live, LRScheduler) and wrapper and wrapper.kind != type(live).__name__:
            return self._targets.mismatch(
                path, f"{type(live).__name__} here, {wrapper.kind} in the checkpoint"
            )
        if hasattr(live, "_begin_restore"):
            self._before_reading.append(live._begin_restore)
        if isinstance(live, torch.nn.Module):
            self._targets.resizable.update(join(path, name) for name in _resizable_buffers(live))
        exact = isinstance(live, torch.nn.Module) or hasattr(live, "_restore_target")
        target = live._restore_target() if hasattr(live, "_restore_target") else live.state_dict()
        finish = self._plan(state, target, path, Mode.EXACT if exact else Mode.LOOSE, top=exact)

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
