"""The micro-batches of each step, and of evaluation."""

from collections.abc import Iterator
from typing import Any

from tidemill._finetune.data import batches
from tidemill._finetune.data.order import Order, Position
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.options import Options


class Inputs:
    """`layout` has the arguments of `micro_batches`."""

    def __init__(
        self, options: Options, data: Dataset, layout: dict[str, Any], *, by_row: bool, start: Position
    ) -> None:
        self.data, self._layout, self._batch_size = data, layout, options.batch_size
        self.parts, self._held = data.split(by_row=by_row)
        self.order = Order(self.parts, batch_size=options.batch_size, seed=options.seed, start=start)
        self.training_examples = sum(part.quota for part in self.parts)
        self.held_out = len(self._held)
        examples = min(options.batch_size, max(self.training_examples, self.held_out))
        self.most_step_tokens = examples * max(corpus.longest() for corpus in data.corpora.values())

    def step(self, step: int) -> tuple[list[batches.MicroBatch], int]:
        """Also the count of tokens, since the Engine cannot tell a packed row's padding from an example."""
        sequences = [self.data.corpus[index] for index in self.order.batch(step)]
        return batches.micro_batches(sequences, **self._layout), sum(map(len, sequences))

    def evaluation(self) -> Iterator[list[batches.MicroBatch]]:
        """In groups no larger than a step, which is what memory was planned for."""
        corpus = self.data.held or self.data.corpus
        for start in range(0, self.held_out, self._batch_size):
            sequences = [corpus[index] for index in self._held[start : start + self._batch_size]]
            yield batches.micro_batches(sequences, **self._layout)
