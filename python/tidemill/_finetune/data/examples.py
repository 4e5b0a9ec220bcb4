"""What one row holds: a document, a prompt with its answer, a chat, tokens or a preference."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidemill._finetune.data.messages import Message


@dataclass(frozen=True)
class Document:
    """Text with loss on every token. A long one arrives as several blocks."""

    where: str
    kind: str
    text: str
    starts: bool = True
    ends: bool = True
    # A plain text file has no rows, so its examples are held out one by one.
    is_row: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Pair:
    where: str
    kind: str
    system: str
    prompt: str
    context: str
    completion: str
    alpaca: bool

    def as_chat(self) -> "Chat":
        parts = (self.prompt, self.context) if self.alpaca else (self.context, self.prompt)
        turns = [("system", self.system)] if self.system.strip() else []
        turns += [
            ("user", "\n\n".join(part for part in parts if part.strip())),
            ("assistant", self.completion),
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        return Chat(self.where, self.kind, messages, [len(messages) - 1], None)


@dataclass(frozen=True)
class Chat:
    """`answers` are the indexes of the messages that carry loss."""

    where: str
    kind: str
    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None


@dataclass(frozen=True)
class Tokenised:
    """`targets` says of each id whether it carries loss."""

    where: str
    kind: str
    ids: NDArray[np.int64]
    targets: NDArray[np.bool_]


@dataclass(frozen=True)
class Preference:
    """Two answers to one prompt. If that is `implicit`, it is only the text that both begin with."""

    where: str
    kind: str
    chosen: Pair | Chat
    rejected: Pair | Chat
    implicit: bool = False


@dataclass(frozen=True)
class Empty:
    """A row with no text or no answer, or one that is `unwanted`. It is dropped and counted."""

    where: str
    unwanted: bool = False


Example = Document | Pair | Chat | Tokenised | Preference | Empty
