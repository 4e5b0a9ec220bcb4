"""The Engine's weights, moments and buffers by name: their places in the core, loading and reading."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from tidemill import _core
from tidemill._core import Error, HostOptimizer, HostTensor, Plane
from tidemill._engine.base import Base, digest
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.hf.stored import OTHER_SCHEMES
from tidemill._engine.options import Options
from tidemill._engine.published import PLAIN, Published, plain
from tidemill._tensors import dense, dtype_name, torch_dtype, view

_MOMENTS = {"exp_avg": Plane.EXP_AVG, "exp_avg_sq": Plane.EXP_AVG_SQ}

Leaf = HostTensor | torch.Tensor


def read(leaf: Leaf) -> torch.Tensor:
    """A leaf's values once the updates queued so far are done."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    values = torch.empty(leaf.shape, dtype=torch_dtype(leaf.dtype), device="cpu")
    _core.read_host_tensor(leaf, view(values))
    return values


def write_leaf(leaf: Leaf, values: torch.Tensor) -> None:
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


class HostWeights:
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
        targets = self.adapter.targets if self.adapter else ()
        factors = {name for target in targets for name in target.names}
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
                self._fill(name, found)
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

    def _fill(self, name: str, found: Published) -> None:
        """Only for a state that no step or checkpoint has used yet."""
        if (weight := self._weights.get(name)) is None:
            write_leaf(self.model[name], found.values())
        elif weight.form is None:
            write_leaf(self._handles(weight, Plane.MASTER)[0], found.values())
        else:
            parts = self._as_held(name, found).parts
            for handle, part in zip(self._handles(weight, Plane.BYTES), parts, strict=True):
                write_leaf(handle, dense(part).reshape(-1).view(torch.uint8))

    def load_adapter(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, values in tensors:
            self._fill(name, plain(values))
        self._upload_buffers()

    def _as_held(self, name: str, found: Published) -> Published:
        """This rounds only the new rows of a grown vocabulary."""
        form = self._weights[name].form
        return plain(found.values().to(form.parts[0].dtype)) if form and form.scheme == PLAIN else found

    def _handles(self, weight: Weight, plane: Plane) -> list[HostTensor]:
        block, entries = self._places[weight.name]
        return [self.optimizer.tensor(block, index, plane) for index in entries]

    def _find_inexact(self) -> None:
        narrow = {each.name for each in self._weights.values() if each.form and each.saved}
        places = ((name, *self._places[name]) for name in narrow)
        self.inexact = {name for name, block, (index,) in places if not self.optimizer.is_exact(block, index)}

    def _upload_buffers(self) -> None:
        for name, on_device in self._device_buffers.items():
            on_device.copy_(read(self.model[name]))
