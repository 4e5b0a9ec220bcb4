"""Turns a block's frozen weights, as they crossed the link, into the values that its modules compute with.

A weight that was published in the compute dtype, and has no adapter to merge, is used where it arrives.
"""

from collections.abc import Callable

import torch

from tidemill._core import Pipeline
from tidemill._engine import published
from tidemill._engine.hf.skeleton import Skeleton, Weight
from tidemill._engine.published import Published
from tidemill._engine.state import HostState


class Expansion:
    def __init__(
        self,
        skeleton: Skeleton,
        state: HostState,
        pipeline: Pipeline,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._state, self._pipeline, self._dtype = state, pipeline, dtype
        self._weights = [[each for each in block if each.expands(dtype)] for block in skeleton.blocks]
        self._parameter: Callable[[str], torch.Tensor] = skeleton.model.get_parameter
        outer, *layers = (sum(each.expanded_elements for each in block) for block in self._weights)
        # What lies outside the layers is needed all through a step. The layers take turns.
        scratch = [torch.empty(size, dtype=dtype, device=device) for size in (outer, max(layers))]
        self._places: dict[str, torch.Tensor] = {}
        for block, weights in enumerate(self._weights):
            start = 0
            for weight in weights:
                flat = scratch[block > 0][start : start + weight.shape.numel()]
                self._places[weight.name] = (
                    weight.form.place_in(flat) if weight.form else flat.view(weight.shape)
                )
                start += weight.expanded_elements
        if any(weight.form and weight.form.scheme == published.MXFP4 for weight in skeleton.weights):
            published.prepare(device, dtype)

    def view(self, block: int, weight: Weight) -> torch.Tensor:
        """Where the modules find the weight. It is good until the pipeline moves the block."""
        place = self._places.get(weight.name)
        # `.data` gives each view a version counter of its own, and no base for the compiler to guard.
        return (self._arrived(block, weight).parts[0] if place is None else place).data

    @torch.no_grad()
    def expand(self, block: int) -> None:
        """To be called once the block's weights are on the device, before each pass through it."""
        for weight in self._weights[block]:
            place = self._places[weight.name]
            if (exact := self._state.exact_values(weight.name)) is not None:
                place.copy_(exact)
            else:
                self._arrived(block, weight).expand(place)
            if target := weight.merged_adapter:
                target.merge(place, *map(self._parameter, target.names))

    def _arrived(self, block: int, weight: Weight) -> Published:
        slot = torch.from_dlpack(self._pipeline.weights(block))
        form = weight.form or published.plain(torch.empty(weight.shape, dtype=self._dtype, device="meta"))
        starts = (start * self._dtype.itemsize for start in self._state.offsets[weight.name])
        parts = (
            slot[start : start + part.nbytes].view(part.dtype).view(part.shape)
            for start, part in zip(starts, form.parts, strict=True)
        )
        return Published(form.scheme, tuple(parts))
