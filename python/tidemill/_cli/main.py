"""The `tidemill` command.

A command is a module here with a function of the same name, listed in `_COMMANDS`. It imports torch inside
that function if at all, and fails by raising `tidemill.Error` (exit 1) or `flags.UsageError` (exit 2).
"""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from tidemill import Error
from tidemill._cli.flags import UsageError
from tidemill._cli.terminal import note, one_line, warn

_COMMANDS = ("train", "inspect", "verify", "pack", "unpack", "export", "plan", "cost")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tidemill {version('tidemill')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compress, checkpoint and stream the training state of large models."""


def _run(arguments: Sequence[str]) -> int:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for name in _COMMANDS:
        app.command(name)(getattr(import_module(f"{__package__}.{name}"), name))
    code = typer.main.get_command(app).main(arguments or ["--help"], "tidemill", standalone_mode=False)
    sys.stdout.flush()
    return (code or 0) if arguments else 2


def _fail(message: object, code: int = 1) -> int:
    note(f"error: {one_line(message)}")
    return code


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(one_line(message))
        try:
            return _run(sys.argv[1:] if arguments is None else arguments)
        except UsageError as error:
            return _fail(error.format_message(), error.exit_code)
        except Error as error:
            return _fail(error)
        except BrokenPipeError:
            # The reader has gone, as `head` does. This keeps the flush at exit from complaining too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
        except MemoryError:
            return _fail("out of memory")
