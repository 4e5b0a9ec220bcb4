"""The checks of `tidemill train`'s flags, files and folders that need no PyTorch."""

import re
from importlib.util import find_spec
from itertools import filterfalse

from tidemill import Error
from tidemill._cli import flags
from tidemill._finetune.folder import RunFolder, check_writable
from tidemill._finetune.options import OBJECTIVE_FLAGS, Options


def _check_objective(options: Options) -> None:
    for objective, names in OBJECTIVE_FLAGS.items():
        for name in names if objective != options.objective else ():
            if getattr(options, name) is not None:
                raise flags.UsageError(f"--{name.replace('_', '-')} needs --objective {objective}")
    if options.objective == "distill" and not options.teacher:
        raise flags.UsageError("--objective distill needs --teacher")
    if options.objective != "dpo":
        return
    if options.text_column or options.completion_column or options.tokens_column:
        raise flags.UsageError(
            "--objective dpo reads two answers: name them with --chosen-column and --rejected-column, and "
            "the prompt with --prompt-column or --messages-column"
        )
    if options.chosen_column and options.chosen_column == options.rejected_column:
        raise flags.UsageError("--chosen-column and --rejected-column name the same column")
    if options.lora_dropout:
        raise flags.UsageError(
            "--objective dpo trains without dropout, as TRL does; leave out --lora-dropout"
        )


def check_usage(options: Options) -> None:
    _check_objective(options)
    pair = options.prompt_column or options.completion_column
    kinds = (options.text_column, options.messages_column, options.tokens_column, pair)
    for wrong, cause in (
        (
            sum(map(bool, kinds)) > 1,
            "name the columns of one kind: text, messages, tokens, or prompt and completion",
        ),
        (
            options.data and len(options.data_weight) not in (0, len(options.data)),
            f"give one --data-weight for each of the {len(options.data)} --data, in the same order",
        ),
        (options.eval_data and options.eval_fraction, "give --eval-data or --eval-fraction, not both"),
        (
            options.eval_every and not (options.eval_data or options.eval_fraction),
            "--eval-every needs --eval-data or --eval-fraction",
        ),
        (
            options.keep_best and not (options.eval_data or options.eval_fraction),
            "--keep-best goes by held-out loss, so it needs --eval-data or --eval-fraction",
        ),
        (options.lora_alpha and not options.lora_rank, "--lora-alpha needs --lora-rank"),
        (options.lora_dropout and not options.lora_rank, "--lora-dropout needs --lora-rank"),
        (options.lora_target and not options.lora_rank, "--lora-target needs --lora-rank"),
        (not options.merge and not options.lora_rank, "--no-merge needs --lora-rank"),
        (options.min_lr > options.lr, "--min-lr is above --lr"),
        (options.min_lr and options.schedule == "constant", "--min-lr needs --schedule linear or cosine"),
        (
            options.update == "streaming" and options.max_grad_norm,
            "--update streaming cannot clip gradients; add --max-grad-norm 0",
        ),
    ):
        if wrong:
            raise flags.UsageError(cause)


def check_local(options: Options) -> None:
    for path in (options.out, options.cache_dir, *options.offload_dir, *options.data, *options.eval_data):
        # Path has already folded the two slashes into one.
        if path and re.match(r"(?!hf:)[a-z][a-z0-9+]+:/", str(path)):
            raise flags.UsageError(f"{str(path).replace(':/', '://', 1)} is a URL; train takes local paths")


def check_data(options: Options) -> None:
    # Not at the top, or every command would wait for NumPy.
    from tidemill._finetune.data.reading import check_start
    from tidemill._finetune.data.sources import find_shards, on_hub

    check_local(options)
    for held_out, names in ((False, options.data), (True, options.eval_data)):
        # A download waits for the other checks.
        for name in filterfalse(on_hub, names):
            check_start(find_shards(name, held_out=held_out), options.reading)
    options.read_chat_template()


def check_outputs(options: Options) -> None:
    for folder in (options.out, *options.offload_dir):
        check_writable(folder)
    RunFolder(options.out).check_ours()
    if options.trace:
        if options.trace.is_dir():
            raise Error(f"--trace names a file, but {options.trace} is a folder")
        check_writable(options.trace.parent)
    for name in ("tensorboard", "wandb", "mlflow"):
        if getattr(options, name) and not find_spec(name):
            raise Error(f"--{name} needs its package: pip install {name}")
