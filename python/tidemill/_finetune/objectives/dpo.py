"""Direct preference optimisation with the sigmoid loss. The reference is the model as the run began."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from tidemill._cli.terminal import note
from tidemill._engine.hf.families import has_dropout
from tidemill._finetune.data import batches, preference_batches
from tidemill._finetune.data.corpus import Corpus
from tidemill._finetune.data.order import Indexes
from tidemill._finetune.objectives.objective import Frozen, Loss, Objective
from tidemill._finetune.options import DPO_BETA, Options


def _sigmoid_loss(
    log_probs: torch.Tensor, batch: Any, *, beta: float, pairs: int
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    # A gather, since a GPU's scatter adds in no fixed order and a resumed run must repeat every bit. The sums
    # are in float64 because they reach thousands, and only their small differences count.
    sums = log_probs.flatten()[batch["label_places"]].sum(-1, dtype=torch.float64)
    chosen, rejected = (beta * (sums - batch["reference"])).unbind(1)
    figures = {
        "margin": chosen - rejected,
        "accuracy": (chosen > rejected).double(),
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    loss = -functional.logsigmoid(chosen - rejected).sum() / pairs
    return loss, {name: values.detach().sum() / pairs for name, values in figures.items()}


class DPO(Objective):
    metrics = ("margin", "accuracy", "chosen_reward", "rejected_reward")
    # Its noise would count as a difference from the reference.
    dropout = False

    def __init__(self, options: Options, config: PreTrainedConfig, tokenizer: Any) -> None:
        super().__init__(options, config, tokenizer)
        self._beta = options.dpo_beta or DPO_BETA
        self.frozen = Frozen("reference", options.model)
        if has_dropout(config):
            note("note: --objective dpo turns the model's dropout off, as TRL does")

    def settings(self) -> dict[str, Any]:
        return {"dpo_beta": self._beta}

    def micro_batches(
        self, corpus: Corpus, indexes: Indexes, layout: dict[str, Any]
    ) -> list[batches.MicroBatch]:
        sequences = [sequence for index in indexes for sequence in self.sequences(corpus, index)]
        found = []
        for rows in preference_batches.arrange(list(map(len, sequences)), **layout):
            batch = batches.micro_batch(batches.pick(sequences, rows))
            pairs, places = preference_batches.label_places(sequences, rows, batch["labels"].shape[1])
            reference = np.stack([self.scores[corpus][indexes[pair]] for pair in pairs])
            found.append(
                batch | {"label_places": torch.from_numpy(places), "reference": torch.from_numpy(reference)}
            )
        return found

    def weight(self, corpus: Corpus, indexes: Indexes) -> int:
        return len(indexes)

    def loss(self, weight: int) -> Loss:
        return partial(_sigmoid_loss, beta=self._beta, pairs=weight)
