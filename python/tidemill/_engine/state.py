"""The Engine's state by name: loading it, reading it, and the tree that checkpoints store.

That tree is stored for ever, so docs/layouts.md specifies it and `VERSIONS` name its kinds.
"""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tidemill import _core
from tidemill._core import Error, HostOptimizer, HostTensor, Plane
from tidemill._engine.base import Base, digest
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.hf.source import Source
from tidemill._engine.hf.stored import OTHER_SCHEMES, unquantised
from tidemill._engine.options import Options
from tidemill._engine.published import PLAIN, Published, plain
from tidemill._state import owners
from tidemill._tensors import dense, dtype_name, torch_dtype, view

# The second leaves out the frozen weights, and names the model that has them.
VERSIONS = WHOLE, OVER_A_BASE = 1, 2
_MOMENTS = {"exp_avg": Plane.EXP_AVG, "exp_avg_sq": Plane.EXP_AVG_SQ}

Leaf = HostTensor | torch.Tensor


def read(leaf: Leaf) -> torch.Tensor:
    """A leaf's values once the updates queued so far are done."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    values = torch.empty(leaf.shape, dtype=torch_dtype(leaf.dtype), device="cpu")
    _core.read_host_tensor(leaf, view(values))
    return values


def _write(leaf: Leaf, values: torch.Tensor) -> None:
    if isinstance(leaf, torch.Tensor):
        leaf.copy_(values.detach())
    else:
        values = dense(values.detach().to("cpu", torch_dtype(leaf.dtype)))
        _core.write_host_tensor(leaf, view(values))


def _entries(weight: Weight) -> list[tuple[list[int], bool, str | None]]:
    """What the core holds for a weight: a shape, whether it is trained, and the dtype if it is no master."""
    if weight.form is None or weight.form.scheme == PLAIN:
        return [
            (list(weight.shape), weight.trainable, weight.form and dtype_name(weight.form.parts[0].dtype))
        ]
    return [([part.nbytes], False, "uint8") for part in weight.form.parts]


class HostState:
    def __init__(
        self, skeleton: Skeleton, options: Options, device: torch.device, threads: int, tiers: Sequence[int]
    ) -> None:
        self.optimizer = HostOptimizer(
            [[entry for weight in block for entry in _entries(weight)] for block in skeleton.blocks],
            bfloat16=options.dtype == torch.bfloat16,
            betas=options.betas,
            eps=options.eps,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
            streaming=options.update == "streaming",
            threads=threads,
            folders=options.offload_folders,
            tiers=list(tiers),
        )
        self.config_text = skeleton.config.to_json_string(use_diff=False)
        self.generation_config: str | None = None
        self.adapter = skeleton.adapter
        self.base = None if skeleton.saves_frozen else Base()
        # What checkpoints hold.
        self.model: dict[str, Leaf] = {}
        self._moments: dict[str, dict[str, Leaf]] = {key: {} for key in _MOMENTS}
        # Where each weight's parts start in its block, in elements of the compute dtype.
        self.offsets: dict[str, list[int]] = {}
        # Frozen weights held in 16 bits, to which a checkpoint has given values that need more.
        self.inexact: set[str] = set()
        self._weights = {name: weight for weight in skeleton.weights for name in weight.names}
        # Each weight's block, and its entries there.
        self._places: dict[str, tuple[int, list[int]]] = {}
        for block, weights in enumerate(skeleton.blocks):
            numbers = itertools.count()
            for weight in weights:
                entries = [next(numbers) for _ in _entries(weight)]
                self._places[weight.name] = block, entries
                self.offsets[weight.name] = [self.optimizer.offset(block, index) for index in entries]
                if weight.saved:
                    (self.model[weight.name],) = self._handles(weight, Plane.MASTER)
                for key, plane in _MOMENTS.items() if weight.trainable else ():
                    (self._moments[key][weight.name],) = self._handles(weight, plane)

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
        config = unquantised(source.config)
        config.name_or_path = str(source.folder.absolute())
        self.config_text = config.to_json_string(use_diff=False)
        self.generation_config = source.generation_config
        if self.base:
            self.base.name = config.name_or_path if os.path.isdir(source.name) else source.name

    def values(self, name: str) -> torch.Tensor:
        """A float32 copy of any weight, whether or not checkpoints hold it, or else a buffer."""
        if (weight := self._weights.get(name)) is None:
            return read(self.model[name])
        if weight.form is None or weight.form.scheme == PLAIN:
            return read(*self._handles(weight, Plane.MASTER))
        parts = zip(self._handles(weight, Plane.BYTES), weight.form.parts, strict=True)
        held = tuple(read(handle).view(part.dtype).view(part.shape) for handle, part in parts)
        return Published(weight.form.scheme, held).values()

    def load_weights(
        self,
        tensors: Iterable[tuple[str, Published | torch.Tensor]],
        *,
        fresh: bool,
        grown_from: int | None = None,
    ) -> None:
        """Fills a new state, but for the adapter's factors.

        Fresh weights come without buffers, which keep their initial values. `grown_from` is the size of the
        tensors' vocabulary, if the model's is larger.
        """
        factors = (
            {name for target in self.adapter.targets for name in target.names} if self.adapter else set()
        )
        missing = {*self._places, *(() if fresh else self._device_buffers)} - factors
        for given, each in tensors:
            found = each if isinstance(each, Published) else plain(each)
            weight = self._weights.get(given)
            name, shape = (weight.name, weight.shape) if weight else (given, self.model[given].shape)
            if self.base and weight and not weight.saved and name in missing:
                self.base.digests[name] = digest(found)
            if grown_from and found.shape != tuple(shape):
                found = plain(vocabulary.fit(found.values(), shape, grown_from))
            if list(found.shape) != list(shape):
                raise Error(f"{given} is {list(found.shape)}, but the config says {list(shape)}")
            if weight and found.scheme == PLAIN and not found.parts[0].is_floating_point():
                raise Error(f"{given} is quantised ({found.parts[0].dtype}), and {OTHER_SCHEMES}")
            if name in missing:
                self.write(name, found)
                missing.remove(name)
            elif not torch.equal(self.values(name), self._as_held(name, found).values().float()):
                raise Error(
                    f"the config ties {' and '.join(self._weights[name].names)}, but their weights differ; "
                    "set tie_word_embeddings to false in config.json"
                )
            del each, found
        if missing:
            raise Error(f"the weights lack {len(missing)} of the model's tensors, such as {min(missing)}")
        self._upload_buffers()

    def write(self, name: str, found: Published) -> None:
        """Only for a state that no step or checkpoint has used yet."""
        weight = self._weights.get(name)
        if weight is None or weight.form is None:
            _write(
                self.model[name] if weight is None else self._handles(weight, Plane.MASTER)[0], found.values()
            )
            return
        for handle, part in zip(
            self._handles(weight, Plane.BYTES), self._as_held(name, found).parts, strict=True
        ):
            _write(handle, dense(part).reshape(-1).view(torch.uint8))

    def load_adapter(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, values in tensors:
            self.write(name, plain(values))
        self._upload_buffers()

    def _as_held(self, name: str, found: Published) -> Published:
        """This rounds only the new rows of a grown vocabulary."""
        form = self._weights[name].form
        return plain(found.values().to(form.parts[0].dtype)) if form and form.scheme == PLAIN else found

    def _handles(self, weight: Weight, plane: Plane) -> list[HostTensor]:
        block, entries = self._places[weight.name]
        return [self.optimizer.tensor(block, index, plane) for index in entries]

    def descriptions(self) -> dict[str, str | None]:
        """The entries of the tree that say what the tensors belong to."""
        found: dict[str, str | None] = {"config": self.config_text}
        if self.base:
            found |= {
                "base": self.base.to_text(),
                "adapter": self.adapter.to_text() if self.adapter else None,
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

    def load_tree(self, tree: Any, changes: list[str], *, in_place: bool) -> None:
        """Checks everything before it changes anything.

        `changes` are how its config differs, and `in_place` says that our own leaves were filled.
        """
        if _entry(tree, "version") not in VERSIONS:
            raise Error(f"this Engine state has version {tree['version']!r}, and this tidemill reads 1 and 2")
        if self.base and tree["version"] == OVER_A_BASE:
            _entry(tree, "base")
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
        narrow = (each.name for each in self._weights.values() if each.form and each.saved)
        places = {name: self._places[name] for name in narrow}
        self.inexact = {
            name for name, (block, (at,)) in places.items() if not self.optimizer.is_exact(block, at)
        }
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
                "are the model, the frozen parameters and the adapter's targets the same?"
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
