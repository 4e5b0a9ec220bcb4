"""Gives a command all of `train`'s flags, so that it takes a run's command line or config file as it is."""

import copy
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from tidemill._cli.train import train

Command = TypeVar("Command", bound=Callable[..., None])


def with_train_flags(*, shown: Collection[str], needs_data: bool) -> Callable[[Command], Command]:
    """The command gets them as keywords, after which come its own. Its help lists only those in `shown`."""

    def decorate(command: Command) -> Command:
        found = dict(inspect.signature(train).parameters)
        del found["show_usage"]
        found["out"] = found["out"].replace(default=Path())
        if not needs_data:
            found["data"] = found["data"].replace(default=None)
        for name in found.keys() - {"context", *shown}:
            kind, flag = get_args(found[name].annotation)
            flag = copy.copy(flag)
            flag.hidden = True
            found[name] = found[name].replace(annotation=Annotated[kind, flag])
        for name, own in inspect.signature(command).parameters.items():
            if own.kind != own.VAR_KEYWORD:
                found.setdefault(name, own)
        signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in found.values()])
        # Typer reads a command's flags from these two.
        target: Any = command
        target.__signature__ = signature
        target.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
        return command

    return decorate
