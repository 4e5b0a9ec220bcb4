"""The command that the user typed, with some flags changed, as text for a shell."""

import os
import shlex
from collections.abc import Mapping

import typer


def quoted(word: str) -> str:
    """What cannot be printed is spelled as bytes, in the `$'...'` of bash and zsh."""
    if word.isprintable():
        return shlex.quote(word)
    plain = {byte for byte in range(32, 127) if chr(byte) not in "\\'!"}
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def with_flags(context: typer.Context, changes: Mapping[str, list[str]]) -> str:
    """`changes` has each flag's values, or none for a switch. Like any typed flag, they override --config."""
    takes_value = {
        name for flag in context.command.params if not getattr(flag, "is_flag", True) for name in flag.opts
    }
    kept, typed = ["tidemill"], iter(context.obj)
    for word in typed:
        value = [next(typed)] if word in takes_value else []
        if word.partition("=")[0] not in (*changes, "--"):
            kept += [word, *value]
    for name, values in changes.items():
        kept += [word for value in values for word in (name, value)] or [name]
    return " ".join(map(quoted, kept))
