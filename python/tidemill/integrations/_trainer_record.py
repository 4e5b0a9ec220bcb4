"""What a Trainer's PEFT checkpoint records beside its tensors. docs/trainer.md specifies the text."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch

from tidemill import _core, _tensors
from tidemill._core import Error
from tidemill._engine.base import Base
from tidemill._state import tree, wrappers

_VERSION = 1
# These say where an adapter came from or how it began, and not what it computes.
_INCIDENTAL = {
    "auto_mapping", "base_model_name_or_path", "inference_mode", "init_lora_weights", "init_weights",
    "peft_version", "revision",
}  # fmt: skip
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass
class Record:
    base: Base
    configs: dict[str, dict[str, Any]]  # By adapter.
    active: list[str]
    # For each adapter, the stored tensor behind each key of PEFT's file. None if PEFT computes some.
    keys: dict[str, dict[str, str] | None]
    internal: list[str]  # Stored tensors that belong in no adapter's file.
    prefix: str  # What PEFT's files put before the model's names.

    def to_text(self) -> str:
        return json.dumps({"version": _VERSION, **vars(self), "base": asdict(self.base)})

    @classmethod
    def of(cls, reader: _core.Reader, root: tree.Node) -> Self | None:
        """None if the checkpoint has no adapters. `root` is rank 0's tree."""
        if not isinstance(text := tree.children(root).get("peft"), str):
            return None
        fields = json.loads(text)
        if (version := fields.pop("version")) != _VERSION:
            raise Error(f"cannot read {reader.path}: its adapters are of version {version}; upgrade tidemill")
        return cls(**fields | {"base": Base(**fields["base"])})


def canonical(name: str) -> str:
    """Without what torch.compile and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def settings(config: Any) -> dict[str, Any]:
    """A PeftConfig as its file holds it."""
    text = json.dumps(config.to_dict(), default=lambda each: sorted(each) if type(each) is set else str(each))
    found: dict[str, Any] = json.loads(text)
    return found


def changed_settings(adapter: str, saved: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    """Among those that both have, since each release of PEFT adds some."""

    def unordered(key: str, value: Any) -> Any:
        is_names = isinstance(value, list) and key.endswith(("_modules", "modules_to_save"))
        return sorted(set(value)) if is_names else value

    return [
        f"{key} of the adapter {adapter!r} is {here[key]!r} here, and was {saved[key]!r}"
        for key in sorted((saved.keys() & here.keys()) - _INCIDENTAL)
        if unordered(key, saved[key]) != unordered(key, here[key])
    ]


def digest(tensor: torch.Tensor) -> str:
    """The dtype, a space, and a hash of every byte. It takes a whole tensor, and not a shard."""
    parts = list(_plain_parts(tensor))
    texts = [f" {_tensors.dtype_name(part.dtype)}{list(part.shape)}" for part in parts]
    # Accelerate leaves a weight that it has offloaded on the meta device.
    held = [torch.empty(0, device="cpu") if part.is_meta else _tensors.dense(part.cpu()) for part in parts]
    raw = [part.reshape(-1).view(torch.uint8) for part in held]
    hashed = _core.content_hash(list(zip(texts, map(_tensors.view, raw), strict=True)))
    return f"{_tensors.dtype_name(tensor.dtype)} {hashed}"


def _plain_parts(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    if not wrappers.is_wrapper(tensor):
        return [tensor.detach()]
    return [part for inner in wrappers.inner(tensor).values() for part in _plain_parts(inner)]
