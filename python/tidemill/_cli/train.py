"""`tidemill train`: its flags."""

import os
import re
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from tidemill._cli import config as config_file
from tidemill._cli import flags, launcher, model_flags
from tidemill._cli.terminal import say
from tidemill._cli.train_checks import check_data, check_outputs, check_usage
from tidemill._finetune.options import (
    DEFAULT_TOP_K,
    DPO_BETA,
    DPO_LR,
    OBJECTIVE_FLAGS,
    Options,
    SaveEvery,
    Warmup,
)

# The sections of --help, each under the name of its first flag, in the order of `train`'s parameters.
_GROUPS = {
    "model": "Basics",
    "objective": "Objective",
    "data_weight": "Data",
    "steps": "Steps and batches",
    "lr": "Optimisation",
    "lora_rank": "LoRA",
    "eval_data": "Evaluation",
    "save_every": "Checkpoints and resume",
    "device": "Device and memory",
    "tensorboard": "Logging",
}


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"no text encoding is named {name!r}") from None
    return name


def _column(what: str) -> Any:
    return typer.Option(metavar="NAME", help=f"Column that holds {what}.")


def _print_help(context: typer.Context, wanted: bool) -> None:
    """Typer groups flags only with rich, which would take `[default: 1]` for markup."""
    if not wanted:
        return
    page, command = context.make_formatter(), context.command
    command.format_usage(context, page)
    command.format_help_text(context, page)
    rows = [flag.get_help_record(context) for flag in command.params]
    starts = [index for index, flag in enumerate(command.params) if flag.name in _GROUPS]
    for title, (start, end) in zip(_GROUPS.values(), pairwise([*starts, None]), strict=True):
        with page.section(title):
            page.write_dl([row for row in rows[start:end] if row])
    say(*page.getvalue().splitlines())
    raise typer.Exit


def train(
    context: typer.Context,
    model: model_flags.Model,
    data: Annotated[
        list[Path],
        typer.Option(metavar="SOURCE", help="A file, a folder, a glob or a Hub data set. Repeatable."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for checkpoints, metrics and the model.")],
    config: config_file.Flag = None,
    show_usage: Annotated[
        bool, typer.Option("-h", "--help", callback=_print_help, is_eager=True, help="Show this help.")
    ] = False,
    objective: Annotated[str, flags.choice("What to minimise.", *OBJECTIVE_FLAGS)] = "sft",
    dpo_beta: Annotated[
        float | None, flags.number(f"How closely DPO holds to the starting model. [default: {DPO_BETA}]")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="NAME|DIR", help="The model to distill, with the same tokenizer.")
    ] = None,
    top_k: Annotated[
        int | None,
        flags.count(f"The teacher's likeliest tokens to keep at each label. [default: {DEFAULT_TOP_K}]"),
    ] = None,
    label_weight: Annotated[
        float | None,
        flags.number(
            "In distillation, the share of the labels' cross-entropy. [default: 0]", zero=True, below=1
        ),
    ] = None,
    data_weight: Annotated[
        list[float] | None,
        flags.number("Each --data's share of the examples. One for each. [default: by size]"),
    ] = None,
    format: Annotated[
        str | None,
        flags.choice(
            "[default: detected]", "text", "json", "csv", "parquet", "arrow", aliases={"jsonl": "json"}
        ),
    ] = None,
    encoding: Annotated[str | None, flags.parsed(_encoding, "NAME", "Text encoding, such as cp1252.")] = None,
    text_column: Annotated[str | None, _column("plain text")] = None,
    prompt_column: Annotated[str | None, _column("prompts")] = None,
    completion_column: Annotated[str | None, _column("answers")] = None,
    messages_column: Annotated[str | None, _column("chats")] = None,
    tokens_column: Annotated[str | None, _column("token ids")] = None,
    chosen_column: Annotated[str | None, _column("the preferred answers, for DPO")] = None,
    rejected_column: Annotated[str | None, _column("the other answers, for DPO")] = None,
    chat_template: Annotated[
        str,
        typer.Option(
            metavar="auto|builtin|none|FILE", help="The model's template, tidemill's, none, or a Jinja file."
        ),
    ] = "auto",
    cache_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder for tokenised data. [default: cache in --out]")
    ] = None,
    steps: Annotated[int | None, flags.count("Optimizer steps to train for, instead of --epochs.")] = None,
    epochs: Annotated[int | None, flags.count("Passes over the data. [default: 1]")] = None,
    seq_len: model_flags.SeqLen = None,
    batch_size: model_flags.BatchSize = model_flags.BATCH_SIZE,
    micro_batch_size: model_flags.MicroBatchSize = None,
    pack: Annotated[bool, typer.Option(help="Pack short examples into one row, to save padding.")] = True,
    seed: Annotated[int, flags.count("Seed for shuffling and dropout.", at_least=0)] = 0,
    lr: Annotated[
        float, flags.number(f"Peak learning rate. For DPO without LoRA the default is {DPO_LR:g}.", zero=True)
    ] = 1e-5,
    schedule: Annotated[
        str, flags.choice("Learning rate schedule after warm-up.", "constant", "linear", "cosine")
    ] = "constant",
    warmup: Annotated[
        Warmup, flags.parsed(Warmup.parse, "N|P%", "Warm-up steps, or a percentage of the run.")
    ] = flags.default("0"),
    min_lr: Annotated[float, flags.number("Learning rate that the schedule decays to.", zero=True)] = 0,
    beta1: Annotated[float, flags.number("AdamW's beta1.", zero=True, below=1)] = 0.9,
    beta2: Annotated[float, flags.number("AdamW's beta2.", zero=True, below=1)] = 0.999,
    eps: Annotated[float, flags.number("AdamW's epsilon.")] = 1e-8,
    weight_decay: Annotated[float, flags.number("Weight decay. Biases and norms get none.", zero=True)] = 0,
    max_grad_norm: Annotated[float, flags.number("Gradient clipping norm. 0 turns it off.", zero=True)] = 1,
    freeze: model_flags.Freeze = None,
    router_loss: Annotated[
        bool | None, typer.Option(help="Add the MoE load-balancing loss. [default: as the model's config]")
    ] = None,
    lora_rank: Annotated[
        int | None, flags.count("Freeze the model, and train a LoRA adapter of this rank.")
    ] = None,
    lora_alpha: Annotated[float | None, flags.number("LoRA's alpha. [default: twice the rank]")] = None,
    lora_dropout: Annotated[float, flags.number("Dropout on the adapter's input.", zero=True, below=1)] = 0,
    lora_target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A module to adapt, such as q_proj. Repeatable. [default: linear layers and experts]",
        ),
    ] = None,
    merge: Annotated[
        bool, typer.Option(help="With --lora-rank, also write the model with the adapter merged in.")
    ] = True,
    eval_data: Annotated[
        list[Path] | None, typer.Option(metavar="SOURCE", help="Validation data. Repeatable.")
    ] = None,
    eval_fraction: Annotated[
        float, flags.number("Validate on this fraction of --data instead.", zero=True, below=1)
    ] = 0,
    eval_every: Annotated[int | None, flags.count("Steps between evaluations. [default: at the end]")] = None,
    save_every: Annotated[
        SaveEvery, flags.parsed(SaveEvery.parse, "N|TIME", "Steps, or a time, between checkpoints.")
    ] = flags.default("30m"),
    keep: Annotated[int, flags.count("Checkpoints to keep. A run resumes from the newest.")] = 3,
    keep_best: Annotated[
        int | None,
        flags.count("Steps with the lowest held-out loss to keep too. [default: as before]", at_least=0),
    ] = None,
    keep_weights: Annotated[
        int | None,
        flags.count("Older checkpoints to keep without optimizer state. [default: as before]", at_least=0),
    ] = None,
    differences: Annotated[
        bool | None,
        typer.Option(help="Store older checkpoints as differences from newer ones. [default: as before]"),
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Copy checkpoints to this URL or folder, and resume from it."),
    ] = None,
    from_step: Annotated[int | None, flags.count("Roll back to this step's checkpoint.", at_least=0)] = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume with other hyperparameters or data.")
    ] = False,
    export_dtype: Annotated[str, model_flags.dtype("Precision of the final model.")] = "float32",
    device: model_flags.Device = "auto",
    dtype: model_flags.Dtype = "auto",
    update: model_flags.Update = "deferred",
    device_memory: model_flags.DeviceMemory = None,
    host_memory: model_flags.HostMemory = None,
    offload_dir: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Keep what host memory cannot hold here. Repeat it for each drive."),
    ] = None,
    staging_memory: model_flags.StagingMemory = None,
    fuse: model_flags.Fuse = True,
    compile: model_flags.Compile = False,
    timeout: Annotated[
        float, flags.duration("Under torchrun, how long a rank waits for one that does not answer.")
    ] = flags.default("10m"),
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log to TensorBoard, in --out.")] = False,
    wandb: Annotated[bool, typer.Option("--wandb", help="Log to Weights & Biases.")] = False,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Log to MLflow.")] = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline of the latest steps, for Perfetto.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Fine-tune a Hugging Face model. To resume, run the same command again."""
    options = options_from(context, locals())
    launch = launcher.of_train()

    def check() -> None:
        check_data(options)
        check_outputs(options)

    if launch.ranks == 1:
        check()  # Before the slow imports. Ranks must meet first, to tell each other what they find.

    from tidemill._cli.training import run

    run(context, options, launch, check if launch.ranks > 1 else lambda: None, json=json)


def options_from(context: typer.Context, given: dict[str, Any]) -> Options:
    values = {field.name: _expanded(given[field.name]) for field in fields(Options)}
    if values["steps"] and values["epochs"]:
        if config_file.typed(context, "steps") == config_file.typed(context, "epochs"):
            raise flags.UsageError("give --steps or --epochs, not both")
        values["epochs" if config_file.typed(context, "steps") else "steps"] = None
    values |= {name: values[name] or [] for name in ("data", "eval_data", "data_weight", "offload_dir")}
    values["lora_target"] = re.findall(r"[^,\s]+", ",".join(values["lora_target"] or []))
    values |= {name: sorted(set(values[name] or [])) for name in ("freeze", "lora_target")}
    if values["objective"] == "dpo" and not (values["lora_rank"] or config_file.given(context, "lr")):
        values["lr"] = DPO_LR
    options = Options(**values)
    check_usage(options)
    return options


def _expanded(value: Any) -> Any:
    """No shell has seen a `~` that came from a config file."""
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value
