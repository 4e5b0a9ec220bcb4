"""Supervised fine-tuning, which is also the interface that the other objectives override."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from tidemill._finetune.data import batches
from tidemill._finetune.data.corpus import Corpus
from tidemill._finetune.data.encode import TARGET, Tokens
from tidemill._finetune.data.order import Indexes
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.options import Options
from tidemill._finetune.scores.cache import Scores

Loss = Callable[[torch.Tensor, Any], tuple[torch.Tensor, dict[str, torch.Tensor]]]


class Frozen(NamedTuple):
    """A model whose scores of the data an objective needs. They are computed before training, and cached.

    With `top_k`, they are its likeliest tokens in the place of each label. Without, they are the summed
    log-probability of each sequence's labels.
    """

    # What messages call it.
    role: str
    model: str
    top_k: int | None = None


class Objective:
    """Making one checks all that can be checked without the data or the weights.

    `options` may be replaced with one that has the objective's defaults. `tidemill plan` gives None for the
    `tokenizer` of a model that has none.
    """

    # The names of the figures that `loss` returns beside the loss.
    metrics: tuple[str, ...] = ()
    # Whether steps use the model's dropout.
    dropout = True

    def __init__(self, options: Options, config: PreTrainedConfig, tokenizer: Any) -> None:
        self.options, self.config, self.tokenizer = options, config, tokenizer
        self.frozen: Frozen | None = None
        # The frozen model's, which are there by the first call of `micro_batches`.
        self.scores: dict[Corpus, Scores] = {}

    def settings(self) -> dict[str, Any]:
        """Its own flags with their defaults filled in, for the run's record."""
        return {}

    def load_data(self, *, seq_len: int, cache: Path) -> Dataset:
        return Dataset(self.options, self.tokenizer, self.config, seq_len=seq_len, cache=cache)

    def sequences(self, corpus: Corpus, index: int) -> list[Tokens]:
        """Those of one example."""
        return corpus.sequences(index)

    def micro_batches(
        self, corpus: Corpus, indexes: Indexes, layout: dict[str, Any]
    ) -> list[batches.MicroBatch]:
        """Of one rank's examples, which may be none. `layout` has the arguments of `batches.arrange`."""
        return batches.micro_batches([corpus[index] for index in indexes], **layout)

    def weight(self, corpus: Corpus, indexes: Indexes) -> int:
        """The count of what the loss is a mean over, in all ranks' examples."""
        return sum(int(np.count_nonzero(corpus[index] >= TARGET)) for index in indexes)

    def loss(self, weight: int) -> Loss | None:
        """The Engine's `loss=`. It divides the loss and the metrics by `weight`, so their sums are means."""
        return None
