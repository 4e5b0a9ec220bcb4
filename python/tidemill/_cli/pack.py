"""`tidemill pack`: compresses a file or a folder into an archive."""

from dataclasses import asdict
from typing import Annotated

import typer

from tidemill._archive import packing
from tidemill._cli import flags
from tidemill._cli.terminal import print_json
from tidemill._cli.units import format_size, plural


def pack(
    source: Annotated[str, typer.Argument(metavar="IN", help="A file or a folder.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The archive, by custom NAME.tide.")],
    codec: Annotated[str, flags.choice("How to compress.", "auto", "ans", "zstd", "none")] = "auto",
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Compress safetensors, PyTorch files or a whole folder, to come back byte for byte."""
    done = packing.pack(source, out, codec=codec, threads=threads or 0, force=force)
    ratio = done.raw_bytes / done.stored_bytes
    if json:
        print_json(asdict(done) | {"ratio": ratio})
    else:
        sizes = f"{format_size(done.raw_bytes)} to {format_size(done.stored_bytes)}"
        print(f"{done.path}: {plural(done.files, 'file')}, {sizes}, ratio {ratio:.3f}")
