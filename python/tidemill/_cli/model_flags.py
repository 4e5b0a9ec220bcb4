"""The flags of `train` that describe the model, the size of a step and the machine."""

from typing import Annotated, Any

import typer

from tidemill._cli import flags


def dtype(help: str, *more: str) -> Any:
    return flags.choice(help, *more, "float32", "bfloat16", aliases={"fp32": "float32", "bf16": "bfloat16"})


BATCH_SIZE = 8

Model = Annotated[str, typer.Option(metavar="NAME|DIR", help="A Hugging Face model's name or folder.")]
SeqLen = Annotated[
    int | None,
    flags.count("Maximum tokens in an example. [default: 1024, or the model's limit if less]", at_least=2),
]
BatchSize = Annotated[int, flags.count("Examples in one optimizer step.")]
MicroBatchSize = Annotated[
    int | None, flags.count("Rows computed at once, with gradient accumulation. [default: about 4096 tokens]")
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, dtype("Compute precision. Master weights and optimizer state stay float32.", "auto")]
Update = Annotated[
    str, flags.choice("Streaming saves host memory, but cannot clip gradients.", "deferred", "streaming")
]
Freeze = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Freeze parameters that match, such as '*.mlp.*'. Repeatable."),
]
DeviceMemory = Annotated[
    int | None, flags.size("Device memory to use. [default: 90% of a GPU's free memory]")
]
HostMemory = Annotated[int | None, flags.size("Host memory to plan for. [default: what is available]")]
StagingMemory = Annotated[
    int | None, flags.size("Host memory that buffers a checkpoint. [default: half of what is spare]")
]
Fuse = Annotated[bool, typer.Option(help="On a GPU, fuse a wide model's small kernels with torch.compile.")]
Compile = Annotated[bool, typer.Option("--compile", help="Use torch.compile for any model, on any device.")]
