"""What a run was asked to do. The fields are `tidemill train`'s flags, which also hold the defaults."""

import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tidemill._cli.units import parse_duration
from tidemill._finetune.data.columns import Columns, Reading
from tidemill._finetune.data.files import MAX_ROW_CHARACTERS, DataError, Text, open_source
from tidemill._finetune.data.preference_columns import PreferenceColumns
from tidemill._storage.object_store import public_url

# A resume that leaves one of these out, so that it is None, takes it from the last command.
KEEPING = ("keep_best", "keep_weights", "differences")
DEFAULT_TOP_K = 32
DPO_BETA = 0.1
# TRL's default. An adapter keeps the usual one, which is ten times this.
DPO_LR = 1e-6
# Each objective, and the flags that only it takes. Those are None unless they were given.
OBJECTIVE_FLAGS: dict[str, tuple[str, ...]] = {
    "sft": (),
    "dpo": ("dpo_beta", "chosen_column", "rejected_column"),
    "distill": ("teacher", "top_k", "label_weight"),
}


@dataclass(frozen=True)
class Warmup:
    amount: float
    percent: bool

    @classmethod
    def parse(cls, text: str) -> "Warmup":
        match = re.fullmatch(r"(\d{1,12})|(\d\d?(?:\.\d+)?|100) ?%", text.strip())
        if not match:
            raise ValueError(f"expected steps such as 100, or a share such as 5%, found {text!r}")
        return cls(float(match[1] or match[2]), not match[1])

    def steps(self, total: int) -> int:
        return math.ceil(total * self.amount / 100 if self.percent else self.amount)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.percent and self.amount else f"{self.amount:.0f}"


@dataclass(frozen=True)
class SaveEvery:
    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, text: str) -> "SaveEvery":
        try:
            if text.strip().isdecimal() and int(text) > 0:
                return cls(steps=int(text))
            return cls(seconds=parse_duration(text))
        except ValueError:
            raise ValueError(f"expected steps such as 100, or a time such as 30m, found {text!r}") from None

    def due(self, step: int, seconds_since_save: float) -> bool:
        return step % self.steps == 0 if self.steps else seconds_since_save >= (self.seconds or 0)

    def __str__(self) -> str:
        return str(self.steps) if self.steps else f"{self.seconds:g}s"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options that decide how much memory a model needs."""

    model: str
    objective: str = "sft"
    top_k: int | None = None
    seq_len: int | None
    batch_size: int
    micro_batch_size: int | None
    freeze: list[str]
    device: str
    dtype: str
    update: str
    device_memory: int | None
    host_memory: int | None
    staging_memory: int | None
    fuse: bool
    compile: bool
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float = 0
    lora_target: list[str] = field(default_factory=list)
    merge: bool = True
    offload_dir: list[Path] = field(default_factory=list)

    @property
    def sides(self) -> int:
        """The sequences in one example."""
        return 2 if self.objective == "dpo" else 1

    @property
    def scored_tokens(self) -> int:
        """How many tokens besides the label the loss looks at, in each label's place."""
        return (self.top_k or DEFAULT_TOP_K) * (self.objective == "distill")

    @property
    def lora(self) -> dict[str, Any] | None:
        """The Engine's `lora` argument, in PEFT's names."""
        if self.lora_rank is None:
            return None
        alpha = self.lora_alpha or 2 * self.lora_rank
        targets = {"_targets": self.lora_target} if self.lora_target else {}
        return {"r": self.lora_rank, "lora_alpha": alpha, "lora_dropout": self.lora_dropout, **targets}


@dataclass(frozen=True, kw_only=True)
class Options(Setup):
    data: list[Path]
    data_weight: list[float]
    out: Path
    steps: int | None
    epochs: int | None
    pack: bool
    seed: int
    lr: float
    schedule: str
    warmup: Warmup
    min_lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_grad_norm: float
    router_loss: bool | None
    eval_data: list[Path]
    eval_fraction: float
    eval_every: int | None
    save_every: SaveEvery
    keep: int
    keep_best: int | None
    keep_weights: int | None
    differences: bool | None
    mirror: str | None
    from_step: int | None
    accept_changes: bool
    export_dtype: str
    format: str | None
    encoding: str | None
    text_column: str | None
    prompt_column: str | None
    completion_column: str | None
    messages_column: str | None
    tokens_column: str | None
    chat_template: str
    cache_dir: Path | None
    tensorboard: bool
    wandb: bool
    mlflow: bool
    trace: Path | None
    timeout: float
    dpo_beta: float | None
    chosen_column: str | None
    rejected_column: str | None
    teacher: str | None
    label_weight: float | None

    @property
    def reading(self) -> Reading:
        columns = Columns(
            text=self.text_column,
            prompt=self.prompt_column,
            completion=self.completion_column,
            messages=self.messages_column,
            tokens=self.tokens_column,
        )
        if self.objective == "dpo":
            columns = PreferenceColumns(
                **asdict(columns), chosen=self.chosen_column, rejected=self.rejected_column
            )
        return Reading(format=self.format, encoding=self.encoding, columns=columns)

    @property
    def uses_builtin(self) -> bool:
        return self.chat_template == "builtin" and not Path(self.chat_template).is_file()

    @property
    def most_kept(self) -> int:
        return self.keep + (self.keep_best or 0) + (self.keep_weights or 0)

    def flags(self) -> dict[str, Any]:
        shown = {"warmup": str(self.warmup), "save_every": str(self.save_every)}
        return asdict(self) | shown | {"mirror": self.mirror and public_url(self.mirror)}

    def read_chat_template(self) -> str | None:
        if self.chat_template in ("auto", "none") or self.uses_builtin:
            return None
        with open_source(Path(self.chat_template).expanduser()) as source:
            template = Text(source).read(MAX_ROW_CHARACTERS)
        if "messages" not in template:
            raise DataError(self.chat_template, "it is not a Jinja chat template, which reads `messages`")
        return template
