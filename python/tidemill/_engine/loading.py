"""Gives a new Engine its first weights, so that the ranks' rows are those of one model.

Each function is collective, in a round that the caller has begun.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tidemill._archive.samples import sample_digests
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error
from tidemill._engine.hf.conversion import Pretrained
from tidemill._engine.hf.peft_files import Request
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import Source
from tidemill._engine.state import HostState


def load_pretrained(state: HostState, ranks: Ranks, model: Any, lora: Request | None, found: Source) -> None:
    def fill() -> None:
        tensors = Pretrained(model, found.stored).lazily()
        state.load_weights(tensors, fresh=False, grown_from=found.grown_from)

    _require_same(ranks, "weights", found.name, found.weight_files)
    _load(state, ranks, model, lora, fill)


def load_random(
    state: HostState, ranks: Ranks, model: Any, lora: Request | None, config: PreTrainedConfig
) -> None:
    _load(state, ranks, model, lora, lambda: state.load_weights(Skeleton(config).fresh_weights(), fresh=True))
    if ranks.size > 1:  # They were made with the Engine, from each rank's own seed.
        for buffer in state.buffers.values():
            ranks.spread(buffer)
        state.upload_buffers()


def describe_as_first_rank(state: HostState, ranks: Ranks) -> None:
    """A checkpoint has one description of the model, though hosts may keep its files in different places."""
    if ranks.size > 1:
        mine = state.config_text, state.generation_config, state.adapter_text, state.base and state.base.name
        state.config_text, state.generation_config, state.adapter_text, name = ranks.decide(lambda: mine)
        if state.base:
            state.base.name = str(name)


def _load(state: HostState, ranks: Ranks, model: Any, lora: Request | None, fill: Callable[[], None]) -> None:
    def load() -> None:
        fill()
        adapter = state.adapter
        state.finish_loading(lora.first_values(adapter, model, state.holds) if lora and adapter else ())

    if lora and lora.file:
        _require_same(ranks, "adapters", str(lora.file), [lora.file])
    with _first_ranks_randomness(ranks):
        ranks.together(load)
    if state.base:
        for digests in ranks.each(state.base.digests):
            state.base.digests |= digests


@contextmanager
def _first_ranks_randomness(ranks: Ranks) -> Iterator[None]:
    """Ranks that had rank 0's seed stay in step with it. Any other gets its own generator back."""
    own, first = torch.get_rng_state(), torch.get_rng_state()
    ranks.spread(first)
    torch.set_rng_state(first)
    try:
        yield
    finally:
        if not torch.equal(own, first):
            torch.set_rng_state(own)


def _require_same(ranks: Ranks, what: str, place: str, files: Sequence[Path]) -> None:
    if ranks.size == 1:
        return
    mine = ranks.together(lambda: sample_digests(files))
    first_place, first = ranks.decide(lambda: (place, mine))

    def compare() -> None:
        if differing := {name for name, _ in mine.items() ^ first.items()}:
            raise Error(
                f"the ranks were given different {what}: {min(differing)} in {place} is not the same as in "
                f"rank 0's {first_place}; give every rank the same files"
            )

    ranks.together(compare)
