"""A Trainer small enough to run many times, with dropout, shuffling, accumulation and tied weights."""

from contextlib import contextmanager
from unittest import mock

import torch
import transformers

from tidemill.integrations._trainer_folder import TrainerFolder
from tidemill.integrations.transformers import TidemillTrainer

ROWS = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(64, (24, 8), generator=torch.Generator().manual_seed(0))
]
ARGUMENTS = {
    "max_steps": 8,
    "save_steps": 2,
    "logging_steps": 1,
    "learning_rate": 1e-2,
    "warmup_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}


def tiny_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def tiny_trainer(folder, *, kind=TidemillTrainer, seed=0, model=None, given=None, **arguments):
    """An epoch is 6 steps on one rank."""
    args = transformers.TrainingArguments(str(folder), **ARGUMENTS | arguments)
    data = {"train_dataset": ROWS, "eval_dataset": ROWS[:4]}
    return kind(model=tiny_model(seed) if model is None else model, args=args, **data | (given or {}))


@contextmanager
def saves_recorded():
    """Gives a list that gets, for each save, whether it was lazy."""
    lazy, save = [], TrainerFolder.save

    def recording(*args):
        handle = save(*args)
        lazy.append(handle.stats.lazy)
        return handle

    with mock.patch.object(TrainerFolder, "save", recording):
        yield lazy


def outcome(trainer):
    """All that a resumed run must share with one that was never stopped."""
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer.model.state_dict(), trainer.optimizer.state_dict(), losses


class AtStep(transformers.TrainerCallback):
    """Calls actions[n] when step n has ended, before its checkpoint."""

    def __init__(self, actions):
        self._actions = actions

    def on_step_end(self, args, state, control, **_):
        self._actions.get(state.global_step, lambda: None)()


def scripted_scores(scores):
    """A compute_metrics that gives these, one an evaluation."""
    left = iter(scores)
    return lambda _: {"score": next(left)}


BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}
