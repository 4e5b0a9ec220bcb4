"""Checks LoRA settings, which have PEFT's names, and fills in the targets that PEFT has no word for."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from tidemill._core import Error
from tidemill._engine.hf import models
from tidemill._engine.hf.source import first_line

LINEAR = (nn.Linear, Conv1D)
# The values of `--lora-target`, which unlike `target_modules` may name fused experts.
FLAG_TARGETS = "_targets"
_OLDEST_PEFT = "0.22"
_MOST_RANK = 65536
_SUPPORTED = (
    "r", "lora_alpha", "lora_dropout", "target_modules", "target_parameters", "exclude_modules", "use_rslora",
    "rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "ensure_weight_tying", "init_lora_weights", "fan_in_fan_out", "task_type", "peft_type",
)  # fmt: skip
# These say where an adapter came from, or matter only with a setting that is refused.
_INERT = (
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "megatron_core",
    "qalora_group_size", "runtime_config",
)  # fmt: skip
_LIMITS = ("layers_to_transform", "layers_pattern", "exclude_modules", "modules_to_save")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "init_lora_weights": (True, False, "gaussian"),
    "task_type": (None, "CAUSAL_LM"),
    "peft_type": (None, "LORA"),
    "bias": ("none", "all", "lora_only"),
    "use_rslora": (None, True, False),
    "ensure_weight_tying": (None, True, False),
}


def import_peft() -> Any:
    cure = f"pip install 'peft>={_OLDEST_PEFT}'"
    try:
        import peft
    except ImportError as error:
        raise Error(f"LoRA needs PEFT, which cannot be imported ({first_line(error)}); {cure}") from error
    if Version(peft.__version__) < Version(_OLDEST_PEFT):
        raise Error(f"LoRA needs PEFT {_OLDEST_PEFT} or newer, and this is {peft.__version__}; {cure}")
    return peft


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that matter, as JSON values. Any other must be off."""
    known = import_peft().LoraConfig().to_dict()
    for name, value in given.items():
        if name not in (*_SUPPORTED, *_INERT, FLAG_TARGETS) and value:
            problem = "does not support" if name in known else "does not know"
            raise Error(
                f"tidemill {problem} the LoRA setting {name!r}; it has {', '.join(_SUPPORTED[:-3])}"
                + ". If that one does not change what the adapter computes, delete it" * (name not in known)
            )
        if name in _CHOICES and value not in _CHOICES[name]:
            raise Error(f"tidemill trains LoRA with {name} among {_CHOICES[name]}, not {value!r}")
    settings = {
        name: value
        for name, value in given.items()
        if name in (*_SUPPORTED, FLAG_TARGETS) and value is not None
    }
    if type(rank := settings.get("r", 1)) is not int or not 1 <= rank <= _MOST_RANK:
        raise Error(f"LoRA's r must be a whole number from 1 to {_MOST_RANK}, not {rank!r}")
    for name, limit in (("lora_alpha", math.inf), ("lora_dropout", 1)):
        if type(value := settings.get(name, 0)) not in (int, float) or not 0 <= value < limit:
            raise Error(f"{name} must be a number of at least 0 and below {limit:g}, not {value!r}")
    for name, value in settings.items():
        if isinstance(value, set | frozenset | tuple | range):
            settings[name] = sorted(value)
        elif isinstance(value, str) and name in ("modules_to_save", "target_parameters"):
            settings[name] = [value]
    return settings | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}


def with_embeddings(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings that train the embeddings and the output head whole."""
    with torch.device("meta"):
        model = models.build_model(config, torch.float32)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    name_of = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    names = [name_of[module] for module in ends]
    return {"modules_to_save": names, "ensure_weight_tying": ends[0].weight is ends[1].weight}


def trains_embeddings(settings: dict[str, Any], whole: dict[str, Any]) -> bool:
    """`whole` is from `with_embeddings`."""
    embeddings, head = whole["modules_to_save"]
    tied = whole["ensure_weight_tying"] and settings.get("ensure_weight_tying", False)
    return _trains_whole(settings, embeddings) and (_trains_whole(settings, head) or tied)


def with_tied_head(settings: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """PEFT saves its settings without a tied head's name, and for GPT-2 then forgets that it was trained."""
    if not settings.get("ensure_weight_tying"):
        return settings
    whole = with_embeddings(config)
    head = whole["modules_to_save"][1]
    if trains_embeddings(settings, whole) and not _trains_whole(settings, head):
        return settings | {"modules_to_save": [*settings["modules_to_save"], head]}
    return settings


def _trains_whole(settings: dict[str, Any], module: str) -> bool:
    return any(_ends(name, module) for name in settings.get("modules_to_save") or ())


def with_targets(settings: dict[str, Any], model: Any, inside: set[str]) -> dict[str, Any]:
    """`inside` are the names of the modules in the decoder's layers."""
    settings = dict(settings)
    named = settings.pop(FLAG_TARGETS, None)
    if settings.get("target_modules") or settings.get("target_parameters"):
        return settings
    modules = {name: module for name, module in model.named_modules() if name in inside}
    linears = [name for name, module in modules.items() if type(module) in LINEAR]
    experts = [
        f"{name}.{attribute}"
        for name, module in modules.items()
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3 and name.endswith("experts")
    ]
    if named and "all-linear" not in named:
        stacks = {
            each: [name for name in experts if _ends(name, each) or _ends(_owner(name), each)]
            for each in named
        }
        experts = sorted(set().union(*stacks.values()))
        linears = [each for each in named if not stacks[each] or any(_ends(name, each) for name in linears)]
    else:
        experts = [name for name in experts if _is_wanted(_owner(name), settings)]
        linears = [name for name in linears if _is_wanted(name, settings)]
        linears = _shortened(linears, [name for name, _ in model.named_modules()])
        linears += [each for each in named or () if each != "all-linear"]
    experts = _shortened(experts, [name for name, _ in model.named_parameters()])
    return settings | {"target_modules": linears, "target_parameters": experts or None}


def _ends(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _is_wanted(module: str, settings: dict[str, Any]) -> bool:
    """PEFT applies these limits neither to parameters nor to modules that are named in full."""
    peft = import_peft()
    limits = {name: settings.get(name) for name in _LIMITS}
    config = peft.LoraConfig(target_modules=[module.rpartition(".")[2]], **limits)
    return bool(peft.tuners.tuners_utils.check_target_module_exists(config, module))


def _shortened(chosen: list[str], names: list[str]) -> list[str]:
    """Without the layer's number, if that selects no more. To PEFT, a bare `up_proj` includes experts."""
    short = sorted({re.sub(r"^.*?\.\d+\.", "", name) for name in chosen})
    endings = tuple(f".{each}" for each in short)
    return short if sum(name.endswith(endings) for name in names) == len(chosen) else chosen
