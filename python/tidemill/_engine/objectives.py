"""What a step or an evaluation computes from the last layer's output. None of it waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tidemill._core import Error
from tidemill._engine.batches import MicroBatch
from tidemill._engine.head import Head, upload
from tidemill._engine.loss import log_probs_of
from tidemill._engine.random_state import RandomState

LossFunction = Callable[
    [torch.Tensor, dict[str, Any]], torch.Tensor | tuple[torch.Tensor, Mapping[str, torch.Tensor | float]]
]


class Computed(NamedTuple):
    """Still on the device."""

    loss: torch.Tensor | float = 0.0
    metrics: Mapping[str, torch.Tensor | float] = {}
    # Each has a row for every labelled token.
    scores: Sequence[torch.Tensor] = ()


# The second argument is the number of labels that a mean is over.
Objective = Callable[[Head, int], Computed]


def mean_cross_entropy(head: Head, label_tokens: int) -> Computed:
    mean = torch.zeros((), dtype=torch.float64, device=head.device)
    for chunk, targets in enumerate(head.split(head.targets)):
        with torch.set_grad_enabled(head.training):
            hidden = head.input(chunk)
            loss = head.templates.loss(hidden, targets) / label_tokens
        mean += loss.detach()
        if head.training:
            loss.backward()
            head.keep_gradient(chunk, hidden)
    return Computed(mean)


def log_probs(head: Head, _label_tokens: int) -> Computed:
    return Computed(scores=[_Scores(head).values])


@torch.no_grad()
def top_log_probs(count: int, head: Head, _label_tokens: int) -> Computed:
    values = torch.empty(len(head.targets), count, dtype=torch.float32, device=head.device)
    ids = torch.empty_like(values, dtype=torch.int32)
    for chunk, (some_ids, some_values) in enumerate(zip(head.split(ids), head.split(values), strict=True)):
        top = head.templates.outside.logits(head.input(chunk)).float().log_softmax(-1).topk(count)
        some_ids.copy_(top.indices)
        some_values.copy_(top.values)
    return Computed(scores=[ids, values])


def users_loss(function: LossFunction, head: Head, _label_tokens: int) -> Computed:
    scores = _Scores(head)
    total = torch.zeros((), dtype=torch.float64, device=head.device)
    metrics: dict[str, torch.Tensor | float] = {}
    gradients = []
    for batch, values in zip(head.batches, by_batch(scores.values, head.batches), strict=True):
        leaf = values.detach().requires_grad_(head.training)
        given = tree_map_only(torch.Tensor, lambda each: upload(each, head.device), batch.given)
        with torch.set_grad_enabled(head.training):
            loss, reported = _checked(function(aligned(scored(leaf, batch), batch), given))
        total += upload(loss.detach(), head.device)
        for name, value in reported.items():
            metrics[name] = metrics.get(name, 0.0) + value
        if head.training:
            gradients.append(_gradient(loss, leaf))
    if head.training:
        # A loss can be infinite while its gradient is not. NaNs then make every rank skip the step.
        scores.backward(torch.cat(gradients).where(total.isfinite(), torch.nan))
    return Computed(total, metrics)


def by_batch(by_label: torch.Tensor, batches: Sequence[MicroBatch]) -> Sequence[torch.Tensor]:
    return torch.split(by_label, [batch.label_tokens for batch in batches])


def scored(values: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Without the columns that only other micro-batches asked for."""
    return values[:, 0] if batch.score_ids is None else values[:, : batch.score_ids.shape[1]]


def aligned(by_label: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Puts each labelled token's row where the caller had its label, among zeros."""
    rest = by_label.shape[1:]
    zeros = by_label.new_zeros(batch.targets.numel(), *rest)
    return zeros.index_copy(0, upload(batch.label_places(), by_label.device), by_label).view(
        *batch.shape, *rest
    )


class _Scores:
    """The log-probabilities that the micro-batches ask for, as [labelled tokens, the most ids of any].

    Only the last chunk keeps its graph. `backward` computes the others' logits again.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        asked = [
            targets[:, None] if batch.score_ids is None else batch.score_ids
            for batch, targets in zip(head.batches, by_batch(head.targets, head.batches), strict=True)
        ]
        width = max(each.shape[1] for each in asked)
        self._ids = head.split(
            torch.cat([functional.pad(each, (0, width - each.shape[1])) for each in asked])
        )
        self.values = torch.empty(len(head.targets), width, dtype=torch.float32, device=head.device)
        # An adapter on the output matrix may have dropout.
        self._random = []
        for chunk, part in enumerate(head.split(self.values)):
            self._random.append(RandomState(head.device))
            with torch.set_grad_enabled(head.training and chunk == head.chunks - 1):
                self._latest = self._compute(chunk)
            part.copy_(self._latest[1].detach())

    def backward(self, gradient: torch.Tensor) -> None:
        head = self._head
        resume = RandomState(head.device)
        try:
            for chunk, part in reversed(list(enumerate(head.split(gradient)))):
                if chunk < head.chunks - 1:
                    self._random[chunk].restore()
                    self._latest = self._compute(chunk)
                hidden, values = self._latest
                values.backward(part)
                head.keep_gradient(chunk, hidden)
        finally:
            resume.restore()

    def _compute(self, chunk: int) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self._head.input(chunk)
        return hidden, log_probs_of(self._head.templates.outside.logits(hidden), self._ids[chunk])


def _checked(returned: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor | float]]:
    has_metrics = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    loss, given = returned if has_metrics else (returned, {})
    if not (_is_scalar(loss) and loss.is_floating_point()):
        raise Error(
            f"the loss function returned {_describe(loss)}; return one float in a tensor, or that and a "
            "dict of metrics"
        )
    metrics: dict[str, torch.Tensor | float] = {}
    for name, value in given.items():
        if not (isinstance(name, str) and (_is_scalar(value) or isinstance(value, Real))):
            raise Error(
                f"the loss function's metric {name!r} is {_describe(value)}; give each name one number"
            )
        metrics[name] = value.detach().reshape(()).double() if _is_scalar(value) else float(value)
    return loss.reshape(()), metrics


def _gradient(loss: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
    if loss.requires_grad:
        loss.backward()
    if leaf.grad is not None:
        return leaf.grad
    if not loss.isfinite():  # Only this rare path waits for the device.
        return torch.zeros_like(leaf)
    raise Error(
        "the loss function's result has no gradient with respect to log_probs, so nothing would be learnt; "
        "do not detach them, and return 0 * log_probs.sum() for a micro-batch that should not count"
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
