"""Turns examples into records of scores, by streaming a frozen model through an Engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidemill._engine.engine import Engine
from tidemill._finetune.data import batches
from tidemill._finetune.data.encode import TARGET, Tokens
from tidemill._finetune.scores.cache import record_type

Records = NDArray[Any]


class Scorer:
    """`layout` has the arguments of `batches.arrange`, and a pass takes at most `tokens`, with padding."""

    def __init__(self, engine: Engine, layout: dict[str, Any], *, tokens: int, top_k: int | None) -> None:
        self._engine, self._layout, self._tokens, self._top_k = engine, layout, tokens, top_k

    def score(self, examples: Sequence[Sequence[Tokens]]) -> list[Records]:
        """Collective. Each rank gives examples of its own, or none."""
        with self._engine._ranks.call("score the data"):
            sequences = [sequence for example in examples for sequence in example]
            passes = self._passes(sequences)
            # A rank that has finished still holds its share of the model.
            passes += [[]] * (max(self._engine._ranks.each(len(passes))) - len(passes))
        found: dict[int, Records] = {}
        for places in passes:
            results = self._compute([batches.micro_batch(batches.pick(sequences, rows)) for rows in places])
            for rows, result in zip(places, results, strict=True):
                for row, numbers in enumerate(rows):
                    start = 0
                    for number in numbers:
                        labels = start + np.flatnonzero(sequences[number] >= TARGET)
                        found[number] = self._records([each[row, labels] for each in result])
                        start += len(sequences[number])
        in_order = map(found.pop, range(len(sequences)))
        return [np.concatenate([next(in_order) for _ in example]) for example in examples]

    def _passes(self, sequences: Sequence[Tokens]) -> list[list[list[list[int]]]]:
        passes: list[list[list[list[int]]]] = []
        room = 0
        for rows in batches.arrange(list(map(len, sequences)), **self._layout):
            tokens = len(rows) * max(sum(len(sequences[number]) for number in row) for row in rows)
            if tokens > room:
                passes.append([])
                room = self._tokens
            passes[-1].append(rows)
            room -= tokens
        return passes

    def _compute(self, micro_batches: list[batches.MicroBatch]) -> list[list[NDArray[Any]]]:
        if self._top_k:
            pairs = self._engine._top_log_probs(micro_batches, self._top_k)
            return [[ids.numpy(), values.numpy()] for ids, values in pairs]
        return [[values.numpy()] for values in self._engine.log_probs(micro_batches)]

    def _records(self, by_label: list[NDArray[Any]]) -> Records:
        if not self._top_k:
            return np.array([by_label[0].sum(dtype=np.float64)])
        records = np.empty(len(by_label[0]), record_type(self._top_k))
        records["ids"], records["log_probs"] = by_label
        return records


def are_finite(records: Records) -> bool:
    """But for tokens that a model rules out, which may be among its top k."""
    return bool(np.isfinite(records["log_probs"][:, 0] if records.dtype.names else records).all())
