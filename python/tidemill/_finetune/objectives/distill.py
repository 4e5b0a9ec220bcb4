"""Distillation: the student learns the teacher's distribution at each label. See docs/distillation.md."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from tidemill import Error
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.source import resolve
from tidemill._engine.hf.stored import require_readable
from tidemill._finetune.data import batches
from tidemill._finetune.data.corpus import Corpus
from tidemill._finetune.data.encode import TARGET, Tokens
from tidemill._finetune.data.order import Indexes
from tidemill._finetune.dataset import Dataset, read_tokenizer
from tidemill._finetune.objectives.objective import Frozen, Loss, Objective
from tidemill._finetune.options import DEFAULT_TOP_K, Options
from tidemill._finetune.planning import choose_seq_len

# What is left of 1 after float32 probabilities is known only to about this, and may come out negative.
_REST_FLOOR = 1e-6


def divergence(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    """KL(teacher || student) over some tokens and one bucket for all others, from log-probabilities [..., k].

    A token for which the teacher has -inf counts among the others. Both buckets get the same small addition,
    so that two empty ones agree, and the gradient stays bounded when only the student's is empty.
    """
    listed = teacher.isfinite()
    p, q = teacher.exp(), student.exp() * listed
    p_rest, q_rest = ((1 - each.sum(-1)).clamp(min=0) + _REST_FLOOR for each in (p, q))
    return (p * (teacher - student).where(listed, 0)).sum(-1) + p_rest * (p_rest / q_rest).log()


def _loss(
    label_weight: float, labels: int, log_probs: torch.Tensor, batch: Any
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The first of the `score_ids` is the label, and the others are the teacher's."""
    by_token = divergence(batch["teacher_log_probs"], log_probs[..., 1:])
    kl = by_token.where(batch["labels"] != batches.IGNORED, 0).sum() / labels
    cross_entropy = -log_probs[..., 0].sum() / labels
    return (1 - label_weight) * kl + label_weight * cross_entropy, {"kl": kl, "cross_entropy": cross_entropy}


class Distill(Objective):
    metrics = ("kl", "cross_entropy")

    def __init__(self, options: Options, config: PreTrainedConfig, tokenizer: Any) -> None:
        assert options.teacher
        model = options.teacher
        name, subject = os.path.expanduser(model), f"the teacher {model}"
        teacher = resolve(name, weights=False).config
        require_readable(teacher, subject)
        if tokenizer is not None:
            _require_same_tokens(tokenizer, read_tokenizer(name, subject), options)
        asked, own = options.seq_len, config.get_text_config()
        taught = choose_seq_len(asked, teacher.get_text_config(), subject)
        if asked is None and taught < choose_seq_len(None, own):
            options = replace(options, seq_len=taught)
        super().__init__(options, config, tokenizer)
        self._teacher_rows = vocabulary.size(teacher)
        self._student_rows = vocabulary.size(config)
        if tokenizer is not None:
            self._student_rows = vocabulary.rows_needed(config, tokenizer)
        self._top_k = min(options.top_k or DEFAULT_TOP_K, self._teacher_rows)
        self._label_weight = options.label_weight or 0.0
        self.frozen = Frozen("teacher", model, self._top_k)

    def settings(self) -> dict[str, Any]:
        return {"top_k": self._top_k, "label_weight": self._label_weight}

    def load_data(self, *, seq_len: int, cache: Path) -> Dataset:
        data = super().load_data(seq_len=seq_len, cache=cache)
        largest = max(corpus.report.largest_token for corpus in data.corpora.values())
        if largest >= self._teacher_rows:
            raise Error(
                f"the data has token {largest}, but the teacher {self.options.teacher} has only "
                f"{self._teacher_rows} embeddings; fine-tune the teacher on data with that token first"
            )
        return data

    def micro_batches(
        self, corpus: Corpus, indexes: Indexes, layout: dict[str, Any]
    ) -> list[batches.MicroBatch]:
        sequences = [corpus[index] for index in indexes]
        targets = list(map(self._targets, sequences, (self.scores[corpus][index] for index in indexes)))
        extras = {name: [each[name] for each in targets] for name in ("score_ids", "teacher_log_probs")}
        return [
            batches.micro_batch(batches.pick(sequences, rows))
            | {
                name: torch.from_numpy(batches.spread(batches.pick(each, rows)))
                for name, each in extras.items()
            }
            for rows in batches.arrange(list(map(len, sequences)), **layout)
        ]

    def loss(self, weight: int) -> Loss:
        return partial(_loss, self._label_weight, weight)

    def _targets(self, sequence: Tokens, records: NDArray[Any]) -> dict[str, NDArray[Any]]:
        ids, values = records["ids"], records["log_probs"]
        # The teacher's embeddings may be padded further than the student's. Those rows stand for no token, so
        # the student learns the teacher's distribution given that it is none of them.
        if (lacking := ids >= self._student_rows).any():
            left = 1 - np.sum(np.exp(values), -1, where=lacking, keepdims=True)
            values = np.where(lacking, -np.inf, values - np.log(left.clip(min=_REST_FLOOR)))
            ids = np.where(lacking, 0, ids)
        labelled = sequence >= TARGET
        score_ids = np.zeros((len(sequence), 1 + self._top_k), np.int64)
        score_ids[:, 0], score_ids[labelled, 1:] = sequence & ~TARGET, ids
        teacher = np.full((len(sequence), self._top_k), -np.inf, np.float32)
        teacher[labelled] = values
        return {"score_ids": score_ids, "teacher_log_probs": teacher}


def _require_same_tokens(student: Any, teacher: Any, options: Options) -> None:
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    if different := {token for token, _ in ours.items() ^ theirs.items()}:
        token = min(different, key=lambda each: (ours.get(each, theirs.get(each)), each))
        here, there = (f"id {each[token]}" if token in each else "no id" for each in (ours, theirs))
        raise Error(
            f"the teacher {options.teacher} has another vocabulary than {options.model}: {len(different):,} "
            f"tokens differ, such as {token!r}, which has {there} in the teacher and {here} in the student. "
            "Choose a teacher with the same tokenizer, or fine-tune on text that it has written"
        )
