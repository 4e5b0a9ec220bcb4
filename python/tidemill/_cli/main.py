"""The `tidemill` command.

A command is a module here with a function of the same name, listed in `_COMMANDS`. It imports torch inside
that function if at all, and fails by raising `tidemill.Error` (exit 1) or `flags.UsageError` (exit 2).
It prints only through `terminal`. An error's notes are printed under it. `context.obj` has the words typed.
"""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Annotated

import typer

from tidemill import Error
from tidemill._cli import launcher
from tidemill._cli.flags import UsageError
from tidemill._cli.terminal import STANDARD_OUTPUT, escaping_libraries, note, one_line, say
from tidemill._storage.publish import naming

_COMMANDS = ("train", "preview", "inspect", "verify", "pack", "unpack", "export", "convert", "plan", "cost")
_HELP = ["-h", "--help"]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"tidemill {version('tidemill')}")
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
        context_settings={"help_option_names": _HELP, "max_content_width": 110},
    )
    app.callback()(_root)
    for name in _COMMANDS:
        app.command(name)(getattr(import_module(f"{__package__}.{name}"), name))
    words = arguments or ["--help"]
    # Typer prints the help itself.
    with naming(STANDARD_OUTPUT) if set(_HELP) & set(words) else nullcontext():
        code = typer.main.get_command(app).main(words, "tidemill", standalone_mode=False, obj=words)
    return (code or 0) if arguments else 2


def _fail(message: object, code: int = 1, *, details: Sequence[str] = ()) -> int:
    for line in (f"error: {one_line(message)}", *details):
        note(line)
    return code


def _drop_unwritable_output() -> None:
    """Python would try again at exit, complain, and change the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with escaping_libraries():
        try:
            if arguments is None and sys.argv[1:]:
                launcher.refuse_copies(sys.argv[1])
            return _run(sys.argv[1:] if arguments is None else arguments)
        except UsageError as error:
            return _fail(error.format_message(), error.exit_code)
        except Error as error:
            return _fail(error, details=getattr(error, "__notes__", ()))
        except UnicodeDecodeError as error:  # From the core, for a name or for an error that quotes one.
            return _fail(
                f"found text that is not UTF-8: {error.object[:4096].decode(errors='backslashreplace')}"
            )
        except BrokenPipeError:  # The reader has gone, as `head` does.
            return 1
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
        except MemoryError:
            return _fail("out of memory")
        finally:
            _drop_unwritable_output()
