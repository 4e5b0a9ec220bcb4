"""What the ranks compare before they make an Engine, and what they add up in a step."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine.batches import MicroBatch
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.objectives import Computed
from tidemill._engine.options import Options
from tidemill._engine.peers import Peers

# The others may differ, since they change only where a rank keeps things and how fast it is.
_SHARED_OPTIONS = (
    "dtype",
    "lr",
    "betas",
    "eps",
    "weight_decay",
    "max_grad_norm",
    "update",
    "freeze",
    "timeout",
)
_LOCAL_SETTINGS = ("_name_or_path", "transformers_version")


def settings(options: Options, config: PreTrainedConfig, router_loss: bool) -> dict[str, Any]:
    found = {name: str(getattr(options, name)) for name in _SHARED_OPTIONS}
    found |= {"the kind of device": str(options.device).partition(":")[0], "router_loss": str(router_loss)}
    for name, value in options.lora.settings.items() if options.lora else ():
        found[f"lora's {name}"] = json.dumps(value, sort_keys=True, default=_plain)
    text = config.to_json_string(use_diff=False)
    return found | dict(_flat("the config's ", json.loads(text)))


def layout(skeleton: Skeleton) -> dict[str, str]:
    """All that the sizes of the collectives depend on."""
    return {
        weight.name: f"{'trained' if weight.trainable else 'frozen'} {list(weight.shape)} at {block}.{index}"
        + "".join(f" {part.dtype}{list(part.shape)}" for part in (weight.form.parts if weight.form else ()))
        for block, weights in enumerate(skeleton.blocks)
        for index, weight in enumerate(weights)
    }


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _flat(prefix: str, tree: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(f"{prefix}{key}.", value)
        elif key not in _LOCAL_SETTINGS:
            yield f"{prefix}{key}", value


class Counts(NamedTuple):
    micro_batches: int = 0
    tokens: int = 0
    label_tokens: int = 0

    @classmethod
    def of(cls, batches: Iterable[MicroBatch]) -> Self:
        return cls.total((1, batch.tokens, batch.label_tokens) for batch in batches)

    @classmethod
    def total(cls, parts: Iterable[Sequence[int]]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))

    def require_labels(self, action: str) -> None:
        if not self.micro_batches:
            raise Error(f"cannot {action}: there are no micro-batches")
        if not self.label_tokens:
            raise Error(
                f"cannot {action}: no token has a label, so there is no loss; were the answers cut off?"
            )


def on_host(computed: Computed) -> tuple[float, dict[str, float]]:
    return float(computed.loss), {name: float(value) for name, value in computed.metrics.items()}


def added(parts: Iterable[tuple[float, Mapping[str, float]]]) -> tuple[float, dict[str, float]]:
    """In the order given, so that every rank has the same bits."""
    total = 0.0
    metrics: dict[str, float] = {}
    for loss, reported in parts:
        total += loss
        for name, value in reported.items():
            metrics[name] = metrics.get(name, 0.0) + value
    return total, metrics


class Collectives:
    """For one run of the pipeline, which calls it as engine/sharing.h says. `mine` is this rank's result."""

    def __init__(self, ranks: Peers, mine: Callable[[], Computed]) -> None:
        assert ranks.transport
        self._ranks, self._mine = ranks, mine
        self.gather, self.reduce = ranks.transport.gather, ranks.transport.reduce
        # Of all ranks, after `total`.
        self.computed = Computed()

    def any(self, mine: bool) -> bool:
        return any(self._ranks.each(mine))

    def total(self, sum_of_squares: float) -> float:
        optimizer = self._ranks.optimizer
        assert optimizer
        mine = [sum_of_squares, optimizer.torn, on_host(self._mine())]
        squares, torn, results = zip(*self._ranks.each(mine, last=True), strict=True)
        self.computed, total = Computed(*added(results)), float(sum(squares))
        if math.isfinite(total):
            self._ranks.confirm()
        elif any(torn):
            optimizer.tear()
        return total
