"""The Engine's weights, moments and buffers by name: their places in the core, loading and reading.

With several ranks, each holds its rows of every weight and moment, and all of each buffer. Nothing here
exchanges anything with the others.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch.nn import functional

from tidemill import _core
from tidemill._core import Error, HostOptimizer, HostTensor, Plane
from tidemill._engine.base import Base, digest
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.hf.stored import OTHER_SCHEMES
from tidemill._engine.options import Options, resolve_dtype
from tidemill._engine.published import PLAIN, Published, Stack, plain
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


def _is_packed(weight: Weight) -> bool:
    return weight.form is not None and weight.form.scheme != PLAIN


def _entries(weight: Weight) -> list[tuple[list[int], bool, str | None]]:
    """What the core holds for a weight: a shape, whether it is trained, and the dtype if it is no master."""
    if weight.form is None or not _is_packed(weight):
        return [
            (list(weight.shape), weight.trainable, weight.form and dtype_name(weight.form.parts[0].dtype))
        ]
    return [([part.nbytes], False, "uint8") for part in weight.form.parts]


def _digested_by(shards: Shards, weights: Iterable[Weight]) -> set[str]:
    """A digest needs all of a weight, so the ranks divide the weights among them."""
    loads, mine = [0] * shards.size, set()
    for weight in weights:
        rank = loads.index(min(loads))
        loads[rank] += weight.shape.numel()
        if rank == shards.rank:
            mine.add(weight.name)
    return mine


def _whole(found: Published | Stack) -> Published:
    return found.whole() if isinstance(found, Stack) else found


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
                [(shards.reserved(shape), *rest) for weight in block for shape, *rest in _entries(weight)]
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
        # While loading: quantised embeddings and heads. A rank's bytes of one do not give its values.
        self._packed: dict[str, Published] = {}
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
        return list(self._handles(weight, Plane.BYTES if _is_packed(weight) else Plane.MASTER))

    def values(self, name: str) -> torch.Tensor:
        """A float32 copy of a weight, or else a buffer."""
        if self.shards.size > 1:
            raise Error(f"cannot read {name}: this rank holds only its own rows of it")
        return self.assemble(name, [read(part) for part in self.parts(name)])

    def exact_values(self, name: str) -> torch.Tensor | None:
        """Those of a weight whose 16 bits are not all of its value."""
        if self.shards.size == 1:
            return self.values(name) if name in self.inexact else None
        assert self.gathered is not None
        return self.gathered.get(name)

    def assemble(self, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        """The values, given all the rows of each of its `parts`."""
        weight = self._weights.get(name)
        if not (weight and weight.form and _is_packed(weight)):
            return parts[0]
        pairs = zip(parts, weight.form.parts, strict=True)
        held = tuple(flat.view(part.dtype).view(part.shape) for flat, part in pairs)
        return Published(weight.form.scheme, held).values()

    def holds(self, name: str, values: torch.Tensor) -> bool:
        """While loading: whether a weight or buffer has these values, as far as this rank can tell."""
        weight = self._weights.get(name)
        if weight is None or self.shards.size == 1:
            return torch.equal(self.values(name).float(), values.float())
        if _is_packed(weight):
            packed = self._packed.get(weight.name)
            return packed is not None and torch.equal(packed.values(), values.float())
        (mine,) = map(read, self.parts(name))
        return values.shape == weight.shape and torch.equal(mine, self.shards.take(values).float())

    def load_weights(
        self,
        tensors: Iterable[tuple[str, Published | Stack | torch.Tensor]],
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
        left_out = (each for name, each in self._weights.items() if name == each.name and not each.saved)
        to_digest = _digested_by(self.shards, left_out)
        for given, each in tensors:
            found = plain(each) if isinstance(each, torch.Tensor) else each
            weight = self._weights.get(given)
            name, shape = (weight.name, weight.shape) if weight else (given, self.model[given].shape)
            if self.base and name in to_digest and name in missing:
                found = _whole(found)
                self.base.digests[name] = digest(found)
            if grown_from and found.shape != tuple(shape):
                found = plain(vocabulary.fit(_whole(found).values(), shape, grown_from))
            if list(found.shape) != list(shape):
                raise Error(f"{given} is {list(found.shape)}, but the config says {list(shape)}")
            form = found.form if isinstance(found, Stack) else found.blank()
            if weight and form.scheme == PLAIN and not form.parts[0].is_floating_point():
                raise Error(f"{given} is quantised ({form.parts[0].dtype}), and {OTHER_SCHEMES}")
            if name in missing:
                self._fill(name, found)
                missing.remove(name)
            elif not self.holds(name, self._as_held(name, _whole(found)).values()):
                raise Error(
                    f"the config ties {' and '.join(self._weights[name].names)}, but their weights differ; "
                    "set tie_word_embeddings to false in config.json"
                )
            del each, found
        if missing:
            raise Error(f"the weights lack {len(missing)} of the model's tensors, such as {min(missing)}")
        self.upload_buffers()

    def _fill(self, name: str, found: Published | Stack) -> None:
        """Only for a state that no step or checkpoint has used yet."""
        if (weight := self._weights.get(name)) is None:
            write_leaf(self.model[name], _whole(found).values())
        elif weight.form and _is_packed(weight):
            if self.shards.size > 1 and self._places[name][0] == 0:
                self._packed[name] = found = _whole(found)
            spans = [self.shards.rows([part.nbytes]) for part in weight.form.parts]
            if any(spans):
                for leaf, flat in zip(self.parts(name), found.bytes_in(spans), strict=True):
                    write_leaf(leaf, flat)
        elif rows := self.shards.rows(weight.shape):
            values = found.values_in(rows).reshape(self.shards.held(weight.shape))
            if weight.form:
                self._fill_narrow(name, self._as_held(name, plain(values)))
            else:
                write_leaf(self.parts(name)[0], values)

    def _fill_narrow(self, name: str, mine: Published) -> None:
        """As bytes, which is quicker than through float32."""
        block, (index,) = self._places[name]
        room = self.optimizer.tensor(block, index, Plane.BYTES)
        (flat,) = mine.bytes_in([range(mine.nbytes)])
        spare = room.shape[0] - mine.nbytes
        write_leaf(room, functional.pad(flat, (0, spare)) if spare else flat)

    def finish_loading(self, adapter: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, values in adapter:
            self._fill(name, plain(values))
        self._packed.clear()
        self.upload_buffers()

    def _as_held(self, name: str, found: Published) -> Published:
        """This rounds only the new rows of a grown vocabulary."""
        form = self._weights[name].form
        return plain(found.values().to(form.parts[0].dtype)) if form and form.scheme == PLAIN else found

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
