"""Asks PEFT which weights a LoRA config adapts, on a model without memory, so that both always agree."""

import copy
import re
import warnings
from itertools import filterfalse
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from tidemill._core import Error
from tidemill._engine.adapter import Adapter
from tidemill._engine.hf import models
from tidemill._engine.hf.peft_settings import LINEAR, import_peft, with_targets, with_tied_head
from tidemill._engine.hf.source import first_line
from tidemill._engine.lora import Target

PREFIX = "base_model.model."
# PEFT's remarks on what it has settled by itself.
_NOISE = "fan_in_fan_out is set to|Unsupported layer type|Model has `tie_word_embeddings=True`"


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

    theirs = blank()
    inside = {name for name, ours in engine_name.items() if ours.startswith(prefix)}
    try:
        settings = with_targets(with_tied_head(settings, config), theirs, inside)
        wrapped, layers = _inject(theirs, settings)
        if unreached := sorted(filterfalse(is_reached, dict(layers))):
            settings = settings | {"exclude_modules": _excluding(settings.get("exclude_modules"), unreached)}
            wrapped, layers = _inject(blank(), settings)
    except Exception as error:  # PEFT checks little, so a wrong type may raise anything.
        if "lora_dropout !=" in str(error):
            raise Error(
                "PEFT has no lora_dropout for fused experts, which targets such as up_proj and all-linear "
                "include; use no dropout, or target only attention's layers, such as q_proj and v_proj"
            ) from error
        raise Error(f"PEFT refuses these LoRA settings: {first_line(error).rstrip('.')}") from error
    _report_unmatched(wrapped)
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if whole and type(theirs) is not causal:
        # Or else PEFT's auto classes would build the language model alone, where the names match nothing.
        loader = {"base_model_class": type(theirs).__name__, "parent_library": "transformers"}
        settings = settings | {"task_type": None, "auto_mapping": loader}
    found = {_target(module, layer): layer for module, layer in layers}
    return _describe(wrapped, found, settings, engine_name, model)


def _excluding(excluded: str | list[str] | None, modules: list[str]) -> str | list[str]:
    if isinstance(excluded, str):
        return "|".join([f"(?:{excluded})", *map(re.escape, modules)])
    return [*(excluded or ()), *modules]


def _inject(model: Any, settings: dict[str, Any]) -> tuple[Any, list[tuple[str, Any]]]:
    """Returns PEFT's model, and its layers with the names that their modules had in `model`."""
    peft = import_peft()
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _NOISE)
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings)))
    kind = peft.tuners.lora.LoraLayer
    return wrapped, [
        (base_name(name), each) for name, each in wrapped.named_modules() if isinstance(each, kind)
    ]


def _report_unmatched(wrapped: Any) -> None:
    """PEFT passes over a mistyped name, so long as another one matches."""
    config = wrapped.peft_config["default"]
    names = [f".{base_name(name)}" for name, _ in (*wrapped.named_modules(), *wrapped.named_parameters())]
    for asked in (config.target_modules, config.target_parameters, config.modules_to_save):
        for each in () if isinstance(asked, str) else sorted(asked or ()):
            if not any(
                name.endswith(each if asked is config.modules_to_save else f".{each}") for name in names
            ):
                warnings.warn(f"{each!r} in the LoRA settings matches nothing in this model", stacklevel=2)


def base_name(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer", "")


def _target(module: str, layer: Any) -> Target:
    base, parameter = layer.get_base_layer(), getattr(layer, "parameter_name", None)
    if parameter is None and type(base) not in LINEAR:
        raise Error(
            f"tidemill adapts linear layers and experts, and {module} is a {type(base).__name__}; "
            "leave it out of the targets. From Python, modules_to_save trains it whole"
        )
    is_stack = getattr(base, parameter or "weight").dim() == 3
    transposed = getattr(base, "is_transposed", False) if is_stack else not parameter and type(base) is Conv1D
    return Target(
        weight=f"{module}.{parameter or 'weight'}",
        rank=layer.r["default"],
        scale=float(layer.scaling["default"]),
        dropout=float(getattr(layer.lora_dropout["default"], "p", 0)),
        transposed=bool(transposed),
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
                f"these LoRA settings would untie {' and '.join(names)}; leave them out of the targets. To "
                "train them whole from Python, name both in modules_to_save and set ensure_weight_tying=True"
            )
