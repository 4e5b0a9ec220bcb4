"""The programs that wrote tests/fixtures/version-1, which the tests run again to resume from it.

The fixtures depend on every number here, and lightning.ckpt names this module and its classes. Do not rename
or change any of it. Nothing draws from a library's random generator, whose stream may change.
"""

import contextlib
import hashlib
import io
import json
import runpy
import sys
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning
import torch
import transformers
from lightning.fabric.utilities.data import AttributeDict

import tidemill
from tidemill.integrations.lightning import TidemillCheckpointIO
from tidemill.integrations.transformers import TidemillTrainer

FIXTURES = Path(__file__).parents[2] / "fixtures/version-1"
CODECS = ("auto", "ans", "zstd", "none")


def noise(*shape):
    """Bits that no library's generator can change."""
    bits = torch.arange(torch.Size(shape).numel()) * 2654435761 % 2**32
    return ((bits * (bits % 65521 + 1) >> 7) % 2**20 + 2**19).float().reshape(shape) / 2**20


def digest(tensors):
    """Of the names, dtypes, shapes and bits in a dict of tensors."""
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


def command(*arguments):
    """Runs `python -m tidemill` in this process, which saves importing PyTorch again."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tidemill", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_module("tidemill", run_name="__main__")
            code = 0
        except SystemExit as end:
            code = end.code
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


def command_json(*arguments):
    result = command(*arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def blob_tensors():
    scale = (1 << torch.arange(32) % 13)[:, None] * (1 << torch.arange(64) % 7)
    return {
        "moment": noise(32, 64) * scale,
        "weight": noise(32, 64).bfloat16(),
        "repeats": (torch.arange(1000) % 50).short(),
    }


def dcp_state():
    return {
        "model": {"sharded": noise(7, 3), "replicated": noise(4, 8).bfloat16()},
        "layers": [{"steps": torch.tensor(3)}, {"mask": torch.tensor([True, False])}],
        "groups": [{"lr": 0.25, "betas": (0.5, 0.75)}],
        "note": "é",
        "epoch": 2,
    }


def llama_config(vocabulary=32):
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        tie_word_embeddings=True,
    )


def llama(vocabulary=32):
    model = transformers.LlamaForCausalLM(llama_config(vocabulary))
    sizes = [parameter.numel() for parameter in model.parameters()]
    for parameter, values in zip(model.parameters(), noise(sum(sizes)).split(sizes), strict=True):
        parameter.data.copy_(values.view_as(parameter) - (1 if parameter.dim() > 1 else 0))
    return model


def token_rows(count, start=0):
    ids = (noise(start + count, 8)[start:] * 2**20).long() % 32
    return [{"input_ids": row, "labels": row} for row in ids]


def engine():
    options = {"lr": 0.03, "eps": 1e-6, "weight_decay": 0.1, "freeze": "*.input_layernorm.*"}
    return tidemill.Engine.from_config(llama_config(), device="cpu", **options)


def engine_batches(step):
    return [torch.utils.data.default_collate(token_rows(2, start=2 * step))]


def engine_digests(state):
    """Of an Engine's state as `tidemill.load` gives it."""
    moments = {key: digest(state["optimizer"][key]) for key in ("exp_avg", "exp_avg_sq")}
    return {"model": digest(state["model"]), "step": state["optimizer"]["step"], **moments}


def train_flags(folder, out):
    """`folder` holds the model and the data. An epoch is three steps."""
    settings = (
        "--steps 8 --batch-size 3 --seq-len 48 --seed 5 --lr 0.03 --eps 1e-6 --weight-decay 0.1 "
        "--schedule cosine --warmup 25% --min-lr 0.003 --freeze *.input_layernorm.* "
        "--eval-fraction 0.2 --eval-every 4 --save-every 4 --keep 1 --device cpu"
    )
    paths = ["--model", folder / "model", "--data", folder / "data.jsonl", "--out", folder / out]
    return ["train", *paths, *settings.split()]


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def torch_digests(model, optimizer):
    """Of a live model and its AdamW."""
    digests = {"model": digest(dict(model.named_parameters()))}
    for key in ("step", "exp_avg", "exp_avg_sq"):
        digests[key] = digest({name: optimizer.state[each][key] for name, each in model.named_parameters()})
    return digests


class Watch(transformers.TrainerCallback):
    """Keeps the digests of the state at each step, a resumed one included, and stops after step `last`."""

    def __init__(self, last=None):
        self.digests = {}
        self._last = last

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        if state.global_step:
            self.digests[state.global_step] = torch_digests(model, optimizer)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.digests[state.global_step] = torch_digests(model, optimizer)
        control.should_training_stop |= state.global_step == self._last


def trainer(folder, watch, *, first_row=0, **arguments):
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=8,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.03,
        adam_epsilon=1e-6,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **arguments,
    )
    return TidemillTrainer(llama(), args, train_dataset=token_rows(12, first_row), callbacks=[watch])


def trainer_losses(finished):
    return [entry["loss"] for entry in finished.state.log_history if "loss" in entry]


class Tide(Enum):
    EBB = "ebb"
    FLOOD = "flood"


@dataclass(frozen=True)
class Wheel:
    paddles: int
    turns_on: Tide


def tagged_values():
    """A value for each tag of a Lightning file but "unsaved", and both reasons for "pairs"."""
    return {
        "attributes": AttributeDict(depth=3),
        "class": [torch.optim.AdamW, torch.nn.ReLU, torch.optim.lr_scheduler.StepLR],
        "dataclass": Wheel(12, Tide.EBB),
        "defaultdict": [defaultdict(kind, a=kind()) for kind in (dict, float, int, list, set)],
        "deque": [deque([1, 2], maxlen=5), deque([Tide.EBB])],
        "device": torch.device("cuda", 1),
        "dtype": torch.bfloat16,
        "enum": Tide.FLOOD,
        "frozenset": frozenset({3}),
        "namespace": Namespace(width=4, folder=Path("nested")),
        "pairs": [{(1, 2): "tuple", Tide.EBB: "enum"}, {"__tidemill__": "a key like any other"}],
        "path": Path("data/train.jsonl"),
        "set": {1, 2},
        "timedelta": timedelta(days=1, seconds=2, microseconds=3),
    }


class Mill(lightning.LightningModule):
    """`activation` is a function, which only pickle would store."""

    def __init__(self, activation, lr=0.1, settings=None):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(noise(4, 4) - 1)
        self.losses = []
        self.extras = None
        self.began_with = None

    def training_step(self, batch, _):
        loss = (self.hparams.activation(batch @ self.weight) - batch.flip(1) + 1).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)]

    def on_train_start(self):
        if self.global_step:
            self.began_with = torch_digests(self, self.trainer.optimizers[0])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extras"] = tagged_values()
        checkpoint["hparams_type"] = dict  # Lightning sets this for OmegaConf's objects.

    def on_load_checkpoint(self, checkpoint):
        self.extras = checkpoint["extras"]


class Grain(lightning.LightningDataModule):
    """An epoch is two steps."""

    def __init__(self, collate=torch.stack, folder=Path("grain")):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(list(noise(6, 4)), batch_size=3, collate_fn=self.hparams.collate)


def lightning_trainer(epochs):
    return lightning.Trainer(
        plugins=[TidemillCheckpointIO()],
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
