"""Restores the tensor subclasses of `wrappers`: into the live one's inner tensors, or as a new one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from tidemill import _tensors
from tidemill._state import classes, shards, tree, wrappers
from tidemill._state.extras import Like
from tidemill._state.flatten import join
from tidemill._state.loader import Loader
from tidemill._state.targets import Finish, Mode, Targets
from tidemill._state.tree import Node, Stored, Typed

Plan: TypeAlias = Callable[[Node, Any, str, Mode], Finish]


class WrapperTargets:
    def __init__(self, loader: Loader, targets: Targets, plan: Plan) -> None:
        self._loader, self._targets, self._plan = loader, targets, plan

    def plan(self, node: Node, live: torch.Tensor | Like, path: str, mode: Mode) -> Finish | None:
        """None if neither side is such a subclass."""
        saved = node if isinstance(node, Typed) and node.tag == "wrapper" else None
        if isinstance(live, Like):
            if saved is None:
                return self._plain_like(node, live, path)
            if wrappers.is_wrapper(live.current) and not self._difference(saved, live.current):
                return self._into(saved, live.current, path)
            return self._new(saved, live.template, path)
        if not wrappers.is_wrapper(live):
            return (
                self._targets.mismatch(path, f"a plain tensor here, {self._name(saved)} in the checkpoint")
                if saved
                else None
            )
        if saved is None:
            return self._targets.differs(path, f"a {wrappers.class_of(live).__name__}", node)
        if not (difference := self._difference(saved, live)):
            return self._into(saved, live, path)
        if mode is Mode.LOOSE or tree.holds(saved.details, Stored):
            return self._new(saved, live, path)
        return self._targets.mismatch(path, difference)

    def _detail(self, node: Typed, key: str) -> Any:
        with self._loader.well_formed():
            return self._loader.build(tree.children(node.details)[key])

    def _name(self, node: Typed) -> str:
        return f"a {classes.label(self._detail(node, 'class'))}"

    def _other_sharding(self, node: Typed, live: torch.Tensor) -> str | None:
        if self._detail(node, "shard") == wrappers.shard_of(live):
            return None
        return f"{self._name(node)} cannot be resharded; restore it with the sharding that it was saved with"

    def _difference(self, node: Typed, live: Any) -> str | None:
        """Why the saved inner tensors would mean something else in `live`."""
        here = wrappers.details(live)
        if self._detail(node, "class")[1:] != here["class"][1:]:
            return f"a {here['class'][1]} here, {self._name(node)} in the checkpoint"
        if problem := self._other_sharding(node, live):
            return problem
        if tree.holds(node.details, Stored):
            return "its settings hold tensors"
        for key in ("shape", "dtype", "context"):
            if here[key] != (saved := self._detail(node, key)):
                return f"its {key} is {here[key]!r} here, {saved!r} in the checkpoint"
        inner, stored = wrappers.inner(live), tree.children(node)
        if inner.keys() != stored.keys():
            return f"its inner tensors are {list(inner)} here, {list(stored)} in the checkpoint"
        for name, child in stored.items():
            live_form = f"{_tensors.dtype_name(inner[name].dtype)}{list(inner[name].shape)}"
            saved_form = (
                "{}{}".format(*self._loader.stored(child.name)) if tree.is_tensor(child) else live_form
            )
            if live_form != saved_form:
                return f"its {name} is {live_form} here, {saved_form} in the checkpoint"
        return None

    def _into(self, node: Typed, live: Any, path: str) -> Finish:
        inner = wrappers.inner(live)
        for name, child in tree.children(node).items():
            self._plan(child, inner[name], join(path, name), Mode.EXACT)
        return lambda: live

    def _new(self, node: Typed, template: torch.Tensor, path: str) -> Finish:
        kind = self._loader.classes.find(self._detail(node, "class"), wrappers.is_wrapper_class)
        if kind is None:
            return self._targets.mismatch(path, f"it is {self._name(node)}; import that class first")
        if problem := self._other_sharding(node, template):
            return self._targets.mismatch(path, problem)
        inner = self._targets.by_value(node.content, template.device)
        details = self._targets.by_value(node.details, template.device)

        def finish() -> torch.Tensor:
            with self._loader.well_formed():
                return wrappers.placed_like(wrappers.make(kind, inner(), details()), template)

        return finish

    def _plain_like(self, node: Node, like: Like, path: str) -> Finish | None:
        """A quantised parameter may have plain moments, which `empty_like` would not make."""
        if not wrappers.is_wrapper(like.template) and not wrappers.is_wrapper(like.current):
            return None
        template, part = like.template, shards.local(like.template)
        plain = wrappers.placed_like(
            torch.empty(part.shape, dtype=template.dtype, device=part.device), template
        )
        current = None if wrappers.is_wrapper(like.current) else like.current
        return self._targets.like(node, replace(like, template=plain, current=current), path)
