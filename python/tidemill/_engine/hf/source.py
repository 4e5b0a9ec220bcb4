"""Finds a model's config and weight files, in a folder or on the Hugging Face Hub."""

import json
import os
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from tidemill._core import Error
from tidemill._engine.hf import families, vocabulary
from tidemill._engine.hf.side_files import GENERATION_CONFIG
from tidemill._engine.hf.stored import QUANTISATION, Stored, require_readable

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_NO_PICKLES = (
    "pickled weights (pytorch_model.bin) are never loaded: if you trust them, convert them with "
    "transformers' from_pretrained and save_pretrained"
)


@dataclass(frozen=True)
class Source:
    name: str
    config: PreTrainedConfig
    folder: Path
    weight_files: tuple[Path, ...] = ()
    generation_config: str | None = None
    # The vocabulary's size in the files, if `config` has a larger one.
    grown_from: int | None = None

    @cached_property
    def stored(self) -> Stored:
        return Stored(self.weight_files, self.config)

    def with_vocabulary(self, rows: int) -> "Source":
        stored = self.grown_from or vocabulary.size(self.config)
        config = vocabulary.resized(self.config, rows)
        return replace(self, config=config, grown_from=stored if rows > stored else None)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def resolve(name_or_dir: str | os.PathLike[str], *, weights: bool = True) -> Source:
    """Downloads what is missing, the config first, so that a model that cannot be trained costs nothing."""
    if not isinstance(name_or_dir, str | os.PathLike):
        raise Error(f"a model is a Hugging Face name or a folder, not a {type(name_or_dir).__name__}")
    name = os.path.expanduser(name_or_dir)
    if os.path.isfile(name):
        raise Error(f"model {name} is a file; give the folder with its config.json and safetensors weights")
    config_file = fetch(name, "config.json")
    if config_file is None:
        raise Error(
            f"model {name} has no config.json. If it is an adapter, merge it into its base first, as "
            "`tidemill export RUN FOLDER` does for a run's; or from Python, give it as lora="
        )
    config = _read_config(config_file, f"model {name}")
    if not weights:
        return Source(name, config, config_file.parent)
    require_readable(config, f"model {name}")
    generation = fetch(name, GENERATION_CONFIG)
    generation_text = json.dumps(read_json(generation), indent=2) if generation else None
    return Source(name, config, config_file.parent, weight_files(name), generation_text)


def config_from_text(text: str) -> PreTrainedConfig:
    """The inverse of `config.to_json_string`."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(text, encoding="utf-8")
        return _read_config(file, "the stored model")


def fetch(name: str, file: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name, file) if os.path.isfile(Path(name, file)) else None
    try:
        return Path(hf_hub_download(name, file))
    except HFValidationError:
        raise Error(f"model folder {name} does not exist") from None
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        # Offline, a file that is not in the cache looks the same as one that does not exist.
        if isinstance(error, EntryNotFoundError) and file != "config.json":
            return None
        raise Error(
            f"model {name} is not a folder here, and its {file} could not be fetched from Hugging Face: "
            + first_line(error)
        ) from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())  # Given bytes, json handles a BOM and UTF-16.
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"cannot read {file}: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise Error(f"cannot read {file}: expected a JSON object")
    return value


def _read_config(file: Path, subject: str) -> PreTrainedConfig:
    settings = families.as_published(read_json(file))
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        raise Error(
            f"{subject} has model_type {family!r}, which this transformers does not know; "
            "code that comes with a model is never run"
        )
    if not isinstance(scheme := settings.get(QUANTISATION), dict | None):
        raise Error(f"{subject} has an invalid config: {QUANTISATION} must be an object, not {scheme!r}")
    try:
        with tempfile.TemporaryDirectory() as folder:  # transformers itself reads only plain UTF-8.
            Path(folder, "config.json").write_text(json.dumps(settings))
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each family validates in its own way.
        raise Error(f"{subject} has an invalid config: {' '.join(str(error).split())}") from None
    config.name_or_path = ""
    if not families.is_language_model(config):
        raise Error(
            f"{subject} is a {family}, which is not a decoder-only language model, nor a multimodal family "
            "that tidemill trains (see docs/families.md)"
        )
    return config


def weight_files(name: str) -> tuple[Path, ...]:
    if single := fetch(name, WEIGHTS):
        files = [single]
    elif index := fetch(name, WEIGHTS_INDEX):
        files = []
        for shard in shard_names(index):
            if (file := fetch(name, shard)) is None:
                raise Error(f"model {name} lacks {shard}, which its {WEIGHTS_INDEX} lists")
            files.append(file)
    elif not os.path.isdir(name):
        raise Error(f"no {WEIGHTS} or {WEIGHTS_INDEX} of model {name} could be fetched; {_NO_PICKLES}")
    elif any(Path(name).glob("pytorch_model*.bin")):
        raise Error(f"model {name} has no safetensors weights; {_NO_PICKLES}")
    else:
        raise Error(f"model {name} has no weights: expected {WEIGHTS} or {WEIGHTS_INDEX}")
    for file in files:
        require_safetensors(file)
    return tuple(files)


def require_safetensors(file: Path) -> None:
    try:
        with safe_open(file, "pt"):
            pass
    except (OSError, SafetensorError) as error:
        raise Error(f"cannot read {file}: {first_line(error)}; is the download complete?") from None


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in shards.values()
    ):
        raise Error(f"cannot read {index}: expected a weight_map from tensor names to files beside it")
    return sorted(set(shards.values()))
