"""An export's config.json and generation_config.json: the source's, with as few changes as possible.

transformers writes a config in its own version's layout, which older versions misread without a word.
"""

import json
import warnings
from collections.abc import Iterable
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from tidemill._engine.hf.side_files import CONFIG, GENERATION_CONFIG, Files, as_json, settings
from tidemill._engine.hf.source import config_from_text

Settings = dict[str, Any]

_DTYPES = ("dtype", "torch_dtype")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def describing(config: PreTrainedConfig, original: Settings | None) -> Settings:
    """Settings that load as `config`, in the layout of `original`."""
    if original is not None:
        wanted = _values(config)
        patched = _patch(original, _as_loaded(original), wanted)
        if _as_loaded(patched) == wanted:
            return patched
        warnings.warn(
            "the changes to the config do not fit the layout of the source's config.json, so it is written "
            "anew; check it before you load it with an older transformers",
            stacklevel=2,
        )
    return dict(json.loads(config.to_json_string()))


def for_weights(given: Settings, dtype: str, architecture: str) -> Settings:
    result = _replace(given, _DTYPES, dtype)
    if not any(result.get(key) for key in _DTYPES):
        result["torch_dtype"] = dtype  # Every version reads this name.
    result.pop("transformers_weights", None)  # It names the source's weight file.
    return result | {"architectures": result.get("architectures") or [architecture]}


def without_prediction_layers(given: Settings) -> Settings:
    """For weights that lack the layers for multi-token prediction (MTP)."""
    return _replace(given, _PREDICTION_LAYERS, 0)


def with_stop_tokens(files: Files, stop_tokens: Iterable[int]) -> Files:
    """config.json keeps its own eos_token_id, which many readers need to be one number."""
    config = settings(files, CONFIG)
    config = config.get("text_config", {}) | {key: each for key, each in config.items() if each is not None}
    if GENERATION_CONFIG in files:
        generation = settings(files, GENERATION_CONFIG)
    else:  # Once the file exists, generate() no longer looks for these in config.json.
        known = GenerationConfig().to_dict()
        generation = {key: each for key, each in config.items() if key in known and each is not None}
    own = _ids(generation)
    missing = [token for token in stop_tokens if token not in own]
    if not missing:
        return files
    # With this mark, transformers 4 may rebuild the whole generation config from config.json.
    generation.pop("_from_model_config", None)
    generation["eos_token_id"] = list(dict.fromkeys([*(own or _ids(config)), *missing]))
    return files | {GENERATION_CONFIG: as_json(generation)}


def _ids(given: Settings) -> list[int]:
    ids = given.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _is_part(key: str, value: object) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _replace(given: Settings, keys: tuple[str, ...], value: object) -> Settings:
    """Sets those of `keys` that are set already, in nested configs too."""
    result = given | {key: value for key in keys if given.get(key) is not None}
    return result | {key: _replace(part, keys, value) for key, part in given.items() if _is_part(key, part)}


def _values(config: PreTrainedConfig) -> Settings:
    def public(given: Settings) -> Settings:
        kept = {key: each for key, each in given.items() if key[:1] != "_" and key not in _DTYPES}
        return kept | {key: public(part) for key, part in kept.items() if _is_part(key, part)}

    return public(json.loads(config.to_json_string(use_diff=False)))


def _as_loaded(given: Settings) -> Settings:
    return _values(config_from_text(json.dumps(given)))


def _patch(original: Settings, before: Settings, after: Settings) -> Settings:
    result = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if _is_part(key, value) and _is_part(key, before.get(key)):
            result[key] = _patch(original.get(key) or {}, before[key], value)
        elif key == "rope_parameters" and key not in original and "rope_theta" in (value or ()):
            scaling = {name: each for name, each in value.items() if name != "rope_theta"}
            plain = scaling == {"rope_type": "default"}
            result |= {"rope_theta": value["rope_theta"], "rope_scaling": None if plain else scaling}
        else:
            result[key] = value
    return result
