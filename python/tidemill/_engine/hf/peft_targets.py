"""Asks PEFT which weights a LoRA config adapts, on a model without memory, so that both always agree."""

import copy
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from tidemill._core import Error
from tidemill._engine.adapter import Adapter
from tidemill._engine.hf import models
from tidemill._engine.hf.source import first_line
from tidemill._engine.lora import Target

PREFIX = "base_model.model."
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
_CHOICES: dict[str, tuple[Any, ...]] = {
    "init_lora_weights": (True, False, "gaussian"),
    "task_type": (None, "CAUSAL_LM"),
    "peft_type": (None, "LORA"),
    "bias": ("none", "all", "lora_only"),
}
_LINEAR = (nn.Linear, Conv1D)
# PEFT's remarks on what it has settled by itself.
_NOISE = "fan_in_fan_out is set to|Unsupported layer type|Model has `tie_word_embeddings=True`"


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
        if name not in (*_SUPPORTED, *_INERT) and value:
            problem = "does not support" if name in known else "does not know"
            raise Error(f"tidemill {problem} the LoRA setting {name!r}; it has {', '.join(_SUPPORTED[:-3])}")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise Error(f"tidemill trains LoRA with {name} among {_CHOICES[name]}, not {value!r}")
    settings = {name: value for name, value in given.items() if name in _SUPPORTED and value is not None}
    if type(rank := settings.get("r", 1)) is not int or not 1 <= rank <= _MOST_RANK:
        raise Error(f"LoRA's r must be a whole number from 1 to {_MOST_RANK}, not {rank!r}")
    for name, limit in (("lora_alpha", math.inf), ("lora_dropout", 1)):
        if type(value := settings.get(name, 0)) not in (int, float) or not 0 <= value < limit:
            raise Error(f"{name} must be a number of at least 0 and below {limit:g}, not {value!r}")
    for name, value in settings.items():
        if isinstance(value, set | frozenset | tuple | range):
            settings[name] = sorted(value)
    return settings | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}


def resolve(config: PreTrainedConfig, model: Any, settings: dict[str, Any], *, whole: bool = True) -> Adapter:
    """`model` is the Engine's. With `whole`, PEFT's names are those in the class of the published model."""
    own = [*model.state_dict(), *(name for name, _ in model.named_modules())]
    engine_name = {models.published_name(config, name) if whole else name: name for name in own}
    prefix = models.find_layers(model)[0]
    head = model.get_output_embeddings()

    def blank() -> Any:
        with torch.device("meta"):
            if not whole:
                return models.build_model(config, torch.float32)
            return models.published_class(config)._from_config(copy.deepcopy(config))

    def is_reached(module: str) -> bool:
        """Whether text passes through it, as it does not through a vision tower."""
        if (name := engine_name.get(module)) is None:
            return False
        return (
            config.get_text_config() is config or name.startswith(prefix) or model.get_submodule(name) is head
        )

    if not settings.get("target_modules") and not settings.get("target_parameters"):
        inside = {name for name, ours in engine_name.items() if ours.startswith(prefix)}
        settings = settings | _every_matrix(blank(), inside)
    wrapped, found = _inject(blank(), settings)
    if unreached := sorted({target.module for target in found if not is_reached(target.module)}):
        settings = settings | {"exclude_modules": _excluding(settings.get("exclude_modules"), unreached)}
        wrapped, found = _inject(blank(), settings)
    return _describe(wrapped, found, settings, engine_name, model)


def with_embeddings(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings that train the embeddings and the output head whole."""
    with torch.device("meta"):
        model = models.build_model(config, torch.float32)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in ends]
    return {"modules_to_save": names, "ensure_weight_tying": ends[0].weight is ends[1].weight}


def _every_matrix(model: Any, inside: set[str]) -> dict[str, Any]:
    """Every linear layer and every stack of experts in the decoder's layers, but not the routers."""
    modules = {name: module for name, module in model.named_modules() if name in inside}
    linears = [name for name, module in modules.items() if type(module) in _LINEAR]
    experts = [
        f"{name}.{attribute}"
        for name, module in modules.items()
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3 and name.endswith("experts")
    ]
    return {
        "target_modules": _shortened(linears, [name for name, _ in model.named_modules()]),
        "target_parameters": _shortened(experts, [name for name, _ in model.named_parameters()]) or None,
    }


def _shortened(chosen: list[str], names: list[str]) -> list[str]:
    """Without the layer's number, if that selects no more. To PEFT, a bare `up_proj` includes experts."""
    short = sorted({re.sub(r"^.*?\.\d+\.", "", name) for name in chosen})
    endings = tuple(f".{each}" for each in short)
    return short if sum(name.endswith(endings) for name in names) == len(chosen) else chosen


def _excluding(excluded: str | list[str] | None, modules: list[str]) -> str | list[str]:
    if isinstance(excluded, str):
        return "|".join([f"(?:{excluded})", *map(re.escape, modules)])
    return [*(excluded or ()), *modules]


def _inject(model: Any, settings: dict[str, Any]) -> tuple[Any, dict[Target, Any]]:
    """Returns PEFT's model, and its layer for each target. Names are those of `model`."""
    peft = import_peft()
    modules = [f".{name}" for name, _ in model.named_modules()]
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", _NOISE)
            wrapped = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings)))
    except Exception as error:  # PEFT checks little, so a wrong type may raise anything.
        cure = "; set lora_dropout to 0, or name only linear layers as targets" * (
            "lora_dropout !=" in str(error)
        )
        raise Error(f"PEFT refuses these LoRA settings: {first_line(error).rstrip('.')}{cure}") from error
    asked = wrapped.peft_config["default"].target_modules
    for each in () if isinstance(asked, str) else sorted(asked or ()):
        if not any(name.endswith(f".{each}") for name in modules):
            warnings.warn(f"the LoRA target {each!r} matches no module of this model", stacklevel=2)
    layers = (
        (name, each) for name, each in wrapped.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)
    )
    return wrapped, {_target(base_name(name), layer): layer for name, layer in layers}


def base_name(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer", "")


def _target(module: str, layer: Any) -> Target:
    base, parameter = layer.get_base_layer(), getattr(layer, "parameter_name", None)
    if parameter is None and type(base) not in _LINEAR:
        raise Error(
            f"tidemill adapts linear layers and experts, and {module} is a {type(base).__name__}; "
            "leave it out of the targets, or train it whole with modules_to_save"
        )
    is_stack = getattr(base, parameter or "weight").dim() == 3
    return Target(
        weight=f"{module}.{parameter or 'weight'}",
        rank=layer.r["default"],
        scale=float(layer.scaling["default"]),
        dropout=float(getattr(layer.lora_dropout["default"], "p", 0)),
        transposed=bool(getattr(base, "is_transposed", False))
        if is_stack
        else not parameter and type(base) is Conv1D,
        merged=parameter is not None,
    )


def _describe(
    wrapped: Any, found: dict[Target, Any], settings: dict[str, Any], engine_name: dict[str, str], model: Any
) -> Adapter:
    targets = []
    factor_names: dict[int, str] = {}
    for theirs, layer in found.items():
        if theirs.weight not in engine_name:
            raise Error(f"cannot adapt {theirs.weight}: text does not pass through it")
        targets.append(target := theirs._replace(weight=engine_name[theirs.weight]))
        factors = (id(each["default"].weight) for each in (layer.lora_A, layer.lora_B))
        factor_names.update(zip(factors, target.names, strict=True))
    saved = import_peft().get_peft_model_state_dict(
        wrapped, wrapped.state_dict(keep_vars=True), save_embedding_layers=False
    )
    keys = {
        key: factor_names.get(id(value)) or engine_name.get(base_name(key)) for key, value in saved.items()
    }
    first: dict[int, str] = {}  # A tied weight is stored under its first name.
    stored = {
        name: first.setdefault(id(each), name) for name, each in model.state_dict(keep_vars=True).items()
    }
    adapter = Adapter(
        settings | {"fan_in_fan_out": any(each.transposed and not each.merged for each in targets)},
        tuple(targets),
        {key: stored.get(name, name) for key, name in keys.items() if name},
    )
    _refuse_untying(adapter, model, {keys[key]: id(value) for key, value in saved.items()})
    return adapter


def _refuse_untying(adapter: Adapter, model: Any, copies: dict[str | None, int]) -> None:
    """`copies` tells PEFT's trained copy of each weight that is trained whole."""
    tied: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied.setdefault(id(parameter), []).append(name)
    adapted = {target.weight for target in adapter.targets}
    for names in tied.values():
        if len(names) > 1 and (adapted.intersection(names) or len(set(map(copies.get, names))) > 1):
            raise Error(
                f"these LoRA settings would untie {' and '.join(names)}; to train them, name both modules in "
                "modules_to_save and not as targets, and set ensure_weight_tying=True"
            )
