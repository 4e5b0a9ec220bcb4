"""The Engine's state by name: loading it, reading it, and the tree that checkpoints store.

That tree is stored for ever, so docs/layouts.md specifies it and `VERSION` names it.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tidemill import _core
from tidemill._core import Error, HostOptimizer, HostTensor, Plane
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import Source
from tidemill._engine.options import Options
from tidemill._state import owners
from tidemill._tensors import dense, dtype_name, view

VERSION = 1
_MOMENTS = {"exp_avg": Plane.EXP_AVG, "exp_avg_sq": Plane.EXP_AVG_SQ}

Leaf = HostTensor | torch.Tensor


def read(leaf: Leaf) -> torch.Tensor:
    """A leaf's values once the updates queued so far are done."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    values = torch.empty(leaf.shape, dtype=torch.float32, device="cpu")
    _core.read_host_tensor(leaf, view(values))
    return values


def _write(leaf: Leaf, values: torch.Tensor) -> None:
    if isinstance(leaf, torch.Tensor):
        leaf.copy_(values.detach())
    else:
        values = dense(values.detach().to("cpu", torch.float32))
        _core.write_host_tensor(leaf, view(values))


class HostState:
    def __init__(self, skeleton: Skeleton, options: Options, device: torch.device, threads: int) -> None:
        self.optimizer = HostOptimizer(
            [[(list(weight.shape), weight.trainable) for weight in block] for block in skeleton.blocks],
            bfloat16=options.dtype == torch.bfloat16,
            betas=options.betas,
            eps=options.eps,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
            streaming=options.update == "streaming",
            threads=threads,
        )
        self.config_text = skeleton.config.to_json_string(use_diff=False)
        self.generation_config: str | None = None
        self.model: dict[str, Leaf] = {}
        self._moments: dict[str, dict[str, Leaf]] = {key: {} for key in _MOMENTS}
        self._stored_name = {name: weight.name for weight in skeleton.weights for name in weight.names}
        for block, weights in enumerate(skeleton.blocks):
            for index, weight in enumerate(weights):
                self.model[weight.name] = self.optimizer.tensor(block, index, Plane.MASTER)
                for key, plane in _MOMENTS.items() if weight.trainable else ():
                    self._moments[key][weight.name] = self.optimizer.tensor(block, index, plane)

        # Buffers are small and never trained, so the device keeps a copy of each.
        self._device_buffers: dict[str, torch.Tensor] = {}
        precise = skeleton.model._keep_in_fp32_modules_strict or ()
        for name, value in skeleton.fresh_buffers().items():
            keep = any(part in name for part in precise)
            on_device = value.to(
                device, value.dtype if keep else skeleton.model.get_buffer(name).dtype, copy=True
            )
            skeleton.assign(name, on_device)
            if name in skeleton.persistent_buffers:
                self.model[name] = value
                self._device_buffers[name] = on_device

    def name_source(self, source: Source) -> None:
        """The stored config names the source's folder, so that `tidemill export` finds its files."""
        config = copy.deepcopy(source.config)
        config.name_or_path = str(source.folder.absolute())
        self.config_text = config.to_json_string(use_diff=False)
        self.generation_config = source.generation_config

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]], *, fresh: bool) -> None:
        """Fills a new state. Fresh weights come without buffers, which keep their initial values."""
        missing = set(self.model) - set(self._device_buffers if fresh else ())
        for given, values in tensors:
            name = self._stored_name.get(given, given)
            leaf = self.model[name]
            if list(values.shape) != list(leaf.shape):
                raise Error(f"{given} is {list(values.shape)}, but the config says {list(leaf.shape)}")
            if isinstance(leaf, HostTensor) and not values.is_floating_point():
                raise Error(f"{given} is quantised ({values.dtype}); training needs full-precision weights")
            if name in missing:
                _write(leaf, values)
                missing.remove(name)
            elif not torch.equal(read(leaf), values.float()):
                tied = " and ".join(alias for alias, stored in self._stored_name.items() if stored == name)
                raise Error(
                    f"the config ties {tied}, but their weights differ; "
                    "set tie_word_embeddings to false in config.json"
                )
            del values
        if missing:
            raise Error(f"the weights lack {len(missing)} of the model's tensors, such as {min(missing)}")
        self._upload_buffers()

    def tree(self) -> dict[str, Any]:
        moments = {key: dict(leaves) for key, leaves in self._moments.items()}
        return {
            "version": VERSION,
            "config": self.config_text,
            "generation_config": self.generation_config,
            "model": dict(self.model),
            "optimizer": {"step": self.optimizer.steps, **moments},
        }

    def owns(self, handle: object) -> bool:
        planes = (self.model, *self._moments.values())
        return any(leaf is handle for leaves in planes for leaf in leaves.values())

    def load_tree(self, tree: Any, changes: list[str], *, in_place: bool) -> None:
        """Checks everything before it changes anything.

        `changes` are how its config differs, and `in_place` says that our own leaves were filled.
        """
        if _entry(tree, "version") != VERSION:
            raise Error(
                f"this Engine state has version {tree['version']!r}, and this tidemill reads {VERSION}"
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
        if (
            owner
            and not (in_place and owner._state is self)
            and (steps != owner.steps or owner._state.optimizer.torn)
        ):
            raise Error(
                "cannot go back to this state: state_dict() refers to the Engine's memory, which has changed "
                "since; keep a state with a Checkpointer or tidemill.save"
            )
        self.optimizer.begin_overwrite()
        for ours, theirs in pairs:
            if ours is not theirs:
                _write(ours, read(theirs))
        self._upload_buffers()
        self.optimizer.end_overwrite(steps)

    def _upload_buffers(self) -> None:
        for name, on_device in self._device_buffers.items():
            on_device.copy_(read(self.model[name]))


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
                "are the model and the frozen parameters the same?"
            )
    for name, leaf in ours.items():
        if _describe(theirs[name]) != _describe(leaf):
            raise Error(
                f"cannot load the Engine's state: {name} in its {part} is {_describe(theirs[name])}, "
                f"and this model needs {_describe(leaf)}"
            )
    return [(leaf, theirs[name]) for name, leaf in ours.items()]


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, Leaf):
        return f"a {type(leaf).__name__}"
    return f"{leaf.dtype if isinstance(leaf, HostTensor) else dtype_name(leaf.dtype)}{list(leaf.shape)}"
