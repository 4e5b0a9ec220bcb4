"""The flags that `train` and `plan` share, so that a plan is for the run that the same flags start."""

from typing import Annotated, Any

import typer

from tidemill._cli import flags


def dtype(help: str, *more: str) -> Any:
    return flags.choice(help, *more, "float32", "bfloat16", aliases={"fp32": "float32", "bf16": "bfloat16"})


BATCH_SIZE = 8

Model = Annotated[str, typer.Option(metavar="NAME|DIR", help="A model on Hugging Face, or its folder.")]
SeqLen = Annotated[
    int | None,
    flags.count("Most tokens in an example. [default: 1024, or the model's limit if less]", at_least=2),
]
BatchSize = Annotated[int, flags.count("Examples in a step.")]
MicroBatchSize = Annotated[
    int | None, flags.count("Rows of --seq-len tokens computed at once. [default: about 4096 tokens]")
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, dtype("For compute. Weights and moments stay float32.", "auto")]
Update = Annotated[
    str, flags.choice("Streaming keeps no gradients on the host, and cannot clip.", "deferred", "streaming")
]
Freeze = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="Do not train parameters that match, such as '*.mlp.*'. Repeatable."
    ),
]
DeviceMemory = Annotated[
    int | None, flags.size("Device memory to use. [default: 90% of a GPU's free memory]")
]
HostMemory = Annotated[int | None, flags.size("Host memory to plan for. [default: what is available]")]
StagingMemory = Annotated[
    int | None, flags.size("Host memory for checkpoints that are being written. [default: half of the spare]")
]
