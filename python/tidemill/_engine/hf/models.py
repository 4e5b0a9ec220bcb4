"""Which transformers model the Engine runs for a config, and how that relates to the published model.

Checkpoints store this model's parameter names, so a family's choice never changes. A multimodal family runs
- as its language model's own class, if AutoModelForCausalLM gives that (Qwen3.5, Llama 4);
- whole, with the other parts frozen, if AutoModelForCausalLM gives that (Gemma 3);
- or else as the multimodal class with the other parts removed (Qwen3-VL, Mistral 3).
"""

import copy
import re
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from tidemill._core import Error
from tidemill._engine.hf import families
from tidemill._engine.hf.source import first_line

# Their multimodal class ties the head by the outer config, and their language model by the inner one.
_TIED_BY_OUTER_CONFIG = ("qwen3_5", "qwen3_5_moe")
# In the weight files, or as the multimodal class names them.
_VISION_TENSORS = r"^(model\.)?(visual|vision_model|vision_tower|multi_modal_projector)\."
# For each multimodal family that has been asked about: a module's name here and in the published class.
_published_paths: dict[str, dict[str, str]] = {}


def build_model(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """On the default device, and set to return nothing but logits."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for part in (config, text):
        for flag in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(part, flag, False):
                setattr(part, flag, False)
        part.return_dict = True
    if config.model_type in _TIED_BY_OUTER_CONFIG and config.tie_word_embeddings:
        text.tie_word_embeddings = True
    auto: Any = AutoModelForImageTextToText if _is_stripped(config) else AutoModelForCausalLM
    attention = families.attention_implementation(config)
    try:
        model = auto.from_config(config, dtype=dtype, attn_implementation=attention, trust_remote_code=False)
    except Exception as error:  # A family's constructor may raise anything at a config it dislikes.
        raise Error(f"cannot build a {config.model_type} language model: {first_line(error)}") from error
    if config.model_type in families.TESTED_MULTIMODAL:
        _set_vision_aside(model, remove=_is_stripped(config))
    return model


def _is_stripped(config: PreTrainedConfig) -> bool:
    # By name, since the choice must stand if transformers gives these a class for text one day.
    return config.model_type in ("mistral3", "qwen3_vl", "qwen3_vl_moe")


def _set_vision_aside(model: Any, *, remove: bool) -> None:
    for name, module in list(model.base_model.named_children()):
        if is_vision(f"{name}."):
            module.requires_grad_(False)
            if remove:
                setattr(model.base_model, name, None)
    # Loading warns of the files' tensors that are neither used nor listed here.
    expected = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*expected, _VISION_TENSORS}


def is_vision(name: str) -> bool:
    """Whether a parameter, or a tensor in the weight files, is part of a vision tower or its projector."""
    return re.match(_VISION_TENSORS, name) is not None


def lacks_vision(config: PreTrainedConfig, model: Any) -> bool:
    """Whether `model`, from `build_model(config)`, is only a part of the published model."""
    return _is_stripped(config) or type(model.config) is not type(config)


def published_class(config: PreTrainedConfig) -> Any:
    """The transformers class that loads the whole published model."""
    if config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def published_name(config: PreTrainedConfig, name: str) -> str:
    """What a parameter or module of the Engine's model is called in `published_class(config)`."""
    if config.get_text_config() is config:
        return name
    if config.model_type not in _published_paths:
        with torch.device("meta"):
            both = (
                build_model(config, torch.float32),
                published_class(config)._from_config(copy.deepcopy(config)),
            )
        _published_paths[config.model_type] = dict(zip(*map(_text_paths, both), strict=True))
    for ours, theirs in _published_paths[config.model_type].items():
        if f"{name}.".startswith(f"{ours}."):
            return theirs + name.removeprefix(ours)
    return name


def _text_paths(model: Any) -> tuple[str, str]:
    """The names of the output head, and of the module that holds the layers."""
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    return head, find_layers(model)[0].rsplit(".", 2)[0]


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
    found: list[Any] = [getattr(layer, "mlp", None) or layer.feed_forward for layer in layers]
    return [] if any(hasattr(module, "experts") for module in found) else found
