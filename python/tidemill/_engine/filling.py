"""Fills a new host state with this rank's rows of a model's tensors, and reads little else of them."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch.nn import functional

from tidemill._core import Error, Plane
from tidemill._engine.base import digest
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.skeleton import Weight
from tidemill._engine.hf.stored import OTHER_SCHEMES
from tidemill._engine.published import PLAIN, Published, Stack, plain
from tidemill._engine.shards import Shards
from tidemill._engine.weights import HostWeights, is_packed, read, write_leaf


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


class FillableWeights(HostWeights):
    @cached_property
    def _packed(self) -> dict[str, Published]:
        """While loading: quantised embeddings and heads. A rank's bytes of one do not give its values."""
        return {}

    def holds(self, name: str, values: torch.Tensor) -> bool:
        """While loading: whether a weight or buffer has these values, as far as this rank can tell."""
        weight = self._weights.get(name)
        if weight is None or self.shards.size == 1:
            held = self.values(name) if weight else read(self.model[name])
            return torch.equal(held.float(), values.float())
        if is_packed(weight):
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
        elif weight.form and is_packed(weight):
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
