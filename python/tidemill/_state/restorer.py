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
from tidemill._state import (
    in_place,
    objects,
    optimizer_state,
    optimizers,
    owners,
    shards,
    snapshots,
    stale,
    tree,
)
from tidemill._state.extras import Like, Replicated, RngState
from tidemill._state.flatten import is_stateful, join
from tidemill._state.loader import Loader
from tidemill._state.reader import read_tree
from tidemill._state.targets import Finish, Mode, Targets
from tidemill._state.tree import Dict, Node, Object, Stored, Value

_MOST_LISTED = 200
_UNSHARDED = (
    "has sharded tensors in the checkpoint, and none here to say how to shard them; save and restore each "
    "PyTorch optimizer under a key of its own, or take one step first"
)


def is_rankless(state: Any) -> bool:
    """Whether it is only Engines' shards, `Replicated` values and plain values, in dicts and lists."""
    if hasattr(state, "_begin_restore"):
        return bool(state._state.shards.size > 1)
    if isinstance(state, dict) and not is_stateful(state):
        return owners.is_of_sharded_engine(state) or all(map(is_rankless, state.values()))
    if isinstance(state, list | tuple):
        return all(map(is_rankless, state))
    return isinstance(state, Replicated) or not _holds_memory(state)


def _holds_memory(value: object, depth: int = 0) -> bool:
    if is_stateful(value) or isinstance(value, torch.Tensor | HostTensor | np.ndarray | Like | Replicated):
        return True
    if isinstance(value := in_place.content(value), dict):
        value = list(value.values())
    if depth > tree.MAX_DEPTH:
        raise Error(
            f"cannot restore into a state that is nested over {tree.MAX_DEPTH} deep, or contains itself"
        )
    return isinstance(value, list | tuple) and any(_holds_memory(item, depth + 1) for item in value)


class Restorer:
    @tree.collector_paused()
    def __init__(
        self, reader: Reader, rank: int, state: object, accept_changes: bool | tuple[str, ...] = False
    ) -> None:
        """A rank past those that saved takes the values of `rank % ranks`, and keeps its own RngState."""
        if not isinstance(state, dict | list) and not in_place.is_mutable(state) and not _holds_memory(state):
            raise Error(f"cannot restore into a {type(state).__name__} in place; put it in a dict")
        self.reader = reader
        self.left_out: list[str] = []  # The checkpoint's top-level keys that the state does not ask for.
        self.warnings: list[str] = []  # To give once the restore has succeeded.
        self._accept_changes = accept_changes
        self._loader = Loader(reader, rank % reader.ranks)
        self._keep_rng = rank >= reader.ranks
        self._targets = Targets(self._loader)
        self._typed = in_place.InPlace(self._loader, self._targets, self._plan, _holds_memory, state)
        self._before_reading: list[Callable[[], None]] = []
        self._last: list[Callable[[], None]] = []
        self._optimizers: list[tuple[str, Optimizer, list[str | None]]] = []
        self._named_optimizers: list[tuple[str, Optimizer, list[str]]] = []
        self._state = state
        self._snapshots = stale.Restoring(state)
        self._in_engine = False
        self._engine_parts: dict[Any, dict[str, dict[Any, Any]]] = {}  # By Engine, and then by path.
        self._dropped: list[str] = []
        self._unsharded: set[str] = set()  # Optimizers' dicts that would get whole tensors for shards.
        self._finish = self._plan(read_tree(reader, rank % reader.ranks), state, "", Mode.USER, top=True)
        self._check_parameter_order()
        for engine, parts in self._engine_parts.items():
            if engine._stays_torn_after(list(parts.values())):
                self._targets.mismatch(min(parts), "an update stopped half way, so restore the whole Engine")
        for path in sorted(self._unsharded) if self._targets.has_shards else ():
            self._targets.mismatch(path, f"an optimizer's state_dict() {_UNSHARDED}")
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
        self._targets.materialise()
        self._finish()
        self.warnings += self._typed.warnings + self._snapshots.finish()
        if self._dropped:
            more = f" and {len(self._dropped) - 20} more" if len(self._dropped) > 20 else ""
            self.warnings.append(
                f"restore removed {', '.join(map(repr, self._dropped[:20]))}{more} from the state, since "
                f"{self.reader.path} has no such key; add new keys after the restore"
            )
        for action in self._last:
            action()

    def _check_parameter_order(self) -> None:
        """An optimizer's state goes by position, so parameters of one shape could swap moments unnoticed."""
        for path, optimizer, names in self._optimizers:
            filled = map(self._targets.filled_from, optimizers.parameters(optimizer))
            for index, (here, saved) in enumerate(zip(filled, names, strict=False)):
                if saved and here and saved != here:
                    self._targets.mismatch(
                        path, f"parameter {index} is {here} here, {saved} in the checkpoint"
                    )
        written = self._targets.written.values() if self._named_optimizers else ()
        restored = set(map(_module_and_key, written))
        for path, optimizer, listed in self._named_optimizers:
            filled, known = map(self._targets.filled_from, optimizers.parameters(optimizer)), set(listed)
            for index, (here, saved) in enumerate(zip(filled, listed, strict=False)):
                module, key = _module_and_key(here or "")
                # Names that the module lacks prove nothing: they may be those of a part of it.
                if here and key != tree.bare(saved) and (key in known or (module, saved) in restored):
                    self._targets.mismatch(
                        path, f"parameter {index} is {key} here, {saved} in the checkpoint"
                    )

    def _plan(self, node: Node, live: Any, path: str, mode: Mode, *, top: bool = False) -> Finish:
        if mode is Mode.EXACT or not isinstance(live, dict) or self._in_engine or is_stateful(live):
            return self._plan_value(node, live, path, mode, top=top)
        if engine := owners.engine_of(live):
            return self._engine_dict(node, live, engine, path, mode)
        if mode is Mode.USER and isinstance(node, Object):
            self._snapshots.note_object(live, path, node.kind)
        start = len(self._targets.fresh)
        finish = self._plan_value(node, live, path, mode, top=top)
        if snapshots.is_optimizers(live) and self._takes_shards_whole(start):
            self._unsharded.add(path)
        return finish

    def _plan_value(self, node: Node, live: Any, path: str, mode: Mode, *, top: bool) -> Finish:
        if typed := self._typed.plan(node, live, path, mode):
            return typed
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
        if (
            isinstance(live, dict | list)
            and snapshots.holds_optimizers(live)
            and self._takes_shards_whole(-1)
        ):
            self._unsharded.add(path)
        if top and mode is Mode.USER and not (isinstance(node, Value) and node.tag == "list"):
            return self._targets.differs(path, "a list", node)
        if mode is not Mode.USER:
            return finish
        self._dropped += self._keys_not_saved(node, live, path)
        return lambda: _refill(live, finish())

    def _keys_not_saved(self, node: Node, live: Any, path: str) -> Iterator[str]:
        """Of the dicts in a container that is replaced as a whole."""
        if isinstance(live, dict) and isinstance(tree.unwrap(node), Dict):
            saved = {self._loader.key(key): child for key, child in tree.children(node).items()}
            for key, item in live.items():
                if key in saved:
                    yield from self._keys_not_saved(saved[key], item, join(path, key))
                else:
                    yield join(path, key)
        elif isinstance(live, list | tuple) and isinstance(node, Value):
            for (index, child), item in zip(tree.children(node).items(), live, strict=False):
                if type(child) not in tree.SCALARS:
                    yield from self._keys_not_saved(child, item, join(path, index))

    def _takes_shards_whole(self, start: int) -> bool:
        """Whether anything in `self._targets.fresh`, from this index on, does."""
        below = (each for node in self._targets.fresh[start:] for _, each in tree.paths(node))
        return any(isinstance(each, Stored) and each.tag == "sharded" for each in below)

    def _mapping(self, node: Node, live: dict[Any, Any], path: str, mode: Mode) -> Finish:
        if not isinstance(saved := tree.unwrap(node), Dict):
            return self._targets.differs(path, "a dict", saved)
        stored = {self._loader.key(key): child for key, child in saved.items.items()}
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
        if reason := objects.refusal(live):
            return self._targets.mismatch(path, reason)
        load = live.load_state_dict
        if isinstance(live, RngState):
            finish = self._targets.by_value(state)
            if not self._keep_rng:  # Last, since loading another object may draw random numbers.
                self._last.append(lambda: load(finish()))
            return lambda: live
        if objects.is_optimizer(live):
            return self._optimizer(wrapper, state, live, path)
        if isinstance(live, LRScheduler) and wrapper and wrapper.kind != type(live).__name__:
            return self._targets.mismatch(
                path, f"{type(live).__name__} here, {wrapper.kind} in the checkpoint"
            )
        if is_engine := hasattr(live, "_begin_restore"):
            self._prepare_engine(state, live, path)
        if isinstance(live, torch.nn.Module):
            self.warnings += objects.overwritten_by_deepspeed(live.parameters(), path)
            self._targets.resizable.update(join(path, name) for name in _resizable_buffers(live))
        exact = isinstance(live, torch.nn.Module) or hasattr(live, "_restore_target")
        target = live._restore_target() if hasattr(live, "_restore_target") else live.state_dict()
        finish = self._plan(state, target, path, Mode.EXACT if exact else Mode.LOOSE, top=exact)

        def finish_object() -> Any:
            load(live._with_own_config(finish()) if is_engine else finish())
            return live

        return finish_object

    def _optimizer(self, wrapper: Object | None, state: Node, live: Optimizer, path: str) -> Finish:
        if problems := optimizer_state.compare(live, wrapper, state):
            for problem in problems:
                self._targets.mismatch(path, problem)
            return lambda: live
        inner = optimizers.innermost(live)
        if wrapper:
            self._optimizers.append((path, inner, wrapper.names))
        if names := [key for key in optimizer_state.saved_keys(state) if isinstance(key, str)]:
            self._named_optimizers.append((path, inner, names))
        start = len(self._targets.fresh)
        finish = self._plan_value(state, optimizer_state.target(live, state), path, Mode.LOOSE, top=False)
        if any(map(shards.is_dtensor, optimizers.parameters(inner))) and self._takes_shards_whole(start):
            self._targets.mismatch(path, f"the {type(live).__name__} {_UNSHARDED}")

        def finish_optimizer() -> Optimizer:
            optimizer_state.load(live, finish())
            self.warnings += objects.unclaimed_state(live, path)
            return live

        return finish_optimizer

    def _prepare_engine(self, node: Node, engine: Any, path: str) -> None:
        self._before_reading.append(engine._begin_restore)
        for key, problem in engine._changes(tree.children(node), self._accept_changes):
            self._targets.mismatch(join(path, key), problem)

    def _engine_dict(self, node: Node, live: dict[Any, Any], engine: Any, path: str, mode: Mode) -> Finish:
        """All or part of an Engine's state_dict(), whose handles are the Engine's own memory."""
        self._prepare_engine(node, engine, path)
        self._engine_parts.setdefault(engine, {})[path] = live
        self._in_engine = True
        finish = self._mapping(node, live, path, Mode.USER if mode is Mode.USER else Mode.EXACT)
        self._in_engine = False
        return lambda: engine._load_part(finish())


def _module_and_key(name: str) -> tuple[str, str]:
    """A parameter's stored name ends with its key in the module's state_dict()."""
    module, _, key = name.rpartition("/")
    return module, tree.bare(key)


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
