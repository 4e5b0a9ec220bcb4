"""`--config FILE.yaml`: flags in a file. Those on the command line win."""

import difflib
from pathlib import Path
from typing import Annotated, Any

import typer

from tidemill._cli.flags import UsageError

_MAX_CHARACTERS = 1 << 16
_NULLS = ("", "~", "null")


def _entries(path: Path) -> list[tuple[str, str, list[str]]]:
    """Each entry's place, key and values. Values stay text, to be read just as a flag's would be."""
    import yaml

    from tidemill._finetune.data.files import Text, open_source

    with open_source(path) as source:
        source.text_head()
        text = Text(source).read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"{path}: a config file has at most {_MAX_CHARACTERS:,} characters")
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path}: not valid YAML: {error}") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}: expected lines of `flag: value`")

    entries = []
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise UsageError(f"{where}: expected `flag: value` or a list of values, with nothing nested")
        values = [item.value for item in items if item.style or item.value.lower() not in _NULLS]
        entries.append((where, key.value, values))
    return entries


def _load(context: typer.Context, path: Path | None) -> Path | None:
    known = {flag.name: flag for flag in context.command.params if flag.name and not flag.is_eager}
    defaults: dict[str, Any] = {}
    for where, key, values in _entries(path) if path else []:
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in known:
            close = [match.replace("_", "-") for match in difflib.get_close_matches(name, known, 1)]
            raise UsageError(f"{where}: no flag {key!r}" + (f"; did you mean {close[0]}?" if close else ""))
        if name in defaults:
            raise UsageError(f"{where}: {key} is set twice")
        flag = known[name]
        if len(values) > 1 and not flag.multiple:
            raise UsageError(f"{where}: {key} takes one value")
        if values:
            defaults[name] = values if flag.multiple else values[0]
            try:
                flag.process_value(context, defaults[name])
            except typer.BadParameter as error:
                raise UsageError(f"{where}: {key}: {error.message}") from None
    context.default_map = defaults
    return path


_HELP = "YAML with any of these flags, as `lr: 1e-5`."
Flag = Annotated[Path | None, typer.Option(metavar="FILE", is_eager=True, callback=_load, help=_HELP)]


def given(context: typer.Context, name: str) -> bool:
    """Whether the flag was on the command line or in the file, as against left at its default."""
    return typed(context, name) or name in (context.default_map or {})


def typed(context: typer.Context, name: str) -> bool:
    """Whether the flag was on the command line, as against in the file."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
