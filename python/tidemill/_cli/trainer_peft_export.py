"""`tidemill export` of a Trainer's PEFT checkpoint: the adapters alone, or merged into their base."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from tidemill._cli import trainer_export
from tidemill._cli.terminal import note
from tidemill._cli.trainer_export import Trained
from tidemill._core import Error
from tidemill._engine.hf import peft_files, side_files
from tidemill._engine.hf.side_files import CONFIG, GENERATION_CONFIG, Files
from tidemill._state import wrappers
from tidemill._tensors import torch_dtype
from tidemill.integrations._trainer_record import Record, digest

_OR_ALONE = "--adapter writes the adapter alone"


def write_adapters(
    folder: Path, trained: Trained, record: Record, files: Files, base: str, dtype: str | None
) -> None:
    """In PEFT's layout: "default" in the folder itself, and each other adapter in a folder of its name."""
    claimed = {name for keys in record.keys.values() for name in (keys or {}).values()}
    # PEFT loads whatever else a file has into the base, by name.
    others = [name for name in trained.blanks if name not in claimed and name not in record.internal]
    model = _rebuilt(trained, record, files, base) if None in record.keys.values() else None
    for adapter, settings in record.configs.items():
        keys = (record.keys[adapter] or {}) | {name: name for name in others}
        tensors = {record.prefix + key: trained.read(name) for key, name in keys.items()}
        if record.keys[adapter] is None:
            tensors |= _peft().get_peft_model_state_dict(model, None, adapter, save_embedding_layers=False)
        (home := folder if adapter == "default" else folder / adapter).mkdir(exist_ok=True)
        on_host = {key: each.detach().cpu() for key, each in tensors.items()}
        Trained.in_memory(on_host).cast(dtype).write(home / peft_files.WEIGHTS)
        given = {"inference_mode": True, "base_model_name_or_path": base or None}
        (home / peft_files.CONFIG).write_bytes(side_files.as_json(settings | given))
    # With a config.json, from_pretrained would look for the base's weights here.
    kept = (name for name in files if name not in (CONFIG, GENERATION_CONFIG))
    trainer_export.write_files(folder, {name: files[name] for name in kept})


def write_merged(
    folder: Path, trained: Trained, record: Record, files: Files, base: str, dtype: str | None
) -> None:
    """PEFT does the merging, so the whole model is in memory."""
    if any(_peft().get_peft_config(each).is_prompt_learning for each in record.configs.values()):
        raise Error(f"a learnt prompt cannot be merged into a model; {_OR_ALONE}")
    model = _rebuilt(trained, record, files, base, dtype)
    try:
        merged = model.merge_and_unload(adapter_names=record.active)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise Error(f"PEFT cannot merge this adapter: {error}; {_OR_ALONE}") from error
    if idle := [name for name in record.configs if name not in record.active]:
        note(f"note: {', '.join(idle)} was not active, and is not merged; --adapter writes every adapter")
    weights = merged.state_dict(keep_vars=True)
    settings = side_files.settings(files, CONFIG)
    settings.pop("quantization_config", None)
    if any(weights[name] is not weights[source] for name, source in _declared_ties(merged, weights)):
        settings["tie_word_embeddings"] = False
    unique = {id(each): each.detach().cpu() for each in weights.values()}
    whole = Trained.in_memory({name: unique[id(each)] for name, each in weights.items()})
    trainer_export.write_model(folder, whole.cast(dtype), files | {CONFIG: side_files.as_json(settings)})


def _declared_ties(model: Any, weights: dict[str, Any]) -> list[tuple[str, str]]:
    return [pair for pair in model.all_tied_weights_keys.items() if weights.keys() >= set(pair)]


def _peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        raise Error("this export needs PEFT: pip install peft") from None
    return peft


def _rebuilt(trained: Trained, record: Record, files: Files, base: str, dtype: str | None = None) -> Any:
    """The model as it was trained, except that a quantised base is expanded."""
    loaded = _load_base(side_files.settings(files, CONFIG), base)
    quantised = getattr(loaded, "hf_quantizer", None) is not None
    model = _with_adapters(loaded, record)
    prefix = record.prefix
    _check_base(model, {prefix + name for name in trained.blanks}, record, base, quantised)
    if quantised and not model.active_peft_config.is_prompt_learning:
        model = _with_adapters(_expanded(model.unload()), record, initialise=False)
    if dtype == "float32":  # Before the merge, which would otherwise round to the base's precision.
        model.float()
    live = model.state_dict(keep_vars=True)
    for name, blank in trained.blanks.items():
        if prefix + name not in live or live[prefix + name].shape != blank.shape:
            raise Error(f"cannot rebuild the model from {base}: it has no {name} of {list(blank.shape)}")
        live[prefix + name].detach().copy_(trained.read(name))
    return model.eval()


def _expanded(base: Any) -> Any:
    """transformers expands bitsandbytes' layers. torchao's tensors expand themselves."""
    try:
        if not (
            layers := [each for each in base.modules() if wrappers.is_wrapper(each._parameters.get("weight"))]
        ):
            return base.dequantize()
        for layer in layers:
            layer.weight = torch.nn.Parameter(layer.weight.dequantize(), requires_grad=False)
    except NotImplementedError as error:
        raise Error(f"cannot expand this quantised base: {error}; {_OR_ALONE}") from error
    base.hf_quantizer = None
    return base


def _load_base(settings: dict[str, Any], base: str) -> Any:
    quantisation = settings.pop("quantization_config", None)
    config, classes = trainer_export.library_classes(settings)
    if not classes or classes[0].__name__ not in (settings.get("architectures") or []):
        raise Error(f"cannot rebuild the base, which is not one of transformers' own models; {_OR_ALONE}")
    if not base:
        raise Error(f"the base was not loaded from files; give it with --model, or {_OR_ALONE}")
    note(f"reading the frozen weights from {base}")
    options: dict[str, Any] = {"dtype": config.dtype or "auto", "ignore_mismatched_sizes": True}
    try:
        if quantisation:  # A GPU may round differently, and the run most likely had one.
            options["device_map"] = "auto" if torch.cuda.is_available() else "cpu"
            if "quantization_config" in transformers.PreTrainedConfig.get_config_dict(base)[0]:
                config.quantization_config = quantisation
            else:
                auto = transformers.quantizers.AutoQuantizationConfig
                options["quantization_config"] = auto.from_dict(quantisation)
        return classes[0].from_pretrained(base, config=config, **options)
    except (OSError, ImportError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise Error(f"cannot load the base, {base}: {reason}; if it has moved, give --model") from error


def _with_adapters(base: Any, record: Record, initialise: bool = True) -> Any:
    """PiSSA and its like change the base as they initialise an adapter, so that is done once."""
    peft, model = _peft(), None
    for name, saved in record.configs.items():
        settings = copy.deepcopy(saved) | {"base_model_name_or_path": base.name_or_path}
        if record.prefix:  # Trained without a PeftModel, which would add the task's head to the adapter.
            settings["task_type"] = None
        if not initialise and "init_lora_weights" in settings:
            settings["init_lora_weights"] = True
        if model is None:
            model = peft.get_peft_model(base, peft.get_peft_config(settings), name)
        else:
            model.add_adapter(name, peft.get_peft_config(settings))
    assert model is not None
    if len(record.active) == 1:
        model.set_adapter(record.active[0])
    else:
        model.base_model.set_adapter(record.active)
    return model


def _check_base(model: Any, stored: set[str], record: Record, base: str, quantised: bool) -> None:
    live, differing = model.state_dict(keep_vars=True), []
    for name, expected in record.base.digests.items():
        if record.prefix + name in stored:
            continue
        tensor = live.get(record.prefix + name)
        if tensor is not None and type(tensor) is torch.nn.Parameter and tensor.is_floating_point():
            tensor.data = tensor.data.to(torch_dtype(expected.partition(" ")[0]))
        if tensor is None or digest(tensor) != expected:
            differing.append(name)
    packed = {name for name, each in live.items() if type(each) not in (torch.Tensor, torch.nn.Parameter)}
    layers = tuple(name.removeprefix(record.prefix).rpartition(".")[0] + "." for name in packed)
    if certain := [name for name in differing if not (quantised and name.startswith(layers))]:
        refusal = record.base.refusal(base, min(certain))
        raise Error(f"cannot merge the adapter: {refusal}. --model names it, and {_OR_ALONE}")
    if differing:
        warnings.warn(
            f"{len(differing)} tensors of {base}, such as {min(differing)}, are not quantised as in "
            "training; either this device rounds differently, or it is not the same base",
            stacklevel=1,
        )
