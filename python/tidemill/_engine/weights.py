"""The Engine's weights, moments and buffers by name: their places in the core, and reading them.

With several ranks, each holds its rows of every weight and moment, and all of each buffer. Nothing here
exchanges anything with the others.
"""

import itertools
import math
from collections.abc import Sequence

import torch

from tidemill import _core
from tidemill._core import Error, HostOptimizer, HostTensor, Plane
from tidemill._engine.base import Base
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.options import Options, resolve_dtype
from tidemill._engine.published import PLAIN, Published
from tidemill._engine.shards import ALONE, Shards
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


def is_packed(weight: Weight) -> bool:
    return weight.form is not None and weight.form.scheme != PLAIN


def _entries(weight: Weight) -> list[tuple[list[int], bool, str | None]]:
    """What the core holds for a weight: a shape, whether it is trained, and the dtype if it is no master."""
    if weight.form is None or not is_packed(weight):
        return [
            (list(weight.shape), weight.trainable, weight.form and dtype_name(weight.form.parts[0].dtype))
        ]
    return [([part.nbytes], False, "uint8") for part in weight.form.parts]


class HostWeights:
    def __init__(
        self,
        skeleton: Skeleton,
        options: Options,
        device: torch.device,
        threads: int,
        tiers: Sequence[int],
        shards: Shards = ALONE,
    ) -> None:
        self.shards = shards
        self.optimizer = HostOptimizer(
            [
                [
                    (shards.reserved(shape), trained, dtype)
                    for weight in block
                    for shape, trained, dtype in _entries(weight)
                ]
                for block in skeleton.blocks
            ],
            bfloat16=options.dtype == torch.bfloat16,
            betas=options.betas,
            eps=options.eps,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
            streaming=options.update == "streaming",
            threads=threads,
            folders=shards.folders(options.offload_folders),
            tiers=list(tiers),
        )
        self.adapter = skeleton.adapter
        self.base = None if skeleton.saves_frozen else Base()
        # What checkpoints hold.
        self.model: dict[str, Leaf] = {}
        self._moments: dict[str, dict[str, Leaf]] = {key: {} for key in _MOMENTS}
        # Where each weight's parts start in its block on the device, in elements of the compute dtype.
        self.offsets: dict[str, list[int]] = {}
        # Frozen weights held in 16 bits, to which a checkpoint has given values that need more.
        self.inexact: set[str] = set()
        # Any other is used as it arrives on the device, in the compute dtype.
        dtype = resolve_dtype(options.dtype, device)
        self.may_be_inexact = [w.name for w in skeleton.weights if w.form and w.saved and w.expands(dtype)]
        # With several ranks: all of each such weight, of any rank. None from a restore until they have met.
        self.gathered: dict[str, torch.Tensor] | None = {}
        self._weights = {name: weight for weight in skeleton.weights for name in weight.names}
        # Each weight's block, and its entries there.
        self._places: dict[str, tuple[int, list[int]]] = {}
        for block, weights in enumerate(skeleton.blocks):
            numbers = itertools.count()
            for weight in weights:
                entries = [next(numbers) for _ in _entries(weight)]
                self._places[weight.name] = block, entries
                self.offsets[weight.name] = [
                    shards.on_device(self.optimizer.offset(block, i)) for i in entries
                ]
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

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that checkpoints hold, and not copies of them."""
        return {name: read(self.model[name]) for name in self._device_buffers}

    def parts(self, name: str) -> list[Leaf]:
        """What this rank holds of any weight, whether or not checkpoints hold it, or else of a buffer."""
        if (weight := self._weights.get(name)) is None:
            return [self.model[name]]
        return list(self._handles(weight, Plane.BYTES if is_packed(weight) else Plane.MASTER))

    def values(self, name: str) -> torch.Tensor:
        """A float32 copy of a weight, or else a buffer."""
        if self.shards.size > 1:
            raise Error(f"cannot read {name}: this rank holds only its own rows of it")
        return self.assemble(name, [read(part) for part in self.parts(name)])

    def blank(self, name: str) -> torch.Tensor:
        """What `values` gives, without the data."""
        if weight := self._weights.get(name):
            return torch.empty(weight.shape, dtype=torch.float32, device="meta")
        return read(self.model[name]).to("meta")

    def exact_values(self, name: str) -> torch.Tensor | None:
        """Those of a weight whose 16 bits are not all of its value."""
        if self.shards.size == 1:
            return self.values(name) if name in self.inexact else None
        assert self.gathered is not None
        return self.gathered.get(name)

    def assemble(self, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        """The values, given all the rows of each of its `parts`."""
        weight = self._weights.get(name)
        if not (weight and weight.form and is_packed(weight)):
            return parts[0]
        pairs = zip(parts, weight.form.parts, strict=True)
        held = tuple(flat.view(part.dtype).view(part.shape) for flat, part in pairs)
        return Published(weight.form.scheme, held).values()

    def _handles(self, weight: Weight, plane: Plane) -> list[HostTensor]:
        block, entries = self._places[weight.name]
        pairs = zip(entries, _entries(weight), strict=True)
        return [self.shards.handle(self.optimizer.tensor(block, i, plane), shape) for i, (shape, *_) in pairs]

    def _clear_spare_rows(self) -> None:
        """No checkpoint holds the room that this rank does not fill, and a restore must repair that too."""
        for name, (block, entries) in self._places.items() if self.shards.size > 1 else ():
            weight = self._weights[name]
            held = math.prod(self.shards.held(weight.shape))
            for plane in [Plane.MASTER] * weight.saved + [*_MOMENTS.values()] * weight.trainable:
                self.optimizer.tensor(block, entries[0], plane).clear_from(held)

    def _find_inexact(self) -> None:
        places = ((name, *self._places[name]) for name in self.may_be_inexact)
        self.gathered = None if self.may_be_inexact else {}
        self.inexact = {name for name, block, (index,) in places if not self.optimizer.is_exact(block, index)}

    def upload_buffers(self) -> None:
        for name, on_device in self._device_buffers.items():
            on_device.copy_(read(self.model[name]))
