"""`tidemill export`: a checkpoint's weights, in a format that needs no tidemill."""

from dataclasses import asdict
from typing import Annotated

import typer

from tidemill._cli import exporting, flags
from tidemill._cli.terminal import print_json
from tidemill._cli.units import plural


def export(
    source: Annotated[str, typer.Argument(metavar="IN", help="A file, a checkpoint or a folder of them.")],
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT", help="A safetensors file; for an Engine a folder, unless it is so named."
        ),
    ],
    step: Annotated[int | None, flags.count("Of a folder. [default: the newest]", at_least=0)] = None,
    key: Annotated[
        str | None, typer.Option(metavar="A/B", help="The part of the state. [default: its only model]")
    ] = None,
    rank: Annotated[int | None, flags.count("Only what this rank saved. [default: all]", at_least=0)] = None,
    dtype: Annotated[
        str | None,
        flags.choice(
            "Cast floats to this.", "float32", "bfloat16", aliases={"fp32": "float32", "bf16": "bfloat16"}
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME|DIR", help="Add this model's tokenizer to the folder.")
    ] = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a checkpoint's weights as safetensors, or an Engine's as a Hugging Face folder."""
    done = exporting.export(
        source, out, step=step, key=key, rank=rank, dtype=dtype, tokenizer=tokenizer, force=force
    )
    if json:
        print_json(asdict(done))
    else:
        part = f"{done.key} in " if done.key else ""
        print(f"{done.path}: {plural(done.tensors, 'tensor')} from {part}{done.source}")
