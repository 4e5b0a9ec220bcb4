"""The micro-batches of each step, and of evaluation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tidemill._finetune.data import batches
from tidemill._finetune.data.corpus import Corpus
from tidemill._finetune.data.order import Indexes, Order, Position
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.objectives.objective import Loss, Objective
from tidemill._finetune.share import Share


class Batch(NamedTuple):
    """The micro-batches are this rank's, and the counts are of all ranks'."""

    micro_batches: list[batches.MicroBatch]
    loss: Loss | None
    # The count of what the loss is a mean over.
    weight: int
    # The Engine cannot count these, since it cannot tell a packed row's padding from an example.
    tokens: int


class Inputs:
    """`layout` has the arguments of `batches.arrange`."""

    def __init__(
        self,
        objective: Objective,
        data: Dataset,
        layout: dict[str, Any],
        *,
        by_row: bool,
        start: Position,
        share: Share,
    ) -> None:
        self.objective, options = objective, objective.options
        self.data, self._layout, self._batch_size = data, layout, options.batch_size
        self._share = share
        self.parts, self._held = data.split(by_row=by_row)
        self.order = Order(self.parts, batch_size=options.batch_size, seed=options.seed, start=start)
        self.training_examples = sum(part.quota for part in self.parts)
        self.held_out = len(self._held)
        examples = min(options.batch_size, max(self.training_examples, self.held_out))
        self.most_step_tokens = share.most(examples, layout["rows"]) * max(
            corpus.longest() for corpus in data.corpora.values()
        )

    def step(self, step: int) -> Batch:
        return self._batch(self.data.corpus, self.order.batch(step))

    def evaluation(self) -> Iterator[Batch]:
        """In groups no larger than a step, which is what memory was planned for."""
        corpus = self.data.held or self.data.corpus
        for start in range(0, self.held_out, self._batch_size):
            yield self._batch(corpus, self._held[start : start + self._batch_size])

    def by_first_use(self, corpus: Corpus, steps: int) -> tuple[Indexes, int]:
        """All its examples, and how many of them, from the front, a run of `steps` may read.

        The order does not depend on `steps`, the batch size or the step that the run resumes from.
        """
        data, end = self.data, self.order.after(steps)
        everything = np.arange(len(corpus))
        if data.held and corpus.digest == data.held.digest:
            return everything, len(corpus)
        held = self._held[:0] if data.held else self._held
        uses = np.concatenate([held, self.order.of_epoch(1), everything])
        firsts = np.sort(np.unique(uses, return_index=True)[1])
        reached = len(held) + end.taken if end.epoch == 1 else len(uses)
        return uses[firsts], int(np.searchsorted(firsts, reached))

    def _batch(self, corpus: Corpus, indexes: Indexes) -> Batch:
        objective = self.objective
        weight = objective.weight(corpus, indexes)
        tokens = [sum(map(len, objective.sequences(corpus, index))) for index in indexes]
        if self._share.whole_micro_batches:
            every = objective.micro_batches(corpus, indexes, self._layout)
            mine = [every[place] for place in self._share.of([each["input_ids"].numel() for each in every])]
        else:
            mine = objective.micro_batches(corpus, indexes[self._share.of(tokens)], self._layout)
        return Batch(mine, objective.loss(weight), weight, sum(tokens))
