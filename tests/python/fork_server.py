"""What the fork server imports, so that its children need not. It must not start CUDA, or they could not."""

from importlib import import_module
from unittest import mock

import torch

MODULES = [
    "pytest",
    "pydantic.fields",
    "pydantic.type_adapter",
    "tidemill._cli.train",
    "tidemill._finetune.run",
    "transformers.models.llama.modeling_llama",
]

# transformers imports torchao, which starts CUDA if it sees a GPU.
with (
    mock.patch.object(torch.cuda, "is_available", lambda: False),
    mock.patch.object(torch.cuda, "device_count", lambda: 0),
):
    for name in MODULES:
        import_module(name)
