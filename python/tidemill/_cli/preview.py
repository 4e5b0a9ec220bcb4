"""`tidemill preview`: the data as `train` would give it to the model.

It takes all of `train`'s flags, so that a command or a config file can be previewed as it is.
"""

import copy
import inspect
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from tidemill._cli import flags
from tidemill._cli.train import check_data, options_from, train

_ABOUT_THE_DATA = (
    "model", "data", "config", "data_weight", "format", "encoding", "text_column", "prompt_column",
    "completion_column", "messages_column", "tokens_column", "chat_template", "cache_dir", "seq_len",
    "eval_data", "eval_fraction", "json",
)  # fmt: skip


def preview(context: typer.Context, examples: int, json: bool, **given: Any) -> None:
    """Show examples as the model will see them, with the loss marked. Takes any of train's flags."""
    options = options_from(context, given)
    check_data(options)

    from tidemill._finetune.preview import preview as show

    show(options, examples=examples, as_json=json)


def _parameters() -> list[inspect.Parameter]:
    keyword = inspect.Parameter.KEYWORD_ONLY
    found = dict(inspect.signature(train).parameters)
    del found["show_usage"]
    found["out"] = found["out"].replace(default=Path())
    for name in found.keys() - {"context", *_ABOUT_THE_DATA}:
        kind, flag = get_args(found[name].annotation)
        flag = copy.copy(flag)
        flag.hidden = True
        found[name] = found[name].replace(annotation=Annotated[kind, flag])
    count = Annotated[int, flags.count("Examples to show, spread over the data.", at_least=0)]
    found["examples"] = inspect.Parameter("examples", keyword, default=3, annotation=count)
    return [parameter.replace(kind=keyword) for parameter in found.values()]


_SIGNATURE = inspect.Signature(_parameters())
# Typer reads a command's flags from these two.
preview.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
preview.__annotations__ = {name: each.annotation for name, each in _SIGNATURE.parameters.items()}
