"""The Engine's `lora` option, and adapters in PEFT's layout: a config and one safetensors file."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedConfig

from tidemill._archive import safetensors_format
from tidemill._core import Error
from tidemill._engine import lora
from tidemill._engine.adapter import Adapter, Read
from tidemill._engine.hf import (
    models,
    peft_settings,
    peft_targets,
    side_files,
    source,
    tokenizer_files,
    vocabulary,
)
from tidemill._engine.hf.origin import Origin
from tidemill._engine.hf.stored import Stored
from tidemill._storage import publish
from tidemill._tensors import dtype_name

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_WRAPPED = re.compile(r"\.(modules_to_save|original_module)(?=\.\w+$)")

Holds = Callable[[str, torch.Tensor], bool]


@dataclass(frozen=True)
class Request:
    """A new adapter's settings, or those of the one in `file`."""

    settings: dict[str, Any]
    file: Path | None = None

    @classmethod
    def parse(cls, given: Any) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, str | os.PathLike):
            return cls._read(os.path.expanduser(given))
        settings = given.to_dict() if hasattr(given, "to_dict") else given
        if not isinstance(settings, Mapping):
            raise Error(
                f"lora must be PEFT's settings, as in dict(r=16), or an adapter's folder, not {given!r}"
            )
        return cls(peft_settings.checked(settings))

    @classmethod
    def _read(cls, name: str) -> Self:
        if not os.path.isdir(name):
            raise Error(f"lora={name!r} is not a folder; give the one that holds {CONFIG} and {WEIGHTS}")
        config, file = Path(name, CONFIG), Path(name, WEIGHTS)
        if not file.is_file() and Path(name, "adapter_model.bin").is_file():
            raise Error(
                f"adapter {name} is a pickle, which is never loaded; load it in PEFT and save it again"
            )
        given = source.read_json(config)
        if (
            given.get("init_lora_weights") == "orthogonal"
        ):  # Unlike PiSSA and its like, it leaves the base alone.
            given["init_lora_weights"] = True
        settings = peft_settings.checked(given)
        source.require_safetensors(file)
        return cls(settings, file)

    def fit(self, base: source.Source) -> source.Source:
        """Grows the base's vocabulary to that of the embeddings in the adapter's file."""
        if not self.file:
            return base
        whole = peft_settings.with_embeddings(base.config)
        stored, before = Stored([self.file], PreTrainedConfig()), vocabulary.size(base.config)
        keys = [key for key in stored.keys if key.endswith(f".{whole['modules_to_save'][0]}.weight")]
        rows = max((len(stored.read_part(key)) for key in keys), default=0)
        if rows <= before:
            return base
        if not peft_settings.trains_embeddings(self.settings, whole):
            raise Error(
                f"{self.file} has embeddings of {rows:,} rows for this model's {before:,}, and tidemill "
                "resizes them only if they and the output head are trained whole; to do so, put "
                f"{json.dumps(whole)[1:-1]} in its {CONFIG}"
            )
        warnings.warn(
            f"the embeddings grow from {before:,} to the adapter's {rows:,} rows; use the tokenizer that the "
            "adapter was trained with, and save it into any folder that you export",
            stacklevel=3,
        )
        return base.with_vocabulary(rows)

    def resolve(self, config: PreTrainedConfig, model: Any) -> Adapter:
        """An adapter for a multimodal model may have been made on its language model alone."""
        whole = True
        if self.file and type(model) is not models.published_class(config):
            names = {
                peft_targets.base_name(key).partition(".lora_")[0] for key in Stored([self.file], config).keys
            }
            whole = not names <= {*model.state_dict(), *(name for name, _ in model.named_modules())}
        return peft_targets.resolve(config, model, self.settings, whole=whole)

    def first_values(self, adapter: Adapter, model: Any, holds: Holds) -> Iterator[tuple[str, torch.Tensor]]:
        """The adapter's tensors as training begins. `holds` compares with the base's."""
        if self.file:
            yield from _read_tensors(self.file, adapter, model, holds)
            return
        how = self.settings.get("init_lora_weights", True)
        for target in adapter.targets:
            for name, is_a in zip(target.names, (True, False), strict=True):
                yield name, lora.initial(model.get_parameter(name).shape, target.rank, how, is_a=is_a)


def _read_tensors(
    file: Path, adapter: Adapter, model: Any, holds: Holds
) -> Iterator[tuple[str, torch.Tensor]]:
    stored, expected = Stored([file], PreTrainedConfig()), model.state_dict()
    if missing := adapter.keys.keys() - stored.keys:
        raise Error(
            f"{file} lacks {len(missing)} of the tensors that its {CONFIG} asks for in this model, such as "
            f"{min(missing)}. If it was made for this model, load it in PEFT and save it again"
        )
    first: dict[str, str] = {}
    for key, name in adapter.keys.items():
        values = stored.read_part(key)
        if (twin := first.setdefault(name, key)) != key and not torch.equal(values, stored.read_part(twin)):
            raise Error(
                f"this model ties {twin} and {key}, but in {file} they differ; to use that adapter, load "
                "the base with tie_word_embeddings=False, copy the embeddings to its head, and save it"
            )
        if (
            values.shape != expected[name].shape
            or values.is_floating_point() != expected[name].is_floating_point()
        ):
            raise Error(
                f"{key} in {file} is {dtype_name(values.dtype)}{list(values.shape)}, and this model needs "
                f"{list(expected[name].shape)}; was the adapter made for another model, or for this one with "
                "its embeddings resized?"
            )
        yield name, values
    excluded = adapter.config.get("exclude_modules") or ()
    unused = []
    for key in sorted(stored.keys - adapter.keys.keys()):
        name = peft_targets.base_name(key)
        if ".lora_" in name and name.partition(".lora_")[0] in excluded:
            unused.append(key)
        # PEFT adds a copy of the embeddings to the file if they are a target, or may have been resized.
        # For those that are trained whole, it copies both the trained ones and those that they replace.
        elif _WRAPPED.sub("", key) in adapter.keys:
            continue
        elif name not in expected or not holds(name, stored.read_part(key)):
            raise Error(
                f"{file} holds {key}, which is neither part of the adapter that its {CONFIG} describes nor a "
                "copy of this model's weight; was the adapter made for another model?"
            )
    if unused:
        warnings.warn(
            f"{file} holds {len(unused)} tensors that text does not pass through, such as {unused[0]}; they "
            "are not loaded, so neither a saved adapter nor a merged model has them",
            stacklevel=2,
        )


def report_ignored(found: source.Source, request: Request | None) -> None:
    if (found.folder / CONFIG).exists() and not (request and request.file):
        warnings.warn(
            f"{found.name} also holds a LoRA adapter, which is not loaded; to train on from it, give the "
            "Engine that folder as lora=, or merge it first",
            stacklevel=4,
        )


def check_none_in(folder: str | os.PathLike[str], *, merged: bool) -> None:
    """transformers adds any adapter that it finds beside a model."""
    if Path(folder, CONFIG).exists():
        problem = f"{folder} holds an adapter, which transformers will add to the model that is written there"
        if merged:
            raise Error(f"cannot export: {problem} a second time; choose another folder")
        warnings.warn(problem, stacklevel=3)


def save(
    folder: str | os.PathLike[str],
    adapter: Adapter,
    read: Read,
    base: str,
    origin: Origin | None,
    blank: Read | None = None,
) -> None:
    """Every file is durable before any replaces an old one. Other files in the folder are left alone.

    A run's adapter comes with its tokenizer and stop tokens, which may not be the base's. If `blank` gives
    each tensor's dtype and shape beforehand, only one is in memory at a time.
    """
    files = origin.files if origin and origin.settled else {}
    files = {
        name: data
        for name, data in tokenizer_files.portable(tokenizer_files.standalone(files)).items()
        if side_files.is_tokenizer(name) or name == side_files.GENERATION_CONFIG
    }
    target = Path(folder)
    is_base = origin and origin.folder and target.resolve() == Path(origin.folder).resolve()
    if (target / side_files.CONFIG).exists() and not is_base:
        raise Error(
            f"cannot write the adapter to {target}: it holds a model, to which transformers would then add "
            f"the adapter even if that is merged in already; use {target / 'adapter'}"
        )
    config = adapter.config | {"base_model_name_or_path": base or None, "inference_mode": True}
    tensors = {key: (blank or read)(name) for key, name in adapter.keys.items()}
    values = map(read, adapter.keys.values()) if blank else tensors.values()
    try:
        target.mkdir(parents=True, exist_ok=True)
        with publish.stage(target) as staging:
            staging.mkdir()
            described = ((key, dtype_name(each.dtype), each.shape) for key, each in tensors.items())
            safetensors_format.write(staging / WEIGHTS, described, values)
            for name, data in (files | {CONFIG: side_files.as_json(config)}).items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(data)
            publish.sync_tree(staging)
            # Without a config the folder fails to load, where the old one would scale new weights wrongly.
            (target / CONFIG).unlink(missing_ok=True)
            for name in (*files, WEIGHTS, CONFIG):
                (target / name).parent.mkdir(exist_ok=True)
                publish.put(staging / name, target / name)
            publish.sync(target)
    except OSError as error:
        raise Error(f"cannot write the adapter to {target}: {error.strerror or error}") from error
