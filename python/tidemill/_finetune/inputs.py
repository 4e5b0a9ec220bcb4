"""The micro-batches of each step, and of evaluation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tidemill._finetune.data import batches
from tidemill._finetune.data.corpus import Corpus
from tidemill._finetune.data.order import Indexes, Order, Position
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.objectives.objective import Loss, Objective


class Batch(NamedTuple):
    micro_batches: list[batches.MicroBatch]
    loss: Loss | None
    # The count of what the loss is a mean over.
    weight: int
    # The Engine cannot count these, since it cannot tell a packed row's padding from an example.
    tokens: int


class Inputs:
    """`layout` has the arguments of `batches.arrange`."""

    def __init__(
        self, objective: Objective, data: Dataset, layout: dict[str, Any], *, by_row: bool, start: Position
    ) -> None:
        self.objective, options = objective, objective.options
        self.data, self._layout, self._batch_size = data, layout, options.batch_size
        self.parts, self._held = data.split(by_row=by_row)
        self.order = Order(self.parts, batch_size=options.batch_size, seed=options.seed, start=start)
        self.training_examples = sum(part.quota for part in self.parts)
        self.held_out = len(self._held)
        examples = min(options.batch_size, max(self.training_examples, self.held_out))
        self.most_step_tokens = examples * max(corpus.longest() for corpus in data.corpora.values())

    def step(self, step: int) -> Batch:
        return self._batch(self.data.corpus, self.order.batch(step))

    def evaluation(self) -> Iterator[Batch]:
        """In groups no larger than a step, which is what memory was planned for."""
        corpus = self.data.held or self.data.corpus
        for start in range(0, self.held_out, self._batch_size):
            yield self._batch(corpus, self._held[start : start + self._batch_size])

    def _batch(self, corpus: Corpus, indexes: Indexes) -> Batch:
        objective = self.objective
        weight = objective.weight(corpus, indexes)
        tokens = sum(len(sequence) for index in indexes for sequence in objective.sequences(corpus, index))
        micro_batches = objective.micro_batches(corpus, indexes, self._layout)
        return Batch(micro_batches, objective.loss(weight), weight, tokens)
