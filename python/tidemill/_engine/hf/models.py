"""Which transformers model the Engine runs for a config, and where its layers are."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tidemill._core import Error
from tidemill._engine.hf import families
from tidemill._engine.hf.source import first_line


def build_model(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """On the default device, and set to return nothing but logits."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for flag in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(part, flag, False):
                setattr(part, flag, False)
        part.return_dict = True
    attention = families.attention_implementation(config)
    try:
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    except Exception as error:  # A family's constructor may raise anything at a config it dislikes.
        raise Error(f"cannot build a {config.model_type} language model: {first_line(error)}") from error


def find_layers(model: Any) -> tuple[str, list[nn.Module]]:
    """The decoder's layers, and what their parameters' names start with."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    candidates = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count and count
    }
    if not candidates:
        raise Error(f"cannot train {model.config.model_type}: found no list of {count} decoder layers in it")
    # A vision tower, or a layer's experts, may be a list of the same length.
    decoder = set(model.get_decoder().modules())
    name = max(
        candidates,
        key=lambda name: (candidates[name] in decoder, sum(p.numel() for p in candidates[name].parameters())),
    )
    return name + ".", list(candidates[name])


def sliceable_feed_forwards(config: PreTrainedConfig, layers: list[nn.Module]) -> list[nn.Module]:
    """Every layer's, if all are known to treat each token alone. Routers must see a whole micro-batch."""
    if not families.is_tested(config):
        return []
    found: list[Any] = [layer.mlp for layer in layers]
    return [] if any(hasattr(module, "experts") for module in found) else found
