"""The tensors in a model's safetensors files, with each quantised one joined to its scales."""

import copy
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine import published
from tidemill._engine.published import FP8, MXFP4, PLAIN, Published

QUANTISATION = "quantization_config"
_BLOCKS, _EXPONENTS, _SCALES = "_blocks", "_scales", "_scale_inv"
# Only for quantising a layer's input, which training never does.
_ACTIVATION_SCALES = ("activation_scale", "input_scale")
OTHER_SCHEMES = (
    "tidemill reads MXFP4 and block-scaled FP8. Train the unquantised release that this one was made from, "
    "which its model card names as the base model"
)
_BITSANDBYTES = (
    " Or load it in transformers, call model.dequantize() and model.save_pretrained(folder, "
    "save_original_format=False), and save its tokenizer there too."
)


def quantisation(config: PreTrainedConfig) -> dict[str, Any]:
    """Empty if the model is not quantised."""
    found = getattr(config, QUANTISATION, None) or getattr(config.get_text_config(), QUANTISATION, None) or {}
    return dict(found.to_dict() if hasattr(found, "to_dict") else found)


def unquantised(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop(QUANTISATION, None)
    return config


def without_quantisation(settings: dict[str, Any]) -> dict[str, Any]:
    """The same for the contents of a config.json."""
    return {
        key: without_quantisation(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in settings.items()
        if key != QUANTISATION
    }


def require_readable(config: PreTrainedConfig, subject: str) -> None:
    settings = quantisation(config)
    if settings and settings.get("quant_method") not in (MXFP4, FP8):
        recipe = _BITSANDBYTES if settings.get("quant_method") == "bitsandbytes" else ""
        raise Error(
            f"{subject} is quantised ({settings.get('quant_method', 'unknown method')}), and "
            f"{OTHER_SCHEMES}.{recipe} If you have dequantised these weights already, delete "
            f"{QUANTISATION} from its config.json"
        )


class Stored:
    """A key is the name that a tensor would have in the files of the unquantised model."""

    def __init__(self, files: Iterable[Path], config: PreTrainedConfig) -> None:
        self._homes: dict[str, Path] = {}
        self._blanks: dict[str, torch.Tensor] = {}
        kinds: dict[object, torch.Tensor] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for name in list(opened.keys()):
                    header = opened.get_slice(name)
                    if (kind := (header.get_dtype(), *header.get_shape())) not in kinds:
                        kinds[kind] = _get(opened, file, name).to("meta")
                    self._homes[name], self._blanks[name] = file, kinds[kind]
        self._forms: dict[object, Published] = {}
        settings = quantisation(config)
        self._block = _block_size(settings)
        # Each key's scheme, and its parts' names in the files.
        self._entries: dict[str, tuple[str, tuple[str, ...]]] = {}
        for name, blank in self._blanks.items():
            stem = name.removesuffix(_BLOCKS)
            paired = stem != name and stem + _EXPONENTS in self._homes
            if paired and settings.get("quant_method") == MXFP4:
                self._entries[stem] = MXFP4, (name, stem + _EXPONENTS)
            elif paired and blank.dtype == torch.uint8 and stem not in self._homes:
                raise Error(
                    f"{name} in {self._homes[name]} is quantised, but config.json does not say how; if it is "
                    f'MXFP4, put "{QUANTISATION}": {{"quant_method": "{MXFP4}"}} there'
                )
            elif settings.get("quant_method") == FP8 and _is_narrow(blank) and name + _SCALES in self._homes:
                self._entries[name] = FP8, (name, name + _SCALES)
        taken = set(self.names_of(self._entries))
        self._unneeded = {name for name in self._homes if settings and name.endswith(_ACTIVATION_SCALES)}
        self._entries |= {name: (PLAIN, (name,)) for name in self._homes.keys() - taken - self._unneeded}

    @property
    def keys(self) -> set[str]:
        return set(self._entries)

    def names_of(self, keys: Iterable[str]) -> list[str]:
        """The files' own names for all the parts of these."""
        return [name for key in keys for name in self._entries[key][1]]

    def form(self, key: str) -> Published:
        """What `read` returns, without the data."""
        parts = [self._blanks[name] for name in self.names_of([key])]
        kind = tuple((part.dtype, part.shape) for part in parts)
        if kind not in self._forms:  # A large model has tens of thousands of experts' matrices alike.
            self._forms[kind] = self._join(key, parts)
        return self._forms[kind]

    def read(self, key: str) -> Published:
        """Its parts map the files, so they take no memory until they are used, and outlive the files."""
        return self._join(key, [self.read_part(name) for name in self.names_of([key])])

    def read_part(self, name: str) -> torch.Tensor:
        # Opened anew for each tensor, or the file's mapped pages would add up to a second copy of the model.
        file = self._homes[name]
        try:
            with safe_open(file, "pt") as opened:
                return _get(opened, file, name)
        except (OSError, SafetensorError) as error:
            raise Error(f"cannot read {name} from {file}: {error}") from None

    def require_values(self, key: str) -> None:
        """Refuses codes whose scales are missing, or named as in a scheme that is not read."""
        scheme, (name, *_) = self._entries[key]
        if scheme == PLAIN and _is_narrow(blank := self._blanks[name]):
            raise Error(
                f"{key} in {self._homes[name]} is quantised ({blank.dtype}), but lacks {key}{_SCALES} or the "
                f"{QUANTISATION} in config.json that says how; {OTHER_SCHEMES}"
            )

    def report_unneeded(self) -> None:
        if self._unneeded:
            warnings.warn(
                f"the weight files hold {len(self._unneeded)} scales for quantising activations, such as "
                f"{min(self._unneeded)}; training computes in full precision, and an export leaves them out",
                stacklevel=2,
            )

    def _join(self, key: str, parts: list[torch.Tensor]) -> Published:
        scheme = self._entries[key][0]
        if scheme == MXFP4:
            return published.mxfp4(key, parts[0], parts[1])
        return (
            published.fp8(key, parts[0], parts[1], self._block) if scheme == FP8 else published.plain(*parts)
        )


def _get(opened: Any, file: Path, name: str) -> torch.Tensor:
    try:
        tensor: torch.Tensor = opened.get_tensor(name)
    except (SafetensorError, RuntimeError) as error:
        raise Error(f"cannot read {name} from {file}: {error}") from None
    return tensor


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 2


def _block_size(settings: dict[str, Any]) -> tuple[int, int] | None:
    size = settings.get("weight_block_size", (128, 128))
    if size is None:
        return None
    if (
        not isinstance(size, list | tuple)
        or len(size) != 2
        or not all(type(n) is int and n > 0 for n in size)
    ):
        raise Error(f"weight_block_size in the model's config.json must be two whole numbers, not {size!r}")
    return size[0], size[1]
