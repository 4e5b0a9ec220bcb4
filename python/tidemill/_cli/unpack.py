"""`tidemill unpack`: gives back what `pack` was given."""

from dataclasses import asdict
from typing import Annotated

import typer

from tidemill._archive import packing
from tidemill._cli import flags
from tidemill._cli.terminal import print_json
from tidemill._cli.units import format_size, plural


def unpack(
    archive: Annotated[str, typer.Argument(metavar="IN", help="An archive, or its URL.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="Becomes the file or folder that was packed.")],
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Give back the file or folder in an archive."""
    done = packing.unpack(archive, out, threads=threads or 0, force=force)
    if json:
        print_json(asdict(done))
    else:
        print(f"{done.path}: {plural(done.files, 'file')}, {format_size(done.raw_bytes)}")
