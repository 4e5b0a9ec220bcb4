"""The identity of the frozen weights that a checkpoint leaves out, so that no others can take their place."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch

from tidemill._core import Error, content_hash
from tidemill._engine.published import Published
from tidemill._tensors import dense, dtype_name, view


@dataclass
class Base:
    """docs/layouts.md specifies the text and the digest."""

    # The model's name or folder, as it was given.
    name: str = ""
    digests: dict[str, str] = field(default_factory=dict)

    def to_text(self) -> str:
        return json.dumps({"name": self.name, "digests": self.digests}, sort_keys=True)

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(fields["name"], dict(fields["digests"]))

    def difference(self, saved: Self) -> str | None:
        """Among the weights that both leave out. Any other shows as a tensor that one of them lacks."""
        both = self.digests.keys() & saved.digests.keys()
        if differing := [name for name in both if self.digests[name] != saved.digests[name]]:
            return saved.refusal(self.name, min(differing))
        return None

    def spare(self, folder: str | os.PathLike[str], *homes: str, whole: bool = False) -> None:
        """Refuses to write over the base, which may also be in one of `homes`.

        `whole` says that all that lies below `folder` would be replaced too.
        """
        found = [Path(home).resolve() for home in (self.name, *homes) if os.path.isdir(home)]
        if any(Path(folder).resolve() in (home, *(home.parents if whole else ())) for home in found):
            raise Error(
                f"cannot write {folder}: that would replace the base model, without which no checkpoint of "
                "this training can be restored or merged; choose another folder"
            )

    def refusal(self, other: str, weight: str) -> str:
        return (
            f"it was trained on top of {self.name or 'random weights'}, and {weight} in "
            f"{other or 'this model'} is not what it was then; use that base model, in the same precision"
        )


def digest(weight: Published) -> str:
    """Of every byte, so that a fine-tune of the base, however slight, is told from it."""
    parts = [dense(part).reshape(-1).view(torch.uint8) for part in weight.parts]
    texts = [f" {dtype_name(part.dtype)}{list(part.shape)}" for part in weight.parts]
    texts[0] = weight.scheme + texts[0]
    return content_hash(list(zip(texts, map(view, parts), strict=True)))
