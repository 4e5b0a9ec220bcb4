"""Restores typed values: sets, dataclasses, generators and the rest of `values`.

The live value supplies the class. In the caller's own containers a mutable one is filled in place, since
other code may refer to it. An object's load_state_dict gets a new one instead, because it may clear its own
before it reads what it is given.
"""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tidemill._state import configs, generators, instances, tree, values
from tidemill._state.extras import Like, Replicated
from tidemill._state.flatten import is_stateful, join
from tidemill._state.loader import Loader
from tidemill._state.targets import Finish, Mode, Targets
from tidemill._state.tree import Dict, Node, Object, Stored, Typed, Value
from tidemill._state.wrapper_targets import Plan, WrapperTargets

_PLAIN = (dict, OrderedDict, Counter, list, tuple)
_NOT_TYPED = {*tree.SCALARS, *_PLAIN, bytes, torch.Tensor, torch.nn.Parameter, np.ndarray, Like, Replicated}


def _parts(live: Any) -> values.Parts | None:
    if type(live) in _NOT_TYPED or isinstance(live, torch.Tensor) or is_stateful(live):
        return None
    return values.take_apart(live)


def content(live: Any) -> Any:
    """What a typed value holds, in plain containers. Any other value is its own content."""
    if (parts := _parts(live)) is None:
        return live
    if parts.tag == "subclass":
        return [parts.content, parts.details[3]]
    return None if type(live) in generators.TAGS else parts.content


def is_mutable(live: Any) -> bool:
    """Whether it is a typed value that can be filled in place."""
    if (parts := _parts(live)) is None:
        return False
    if parts.tag in values.RECORDS:
        return parts.tag != "namedtuple" and not instances.is_frozen(live)
    containers = (dict, list, set, deque, bytearray)
    return isinstance(live, containers) or parts.tag in ("omegaconf", *generators.TAGS.values())


def _is_only_items(live: Any) -> bool:
    """Whether it is a subclass of dict that is restored whole by setting its items."""
    mirror, own = instances.extras(live)
    follows = mirror != "copied" or type(live).__setitem__ is not dict.__setitem__
    return isinstance(live, dict) and follows and not own


def _is_sequence(node: Node) -> bool:
    return isinstance(node, Value) and node.tag in ("list", "tuple")


def _class_name(node: Node) -> Any:
    named = isinstance(node, Typed) and node.tag in values.FITS and node.tag not in ("class", "wrapper")
    return list(tree.children(node.details).values())[:2] if isinstance(node, Typed) and named else None


class InPlace:
    def __init__(
        self, loader: Loader, targets: Targets, plan: Plan, holds_memory: Callable[[Any], bool], root: object
    ) -> None:
        """`plan` is the Restorer's own, for whatever a typed value holds, and `root` the caller's state."""
        self._loader, self._targets, self._plan = loader, targets, plan
        self._holds_memory, self._root = holds_memory, root
        self._wrappers = WrapperTargets(loader, targets, plan)
        self.warnings: list[str] = []
        # By id. Each keeps its value alive, so that no other takes the id.
        self._searched: dict[int, tuple[object, bool]] = {}
        self._filled: dict[int, tuple[object, Node]] = {}

    def plan(self, node: Node, live: Any, path: str, mode: Mode) -> Finish | None:
        """None if no rule here applies."""
        if type(live) in tree.SCALARS or (type(live) is torch.Tensor and not isinstance(node, Typed)):
            return None
        if isinstance(live, torch.Tensor | Like):
            self._search(live.current if isinstance(live, Like) else None)
            return self._wrappers.plan(node, live, path, mode)
        self._search(live)
        if type(live) in _PLAIN:
            return self._plain(node, live, path, mode)
        if (parts := _parts(live)) is None:
            return None
        if live is self._root and parts.tag == "subclass" and _is_only_items(live):
            return None  # As any dict at the top, which may leave out keys.
        if live is self._root and not is_mutable(live):
            held = parts.content.values() if isinstance(parts.content, dict) else parts.content
            if not all(map(self._holds_memory, held)):
                cure = "cannot be restored in place; put it in a dict"
                return self._targets.mismatch(path, f"a {type(live).__name__}'s plain values {cure}")
        return self._typed(node, live, parts, path, mode)

    def _search(self, live: Any, depth: int = 0) -> bool:
        """Whether there are typed values in `live`, whose classes the loader then knows."""
        if type(live) in tree.SCALARS or depth > tree.MAX_DEPTH:
            return False
        if id(live) in self._searched:
            return self._searched[id(live)][1]
        if parts := _parts(live):
            if parts.kind:
                self._loader.classes.learn(parts.kind)
            held = [content(live)]
        elif type(live) in _PLAIN:
            held = [*live, *live.values()] if isinstance(live, dict) else live
        else:
            return False
        self._searched[id(live)] = live, False  # It may contain itself.
        found = [self._search(each, depth + 1) for each in held]
        self._searched[id(live)] = live, parts is not None or any(found)
        return self._searched[id(live)][1]

    def _warn(self, path: str, text: str) -> None:
        self.warnings.append(f"restoring {path or 'the state'}: {text}")

    def _item(self, node: Node, live: Any, path: str, mode: Mode) -> Finish:
        """`live` is None if the container has no such item."""
        if live is None and mode is Mode.USER and tree.holds(node, Object):
            self._warn(path, "there is no object here to load into, so its state_dict takes its place")
        return self._plan(node, live, path, mode)

    def _claim(self, live: object, node: Node) -> bool:
        """Whether `live` may take this value: the state may hold it twice where two values were saved."""
        _, first = self._filled.setdefault(id(live), (live, node))
        return first is node or repr(first) == repr(node)

    def _plain(self, node: Node, live: Any, path: str, mode: Mode) -> Finish | None:
        """A container without tensors may have any keys or length. What both sides have is matched up."""
        if live is self._root and isinstance(live, dict):
            return None
        if mode is Mode.EXACT or self._holds_memory(live):
            return None
        if mode is Mode.USER and type(live) is not tuple and not self._claim(live, node):
            return self._plan(node, live, path, Mode.LOOSE)
        if not self._search(live):
            return None
        if isinstance(live, dict) and isinstance(node, Dict):
            items = self._items(node, live, path, mode)
            self._warn_of_dropped_keys(node, live, path, mode)
            return lambda: _put(live, tree.MAPPINGS[node.tag](items()), mode)
        if isinstance(live, dict) or not isinstance(node, Value) or not _is_sequence(node):
            return None
        if live is self._root and node.tag != "list":
            return None
        sequence = self._sequence(node, live, path, mode)
        return lambda: _put(live, sequence(), mode) if node.tag == "list" else tuple(sequence())

    def _typed(self, node: Node, live: Any, parts: values.Parts, path: str, mode: Mode) -> Finish:
        saved = self._matching(node, live, parts)
        if saved is None:
            if live is self._root or self._holds_memory(live) or type(live) in generators.TAGS:
                return self._targets.differs(path, f"a {type(live).__name__}", node)
            return self._targets.by_value(node)
        if type(live) in generators.TAGS:
            return self._generator(saved, live, parts, path)
        if mode is Mode.USER and is_mutable(live) and not self._claim(live, node):
            mode = Mode.LOOSE
        if parts.tag in values.RECORDS:
            return self._record(saved, live, path, mode)
        rule = {
            "bytearray": self._set,
            "defaultdict": self._defaultdict,
            "deque": self._deque,
            "enum": self._enum,
            "frozenset": self._set,
            "omegaconf": self._config,
            "set": self._set,
            "subclass": self._subclass,
        }.get(parts.tag)
        return rule(saved, live, path, mode) if rule else self._targets.by_value(node)

    def _matching(self, node: Node, live: Any, parts: values.Parts) -> Typed | None:
        """The saved value, if it is of the live one's type or is a plain container that fits it."""
        saved = tree.unwrap(node)
        same_keys = isinstance(saved, Dict) and isinstance(parts.content, dict)
        if isinstance(node, Typed):
            name = _class_name(node)
            if node.tag == parts.tag and (name is None or name[1:] == [type(live).__qualname__]):
                return node
            same_keys = same_keys and tree.children(saved).keys() == parts.content.keys()
            renamed = same_keys and name and not self._loader.classes.find(name, values.FITS[node.tag])
            return node if renamed and node.tag == parts.tag else None
        if parts.tag == "namedtuple" and _is_sequence(saved) and len(tree.children(saved)) == len(live):
            return Typed(
                parts.tag, Dict("dict", dict(zip(live._fields, tree.children(saved).values(), strict=True)))
            )
        is_list = _is_sequence(saved) and isinstance(parts.content, list | tuple)
        fits = parts.tag in (*values.RECORDS, "defaultdict", "deque", "omegaconf", "subclass")
        return Typed(parts.tag, saved) if fits and (same_keys or is_list) else None

    def _items(
        self,
        node: Node,
        live: dict[Any, Any],
        path: str,
        mode: Mode,
        factory: Callable[[], Any] | None = None,
    ) -> Finish:
        """Gives a dict of what was saved."""
        keys, finishes = [], []
        for stored, child in tree.children(node).items():
            keys.append(key := self._loader.key(stored))
            # A factory may count its calls, so it is asked only where its classes are needed.
            made = factory and key not in live and tree.holds(child, Typed, Object)
            current = factory() if factory and made else live.get(key)
            finishes.append(self._item(child, current, join(path, key), mode))
        return lambda: values.mapping(keys, [each() for each in finishes])

    def _sequence(self, node: Node, live: Any, path: str, mode: Mode) -> Finish:
        """Gives a list of what was saved."""
        finishes = [
            self._item(child, live[index] if index < len(live) else None, join(path, index), mode)
            for index, child in tree.children(node).items()
        ]
        return lambda: [each() for each in finishes]

    def _unsaved_keys(self, node: Node, live: dict[Any, Any]) -> list[Any]:
        saved = set(map(self._loader.key, tree.children(node)))
        return [key for key in live if key not in saved]

    def _warn_of_dropped_keys(self, node: Node, live: dict[Any, Any], path: str, mode: Mode) -> None:
        if mode is Mode.USER and (extra := self._unsaved_keys(node, live)):
            self._warn(path, f"the checkpoint has no {repr(extra[:20])[1:-1]}, so the restore removes that")

    def _attributes(self, node: Node, live: Any, now: dict[str, Any], path: str, mode: Mode) -> Finish:
        """A class may have gained or lost a field. Removing one would break the code that reads it."""
        for name in self._unsaved_keys(node, now):
            if self._holds_memory(now[name]) and mode is not Mode.LOOSE:
                self._targets.mismatch(join(path, name), "not in the checkpoint")
            else:
                self._warn(join(path, name), "it is not in the checkpoint, and keeps its value")
        kept = {}
        for name, child in tree.children(node).items():
            if instances.takes(type(live), name):
                kept[name] = child
            elif tree.holds(child, Stored):
                self._targets.mismatch(join(path, repr(name)), "in the checkpoint, but not here")
            else:
                self._warn(
                    path, f"{type(live).__name__} has no field {name!r}, so the saved value is not used"
                )
        items = self._items(Dict("dict", kept), now, path, mode)
        return lambda: now | items()

    def _record(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        attributes = self._attributes(node.content, live, instances.attributes(live), path, mode)
        if mode is Mode.USER and is_mutable(live):
            return lambda: instances.set_attributes(live, attributes())
        return lambda: instances.make_record(type(live), attributes())

    def _subclass(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        base, details = instances.as_base(live), tree.children(node.details)
        mirror, now = instances.extras(live)
        mirror = self._loader.build(details.get(2)) or mirror
        finish = self._plan(node.content, base, path, mode)
        own = self._attributes(details[3], live, now, path, mode) if 3 in details else lambda: now
        if mode is Mode.USER and is_mutable(live):
            return lambda: instances.refill(live, finish(), mirror, own())
        return lambda: instances.make_subclass(type(live), finish(), mirror, own())

    def _defaultdict(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        items = self._items(node.content, live, path, mode, live.default_factory)
        self._warn_of_dropped_keys(node.content, live, path, mode)
        return lambda: _put(live, defaultdict(live.default_factory, items()), mode)

    def _deque(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        """Its tensors and arrays are a history, which may repeat one or vary in shape, so they are new."""
        saved, finishes = tree.children(node), []
        if live.maxlen is not None and len(saved) > live.maxlen and mode is Mode.USER:
            self._warn(
                path,
                f"its maxlen is {live.maxlen}, so it takes only the last of the {len(saved)} saved items",
            )
        items = list(live)
        for index, child in saved.items():
            current = items[index] if index < len(items) else None
            tensors = list(_tensors_in(current if index < len(items) else items[:1]))
            anchored = any(type(each) is not torch.Tensor or each.requires_grad for each in tensors)
            if tree.holds(child, Stored) and not anchored and not tree.holds(child, Object):
                finishes.append(self._targets.by_value(child, tensors[0].device if tensors else None))
            else:
                finishes.append(self._item(child, current, join(path, index), mode))
        if mode is Mode.USER:
            return lambda: instances.refill(live, [each() for each in finishes])
        return lambda: self._loader.make(node, [each() for each in finishes])

    def _set(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        if self._holds_memory(live) and mode is not Mode.LOOSE:
            return self._targets.mismatch(path, "a set's tensors have no order to be matched by; use a list")
        finish = self._targets.by_value(node)
        return lambda: _put(live, finish(), mode)

    def _enum(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        value = self._loader.build(node.content)
        member = values.member(type(live), value, self._loader.build(node.details))
        if member is None:
            return self._targets.mismatch(path, f"{type(live).__name__} has no member {repr(value)[:60]}")
        return lambda: member

    def _config(self, node: Typed, live: Any, path: str, mode: Mode) -> Finish:
        flags = configs.flags(live)
        finish = self._plan(node.content, configs.content(live), path, mode)
        if mode is not Mode.USER:
            return lambda: configs.make(finish(), flags)
        if not tree.holds(node, Stored, Object):
            try:  # A structured config checks the types of what it is given.
                configs.refill(copy.deepcopy(live), self._loader.build(node.content))
            except configs.refusals() as error:
                return self._targets.mismatch(path, str(error).splitlines()[0])
        return lambda: live if configs.refill(live, saved := finish()) else configs.make(saved, flags)

    def _generator(self, node: Typed, live: Any, parts: values.Parts, path: str) -> Finish:
        """Even an object's is set in place, since a loader or a sampler shares it."""
        state = self._loader.build(node.content)
        with self._loader.well_formed():
            here, saved = generators.algorithm(parts.content), generators.algorithm(state)
            if here != saved:
                return self._targets.mismatch(path, f"a {here} generator here, {saved!r} in the checkpoint")
            fresh = generators.make(node.tag, state, getattr(live, "device", None))
        return (lambda: generators.set_state(live, state)) if self._claim(live, node) else lambda: fresh


def _put(live: Any, value: Any, mode: Mode) -> Any:
    """The caller's own container with the items of `value`, if it can take them."""
    if mode is not Mode.USER or isinstance(live, tuple | frozenset):
        return value
    if isinstance(live, bytearray):
        live[:] = value
        return live
    return instances.refill(live, value)


def _tensors_in(live: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(live, torch.Tensor):
        return [live]
    held = content(live)
    held = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else ()
    return [] if depth > tree.MAX_DEPTH else [one for each in held for one in _tensors_in(each, depth + 1)]
