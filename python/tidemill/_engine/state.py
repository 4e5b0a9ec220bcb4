"""The Engine's state as the tree that checkpoints store, and loading such a tree.

That tree is stored for ever, so docs/layouts.md specifies it and `VERSIONS` name its kinds.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from tidemill._core import Error, HostTensor
from tidemill._engine.adapter import Adapter
from tidemill._engine.base import Base
from tidemill._engine.filling import FillableWeights
from tidemill._engine.hf.changes import changed_settings, refused_changes
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import Source
from tidemill._engine.hf.stored import unquantised
from tidemill._engine.options import Options
from tidemill._engine.shards import ALONE, Shards
from tidemill._engine.weights import Leaf as Leaf
from tidemill._engine.weights import read as read
from tidemill._engine.weights import write_leaf
from tidemill._state import owners
from tidemill._tensors import dtype_name

# The second leaves out the frozen weights, and names the model that has them.
VERSIONS = WHOLE, OVER_A_BASE = 1, 2


class HostState(FillableWeights):
    def __init__(
        self,
        skeleton: Skeleton,
        options: Options,
        device: torch.device,
        threads: int,
        tiers: Sequence[int],
        shards: Shards = ALONE,
    ) -> None:
        super().__init__(skeleton, options, device, threads, tiers, shards)
        self.config_text = skeleton.config.to_json_string(use_diff=False)
        self.generation_config: str | None = None
        self.adapter_text = self.adapter.to_text() if self.adapter else None

    def name_source(self, source: Source) -> None:
        """The stored config names the source's folder, so that `tidemill export` finds its files."""
        config = unquantised(source.config)
        config.name_or_path = str(source.folder.absolute())
        self.config_text = config.to_json_string(use_diff=False)
        self.generation_config = source.generation_config
        if self.base:
            self.base.name = config.name_or_path if os.path.isdir(source.name) else source.name

    def descriptions(self) -> dict[str, str | None]:
        """The entries of the tree that say what the tensors belong to."""
        found: dict[str, str | None] = {"config": self.config_text}
        if self.base:
            found |= {
                "base": self.base.to_text(),
                "adapter": self.adapter_text,
            }
        return found

    def tree(self) -> dict[str, Any]:
        moments = {key: dict(leaves) for key, leaves in self._moments.items()}
        return {
            "version": self._version,
            **self.descriptions(),
            "generation_config": self.generation_config,
            "model": dict(self.model),
            "optimizer": {"step": self.optimizer.steps, **moments},
        }

    @property
    def _version(self) -> int:
        return OVER_A_BASE if self.base else WHOLE

    def owns(self, handle: object) -> bool:
        planes = (self.model, *self._moments.values())
        return any(leaf is handle for leaves in planes for leaf in leaves.values())

    def is_torn(self) -> bool:
        """Whether an update or a restore stopped half way. One that is still queued may yet do so."""
        with suppress(Error):
            self.optimizer.wait()
        return self.optimizer.torn

    def is_all_in(self, parts: object) -> bool:
        given = set(map(id, tree_leaves(parts)))
        return given.issuperset(map(id, tree_leaves([self.model, self._moments])))

    def changes(
        self, saved: Mapping[Any, Any], accepted: bool | tuple[str, ...], config: PreTrainedConfig, model: Any
    ) -> list[tuple[str, str]]:
        """How a saved tree computes something else than `model`: each line with the tree's key for it."""
        found = []
        if self.base and "base" in saved and (problem := self.base.difference(Base.from_text(saved["base"]))):
            found.append(("base", problem))
        if accepted is True:
            return found
        settings = {}
        if "config" in saved:
            settings["config"] = changed_settings(saved["config"], self.config_text, config, model)
        if self.adapter and saved.get("adapter"):
            settings["adapter"] = self.adapter.changes(Adapter.from_text(saved["adapter"]))
        return found + [
            (key, line) for key in settings for line in refused_changes(settings[key], accepted or ())
        ]

    def load_tree(self, tree: Any, changes: list[str], *, in_place: bool) -> None:
        """Checks everything before it changes anything.

        `changes` are how its config differs, and `in_place` says that our own leaves were filled.
        """
        if _entry(tree, "version") not in VERSIONS:
            raise Error(f"this Engine state has version {tree['version']!r}, and this tidemill reads 1 and 2")
        if tree["version"] == OVER_A_BASE and not (self.base and _entry(tree, "base")):
            raise Error(
                "this Engine state has version 2, which leaves out the frozen weights; load it into an "
                "Engine with the same base model, lora and freeze"
            )
        optimizer = _entry(tree, "optimizer")
        steps = _entry(optimizer, "step")
        if not isinstance(steps, int) or not 0 <= steps < 2**63:
            raise Error(f"cannot load the Engine's state: its step is {steps!r}")
        pairs = _match("model", self.model, _entry(tree, "model"))
        for key, leaves in self._moments.items():
            pairs += _match(key, leaves, _entry(optimizer, key))
        if changes:
            raise Error(
                "cannot load the Engine's state, which is another model's:\n  " + "\n  ".join(changes)
            )
        owner = owners.engine_of(dict(optimizer))
        is_stale = bool(owner) and (steps != owner.steps or owner._state.is_torn())
        if in_place and owner and owner._state is self:
            is_stale = False
        elif any(ours is theirs for ours, theirs in pairs):
            is_stale |= self.is_torn()
        if is_stale:
            raise Error(
                "cannot go back to this state: state_dict() refers to the Engine's memory, which has changed "
                "since; keep a state with a Checkpointer or tidemill.save"
            )
        self.optimizer.begin_overwrite()
        for ours, theirs in pairs:
            if ours is not theirs:
                values = read(theirs)
                write_leaf(ours, self.shards.take(values) if _ranks(ours) and not _ranks(theirs) else values)
        self.upload_buffers()
        self._clear_spare_rows()
        self._find_inexact()
        self.optimizer.end_overwrite(steps)


def _entry(tree: Any, key: str) -> Any:
    if not isinstance(tree, Mapping) or key not in tree:
        raise Error(
            f"cannot load the Engine's state: it has no {key!r}, so it is not from Engine.state_dict()"
        )
    return tree[key]


def _match(part: str, ours: dict[str, Leaf], theirs: Any) -> list[tuple[Leaf, Leaf]]:
    given = set(theirs) if isinstance(theirs, Mapping) else set()
    for verb, names in (("lacks", ours.keys() - given), ("has an unknown", given - ours.keys())):
        if names:
            raise Error(
                f"cannot load the Engine's state: its {part} {verb} {min(map(str, names))}; "
                "are the model, the frozen parameters and the adapter's targets the same?"
            )
    for name, leaf in ours.items():
        if _ranks(theirs[name]) and _ranks(theirs[name]) != _ranks(leaf):
            raise Error(
                "cannot load the Engine's state: it is one rank's share of an Engine on the ranks "
                f"{_ranks(theirs[name])}; save it with a Checkpointer that has that group=, and "
                "restore from there"
            )
        if _describe(theirs[name]) != _describe(leaf):
            raise Error(
                f"cannot load the Engine's state: {name} in its {part} is {_describe(theirs[name])}, "
                f"and this model needs {_describe(leaf)}"
            )
    return [(leaf, theirs[name]) for name, leaf in ours.items()]


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, Leaf):
        return f"a {type(leaf).__name__}"
    if isinstance(leaf, HostTensor):
        return f"{leaf.dtype}{leaf.whole_shape}"
    return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"


def _ranks(leaf: Any) -> list[int]:
    return leaf.ranks if isinstance(leaf, HostTensor) else []
