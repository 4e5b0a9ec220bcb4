"""The command that the user typed, with some flags changed, as text for a shell."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence

import typer


def quoted(word: str) -> str:
    """What cannot be printed is spelled as bytes, in the `$'...'` of bash and zsh."""
    if word.isprintable():
        return shlex.quote(word)
    plain = {byte for byte in range(32, 127) if chr(byte) not in "\\'!"}
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def torchrun(ranks: int, hosts: int) -> list[str]:
    """The words that start tidemill on each host. The user fills in the address."""
    meeting = ["--nnodes", str(hosts), "--rdzv-backend", "c10d", "--rdzv-endpoint", "FIRST_HOST:29400"]
    return ["torchrun", *meeting * (hosts > 1), "--nproc-per-node", str(ranks // hosts), "-m", "tidemill"]


def with_flags(
    context: typer.Context,
    changes: Mapping[str, list[str]],
    *,
    start: Sequence[str] = (),
    without: Collection[str] = (),
) -> str:
    """`changes` has each flag's values, or none for a switch. Like any typed flag, they override --config.

    `start` takes the place of `tidemill` and the command's name.
    """
    takes_value = {
        name for flag in context.command.params if not getattr(flag, "is_flag", True) for name in flag.opts
    }
    words = list(context.obj)
    name_at = words.index(context.info_name)
    kept, typed = [*(start or ("tidemill", words[name_at]))], iter(words[name_at + 1 :])
    for word in typed:
        value = [next(typed)] if word in takes_value else []
        if word.partition("=")[0] not in (*changes, *without, "--"):
            kept += [word, *value]
    for name, values in changes.items():
        kept += [word for value in values for word in (name, value)] or [name]
    return " ".join(map(quoted, kept))
