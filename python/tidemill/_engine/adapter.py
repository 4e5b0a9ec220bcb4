"""What an Engine's adapter consists of, in a form that checkpoints store and that needs no PEFT to read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from tidemill._engine.lora import Target

Read = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Adapter:
    # The contents of adapter_config.json.
    config: dict[str, Any]
    targets: tuple[Target, ...]
    # For each tensor in PEFT's file, the Engine's name: the factors, and whatever is trained whole.
    keys: dict[str, str]

    def to_text(self) -> str:
        targets = [target._asdict() for target in self.targets]
        return json.dumps({"config": self.config, "targets": targets, "keys": self.keys})

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(fields["config"], tuple(Target(**each) for each in fields["targets"]), fields["keys"])

    def merging(self, read: Read) -> Read:
        """Returns a `read` whose weights have the adapter in them. `read` must give copies."""
        target_of = {target.weight: target for target in self.targets}

        def merged(name: str) -> torch.Tensor:
            if (target := target_of.get(name)) is None:
                return read(name)
            weight = read(name).float()
            target.merge(weight, *map(read, target.names))
            return weight

        return merged

    def changes(self, saved: Self) -> dict[str, str]:
        """By PEFT's name for it, each setting that `saved` computes differently with."""
        theirs, found = {target.weight: target for target in saved.targets}, {}
        for target in self.targets:
            other = theirs.get(target.weight, target)
            for setting, what, here, there in (
                ("lora_alpha", "scale (from lora_alpha)", target.scale, other.scale),
                ("lora_dropout", "lora_dropout", target.dropout, other.dropout),
            ):
                if here != there and target.rank == other.rank:
                    found[setting] = f"the adapter's {what} is {here:g} here, {there:g} in the checkpoint"
        return found
