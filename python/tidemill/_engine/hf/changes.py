"""Which settings of a stored config make the model compute something else than the live one does."""

import inspect
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine.hf.source import config_from_text

# Any other setting that a family declares is taken to matter.
_INCIDENTAL = re.compile(
    r"""_.* | architectures | auto_map | transformers_version | (torch_)?dtype  # Where it came from.
    | .*initializer_(range|factor) | init_std  # How it began.
    | use_cache | cache_implementation | (num_)?logits_to_keep | task_specific_params  # How it generates.
    | (forced_)?(bos|eos|pad|sep|unk|decoder_start)_token_id
    | return_dict | output_(attentions|hidden_states|router_logits)  # What it returns.
    | id2label | label2id | problem_type | classifier_dropout | summary_.*  # Other heads.
    | chunk_size_feed_forward | pretraining_tp | use_mamba_kernels | use_mambapy  # The same sums otherwise.
    """,
    re.VERBOSE,
)
_ABSENT_MEANS = {"rope_type": "default", "partial_rotary_factor": 1.0, "is_causal": True}
# These kinds of rope do not read max_position_embeddings.
_ROPE_OF_ANY_LENGTH = {"default", "linear", "llama3"}
_SHARED_CODE = ("transformers.masking_utils", "transformers.modeling_rope_utils")


def changed_settings(stored: object, live: str, config: PreTrainedConfig, model: Any) -> dict[str, str]:
    """Each setting's dotted name, and how it differs. `live` is the JSON text of `config`."""
    if stored == live:
        return {}
    try:
        theirs = json.loads(stored)  # type: ignore[arg-type]
    except (TypeError, ValueError, RecursionError):
        theirs = None
    if not isinstance(stored, str) or not isinstance(theirs, dict):
        return {"config": "the stored config is not a JSON object"}
    ours = json.loads(live)
    if ours.keys() != theirs.keys() or ours["transformers_version"] != theirs["transformers_version"]:
        with suppress(Error):  # A config that this version cannot read is compared as it stands.
            ours, theirs = _as_read_today(live), _as_read_today(stored)
    return dict(_Comparison(model).differences(ours, theirs, config, ""))


def refused_changes(found: dict[str, str], accepted: Collection[str]) -> list[str]:
    """A setting is accepted by its dotted name or by any part of it, as "rope_theta" or "rope_parameters"."""
    names = [name for name in found if not any(f".{each}." in f".{name}." for each in accepted)]
    cure = f"to go on with this Engine's settings on purpose, pass accept_changes={[*accepted, *names]}"
    return [*(found[name] for name in names), cure] if names else []


def _as_read_today(text: str) -> Any:
    """transformers itself fills in the settings that it has added, and moves those that it has renamed."""
    return json.loads(config_from_text(text).to_json_string(use_diff=False))


class _Comparison:
    def __init__(self, model: Any) -> None:
        self._model = model

    def differences(
        self, ours: dict[str, Any], theirs: dict[str, Any], config: object, prefix: str
    ) -> Iterator[tuple[str, str]]:
        """`config` is the live value that `ours` describes: a config, or a dict in one."""
        for key in sorted(ours.keys() | theirs.keys()):
            here, saved = (each.get(key, _ABSENT_MEANS.get(key)) for each in (ours, theirs))
            if here == saved or not self._matters(key, ours, theirs, config):
                continue
            if isinstance(here, dict) and isinstance(saved, dict):
                yield from self.differences(here, saved, getattr(config, key, None), f"{prefix}{key}.")
            else:
                name = json.dumps(prefix + key)[1:-1]
                yield name, f"{name} is {_show(here, saved)} here, {_show(saved, here)} in the checkpoint"

    def _matters(self, key: str, ours: dict[str, Any], theirs: dict[str, Any], config: object) -> bool:
        if not isinstance(config, PreTrainedConfig):
            return key != "type" or "rope_type" not in ours  # Its older name, which transformers keeps.
        if key == "max_position_embeddings":
            return not (_rope_types(ours) | _rope_types(theirs)) <= _ROPE_OF_ANY_LENGTH
        if key in ("max_window_layers", "use_sliding_window") and ours.get("layer_types"):
            return False  # They only say how to fill in layer_types and sliding_window.
        if key == "partial_rotary_factor" and key in (ours.get("rope_parameters") or ()):
            return False
        # A config also carries along whatever it is given, such as other tools' notes.
        return not _INCIDENTAL.fullmatch(key) and (hasattr(type(config), key) or self._is_read(key))

    def _is_read(self, key: str) -> bool:
        return any(names is None or key in names for names in self._read_by_module)

    @cached_property
    def _read_by_module(self) -> list[frozenset[str] | None]:
        modules = {type(each).__module__ for each in self._model.modules()}
        return [_settings_read(name) for name in (*modules, *_SHARED_CODE) if not name.startswith("torch.")]


@cache
def _settings_read(module: str) -> frozenset[str] | None:
    """The attributes of a config that a module's source mentions. None if there is no source to look in."""
    try:
        source = inspect.getsource(import_module(module))
    except (ImportError, OSError, TypeError):
        return None
    return frozenset(re.findall(r"config(?:\.|,\s*[\"'])(\w+)", source))


def _rope_types(settings: dict[str, Any]) -> set[str]:
    rope = settings.get("rope_parameters")
    if not isinstance(rope, dict):
        return {"none"}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return {str(each.get("rope_type", "default")) for each in by_layer_type or [rope]}


def _show(value: object, other: object) -> str:
    """Of two long lists, only the first item in which they differ."""
    text = json.dumps(value)
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other) > 4:
        index = next(i for i, pair in enumerate(zip(value, other, strict=True)) if pair[0] != pair[1])
        text = f"{json.dumps(value[index])} at index {index}"
    return text if len(text) <= 120 else text[:117] + "..."
