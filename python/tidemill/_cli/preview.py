"""`tidemill preview`: the data as `train` would give it to the model."""

from typing import Annotated, Any

import typer

from tidemill._cli import flags
from tidemill._cli.like_train import with_train_flags
from tidemill._cli.train import options_from
from tidemill._cli.train_checks import check_data

_ABOUT_THE_DATA = (
    "model", "data", "config", "data_weight", "format", "encoding", "text_column", "prompt_column",
    "completion_column", "messages_column", "tokens_column", "chat_template", "cache_dir", "seq_len",
    "eval_data", "eval_fraction", "json", "objective", "teacher", "chosen_column", "rejected_column",
)  # fmt: skip


@with_train_flags(shown=_ABOUT_THE_DATA, needs_data=True)
def preview(
    context: typer.Context,
    json: bool,
    examples: Annotated[int, flags.count("Examples to show, spread over the data.", at_least=0)] = 3,
    **given: Any,
) -> None:
    """Show examples as the model will see them, with the loss marked. Takes any of train's flags."""
    options = options_from(context, given)
    check_data(options)

    from tidemill._finetune.preview import preview as show

    show(options, examples=examples, as_json=json)
