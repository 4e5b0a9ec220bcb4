"""Finds out which pieces of a chat a template leaves out.

A copy of the chat has a unique number on each side of every piece. It is rendered like the chat itself, and
each pair of numbers must then be where its piece belongs: an answer's under the loss, and any other before
the answer that follows it. Digits survive escaping and changes of case, and cannot be mistaken for a
template's own words or for another turn that says the same.
"""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tidemill._finetune.data.columns import MEANINGFUL
from tidemill._finetune.data.examples import Chat
from tidemill._finetune.data.findings import Finding
from tidemill._finetune.data.messages import Message
from tidemill._finetune.data.render import Rendered
from tidemill._finetune.data.values import holds_text

CURE = (
    "pass --chat-template builtin, which can express all of a chat and is exported with the model, "
    "or a --chat-template FILE of your own"
)
_TURNS = {
    "system": "the system text",
    "developer": "the developer's turn",
    "user": "a user's turn",
    "assistant": "an assistant's turn that has no loss",
    "tool": "the tool results",
}
# Templates act on tags such as </think> and switches such as /no_think, and may rewrite them.
_CONTROL = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]|(?<!\S)/\w{1,40}(?!\S))")
_MOST_CONTROLS = 64
# Each mark costs a search, and one call's arguments may hold millions of values.
_MOST_VALUES = 256
_FIRST_NUMBER = 907_090_000_000
_DESCRIPTIVE = ("name", "description", "enum")
_AS_PYTHON = Finding(
    "warning", "the chat template prints the arguments of tool calls as Python, not JSON", CURE
)


class _Piece(NamedTuple):
    """`answer` is the first answer that needs it, counted from 0, and `learnt` says it is a part of that."""

    lost: Finding
    answer: int
    learnt: bool


def _lost(name: str, *, fatal: bool = False) -> Finding:
    cure = CURE.replace("pass", "the model would learn a wrong answer, so pass") if fatal else CURE
    return Finding(
        "error" if fatal else "warning", f"the chat template leaves out all or part of {name}", cure
    )


def _visible(text: str) -> int:
    return len(text) - sum(map(text.count, " \t\r\n"))


def _places(texts: list[Rendered]) -> list[tuple[str, int, int]]:
    return [(rendered.text, start, end) for rendered in texts for start, end in rendered.answers]


def is_verbatim(chat: Chat, texts: list[Rendered]) -> bool:
    """Whether a chat has nothing but text, which all stands in its place, in order and unchanged."""
    if chat.tools or any(len(message) > 2 for message in chat.messages):
        return False
    first = 0
    for index, (text, start, end) in zip(chat.answers, _places(texts), strict=True):
        at = 0
        for message in chat.messages[first:index]:
            if (at := text.find(message["content"].strip(), at, start)) < 0:
                return False
        if text.find(chat.messages[index]["content"].strip(), start, end) < 0:
            return False
        first = index + 1
    return True


class Marked:
    """`chat` is the copy to render."""

    def __init__(self, chat: Chat) -> None:
        # Each has its piece, its two numbers, and the text between them.
        self._marks: list[tuple[_Piece, str, str, str]] = []
        self._values: Counter[_Piece] = Counter()
        self._reprs: list[tuple[int, str]] = []
        needed = chat.messages[: chat.answers[-1] + 1]
        messages = [self._message(message, chat.answers, index) for index, message in enumerate(needed)]
        tools = self._definition(chat.tools, _Piece(_lost("the tool definitions"), 0, False))
        self.chat = replace(chat, messages=messages, tools=tools)

    def losses(self, texts: list[Rendered]) -> frozenset[Finding]:
        return frozenset(self._losses(_places(texts)))

    def _losses(self, places: list[tuple[str, int, int]]) -> Iterator[Finding]:
        for piece, opening, closing, inside in self._marks:
            text, start, end = places[piece.answer]
            start, end = (start, end) if piece.learnt else (0, start)
            first = text.find(opening, start, end)
            last = text.find(closing, first, end) if first >= 0 else -1
            # Escaping only adds characters.
            if last < 0 or _visible(text[first + len(opening) : last]) < _visible(inside):
                yield piece.lost
        if any(printed in places[answer][0] for answer, printed in self._reprs):
            yield _AS_PYTHON

    def _mark(self, inside: str, piece: _Piece) -> str:
        number = _FIRST_NUMBER + 2 * len(self._marks)
        self._marks.append((piece, str(number), str(number + 1), inside))
        return f"{number}{inside}{number + 1}"

    def _text(self, text: str, piece: _Piece) -> str:
        parts = _CONTROL.split(text, _MOST_CONTROLS)
        if not any(part.strip() for part in parts[::2]):
            parts = [text]
        for index in range(0, len(parts), 2):
            if inside := parts[index].strip():
                parts[index] = parts[index].replace(inside, self._mark(inside, piece), 1)
        return "".join(parts)

    def _value(self, value: Any, piece: _Piece) -> Any:
        if self._values[piece] >= _MOST_VALUES:
            return value
        self._values[piece] += 1
        if isinstance(value, dict):
            return {self._value(str(key), piece): self._value(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, piece) for item in value]
        if isinstance(value, int | float) and not isinstance(value, bool):
            return int(self._mark("", piece))
        return self._text(value, piece) if isinstance(value, str) else value

    def _texts(self, value: Any, piece: _Piece) -> Any:
        """For a value whose keys and types a template may look up."""
        if isinstance(value, dict):
            return {key: item if key == "type" else self._texts(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [self._texts(item, piece) for item in value]
        return self._text(value, piece) if isinstance(value, str) else value

    def _definition(self, value: Any, piece: _Piece) -> Any:
        """Templates look up the rest of a schema, such as its types, so that stays as it is."""
        if isinstance(value, list):
            return [self._definition(item, piece) for item in value]
        if not isinstance(value, dict):
            return value
        marked = {}
        for key, item in value.items():
            if key == "properties" and isinstance(item, dict):
                item = {
                    self._text(str(name), piece): self._definition(each, piece) for name, each in item.items()
                }
            else:
                item = (self._value if key in _DESCRIPTIVE else self._definition)(item, piece)
            marked[key] = item
        return marked

    def _message(self, message: Message, answers: list[int], index: int) -> Message:
        answer = bisect.bisect_left(answers, index)
        learnt = answers[answer] == index

        def piece(name: str, *, fatal: bool = False) -> _Piece:
            return _Piece(_lost(name, fatal=fatal and learnt), answer, learnt)

        marked = dict(message)
        for key, value in message.items():
            if key == "content":
                marked[key] = self._text(
                    value, piece("an answer" if learnt else _TURNS[message["role"]], fatal=True)
                )
            elif key == "reasoning":
                marked[key] = self._text(
                    value, piece("the reasoning" + " in a turn without loss" * (not learnt))
                )
            elif key == "tool_calls":
                made = piece("the tool calls" + " in a turn without loss" * (not learnt), fatal=True)
                marked[key] = [self._call(call, made) for call in value]
            elif key in MEANINGFUL or holds_text(value):
                other = _Piece(_lost(f"a turn's {key[:40]!r}")._replace(cure=""), answer, learnt)
                count, marked[key] = len(self._marks), self._texts(value, other)
                if count == len(self._marks):  # Nothing in it can be looked for, so it counts as lost.
                    self._mark("", other)
        return marked

    def _call(self, call: dict[str, Any], piece: _Piece) -> dict[str, Any]:
        function = {key: self._value(item, piece) for key, item in call["function"].items()}
        if function["arguments"] and isinstance(function["arguments"], dict):
            self._reprs.append((piece.answer, repr(function["arguments"])))
        return call | {"function": function}
