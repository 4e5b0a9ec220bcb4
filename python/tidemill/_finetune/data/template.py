"""A chat template, and what trial chats show of how it opens a chat and ends an answer."""

import datetime
import itertools
import json
import string
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tidemill._finetune.data.messages import Message

# Some templates print today's date, which would change a run's data from one day to the next. Newer versions
# of transformers pass a template only plain data, never a function, so the fixed clock is written in Jinja.
_CODES = [flag + letter for flag in ("", *"-_0^#EO") for letter in string.ascii_letters]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set codes = "
    + json.dumps({code: datetime.datetime(2025, 1, 1).strftime(f"%{code}") for code in _CODES})
    + " %}{% for part in format.split('%%') %}{{ '%' if not loop.first }}{% for text in part.split('%') %}"
    "{% set n = 2 if text[:2] in codes else 1 %}"
    "{{ text if loop.first else codes.get(text[:n], '%' ~ text[:n]) ~ text[n:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)
# Newer versions of transformers take nulls out of the messages, though some templates look for them.
_WITH_NULLS = "{% set messages = messages_with_nulls %}\n"

_QUESTION: Message = {"role": "user", "content": "73110117"}
_ANSWER: Message = {"role": "assistant", "content": "73220227"}
_CALL = {"type": "function", "id": "call00000", "function": {"name": "f", "arguments": {}}}


class Refusal(Exception):
    """What the template raised."""


class Template:
    """`source` is None for the tokenizer's own."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        self._tokenizer, self._source = tokenizer, source
        self.bos: str = tokenizer.bos_token or ""
        self.eos: str = tokenizer.eos_token or ""
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._added = sorted((token.content for token in added), key=len, reverse=True)
        special = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._special = sorted(special, key=lambda token: (-len(token), token))

    def mentions(self, text: str) -> bool:
        return text in str(self._source or self._tokenizer.chat_template)

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(self._source, tools)
            source = _FIXED_CLOCK + source if "strftime_now" in source else source
            options = {"tools": tools, "chat_template": source, "add_generation_prompt": prompt}
            if any(message["content"] is None for message in messages):
                options |= {"chat_template": _WITH_NULLS + source, "messages_with_nulls": messages}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise Refusal(str(error)) from None

    def _try(self, *messages: Message, prompt: bool = False) -> str:
        try:
            return self.render(list(messages), prompt=prompt)
        except Refusal:
            return ""

    @cached_property
    def _tail(self) -> str:
        """What follows the text of a last answer."""
        return self._try(_QUESTION, _ANSWER).partition(_ANSWER["content"])[2].rstrip()

    @cached_property
    def closing(self) -> str:
        """The token with which the template ends an answer. Empty if it writes none."""
        tail = self._tail
        if self.eos and self.eos in tail:
            return self.eos
        last = _suffix(tail, self._added)
        first = min((token for token in self._special if token in tail), key=tail.index, default="")
        # Some templates open the next answer whether or not they are asked to.
        always_prompts = self._try(_QUESTION) == self._try(_QUESTION, prompt=True)
        return last if last and not (first and always_prompts) else first

    @cached_property
    def after_closing(self) -> str:
        """What the template writes after that token, such as a line break."""
        tail = self._try(_QUESTION, _ANSWER).partition(_ANSWER["content"])[2]
        return tail.partition(self.closing)[2] if self.closing else ""

    @cached_property
    def enders(self) -> list[str]:
        """The tokens with which the data's own text may already have ended an answer."""
        inner = [token for token in self._special if token in self._tail.partition(self.closing or "\0")[0]]
        return [token for token in (self.eos, self.closing, *inner) if token]

    @cached_property
    def opens_with_bos(self) -> bool:
        return bool(self.bos) and self._try(_QUESTION, prompt=True).startswith(self.bos)

    @cached_property
    def _cue(self) -> str:
        """What ends a prompt, if that has a token which ordinary text would not."""
        cue = self._try(_QUESTION, prompt=True).partition(_QUESTION["content"])[2].strip()
        return cue if "[/INST]" in cue or any(token in cue for token in self._added) else ""

    def has_written(self, prompt: str) -> bool:
        return bool(self._cue) and prompt.rstrip().endswith(self._cue)

    def _opener(self, answer: Message, following: Message) -> tuple[str, str]:
        """The white space and the token that open the next turn, if a token does."""
        before = self._try(_QUESTION, answer).rstrip()
        after = self._try(_QUESTION, answer, following)
        # Only from the answer's text on, since what precedes it may be rewritten.
        rest = after.partition(before[before.find(_ANSWER["content"]) :] or "\0")[2]
        token = next((token for token in self._added if rest.lstrip().startswith(token)), "")
        return (rest[: rest.index(token)], token) if token else ("", self.eos)

    @cached_property
    def _openers(self) -> dict[bool, tuple[str, str]]:
        result = {"role": "tool", "content": "7", "tool_call_id": _CALL["id"], "name": "f"}
        return {
            False: self._opener(_ANSWER, _QUESTION),
            True: self._opener(_ANSWER | {"tool_calls": [_CALL]}, result),
        }

    @cached_property
    def _between_calls(self) -> set[str]:
        """Stopping at one of these would cut off all calls of an answer but its first."""
        found: set[str] = set()
        for content, arguments in itertools.product(("", None), ({}, "{}")):
            call = _CALL | {"function": {"name": "f", "arguments": arguments}}
            answers = (_ANSWER | {"content": content, "tool_calls": [call] * count} for count in (1, 2))
            one, two = (self._try(_QUESTION, answer) for answer in answers)
            found |= {token for token in self._special if two.count(token) > one.count(token)}
        return found

    def end(self, text: str, *, calls: bool) -> tuple[str, str]:
        """Makes a rendered chat end with the token that ends its last answer, and returns that token too.

        What follows that token is never generated. Where a template writes none, the next turn's first token
        is what ends an answer, or else the end-of-text token. The token is empty if there is none of these.
        """
        text = text.rstrip()
        if self.closing:
            text = text.removesuffix(self._tail.partition(self.closing)[2])
        # A call may end with a token of its own, at which the model must stop too.
        token = _suffix(text, [self.closing, *self._special] if self.closing else [self.eos])
        if token and (token in (self.closing, self.eos) or token not in self._between_calls):
            return text, token
        gap, token = ("", self.closing) if self.closing else self._openers[calls]
        return text + gap + token, token


def _suffix(text: str, tokens: Iterable[str]) -> str:
    return next((token for token in tokens if token and text.endswith(token)), "")
