"""Writes pairs and chats out as the text that the model sees, and finds the answers in it."""

import datetime
import json
import os.path
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidemill._finetune.data.examples import Chat, Message, Pair
from tidemill._finetune.data.files import DataError

# For chats and a model that has no template. It needs no token that the model has not seen.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}"
    "{% if message.tool_calls %}{{ raise_exception('tool calls need a --chat-template') }}{% endif %}"
    "{{ message.role | capitalize ~ ':\\n' ~ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)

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


class Rendered(NamedTuple):
    """`answers` are ranges of characters. Text that is `templated` already has its special tokens."""

    text: str
    answers: list[tuple[int, int]]
    templated: bool


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are what is meant)


def render_plain(pair: Pair) -> Rendered:
    prompt = pair.prompt
    if pair.alpaca:
        context = f"### Input:\n{pair.context}\n\n" if pair.context.strip() else ""
        prompt = f"### Instruction:\n{prompt}\n\n{context}### Response:\n"
    elif pair.context.strip():
        prompt = f"{pair.context}\n\n{prompt}"
    if pair.system.strip():
        prompt = f"{pair.system}\n\n{prompt}"
    return Rendered(prompt + pair.completion, [(len(prompt), len(prompt + pair.completion))], False)


def as_chat(pair: Pair) -> Chat:
    parts = (pair.prompt, pair.context) if pair.alpaca else (pair.context, pair.prompt)
    turns = [("system", pair.system)] if pair.system.strip() else []
    turns += [("user", "\n\n".join(part for part in parts if part.strip())), ("assistant", pair.completion)]
    messages = [{"role": role, "content": content} for role, content in turns]
    return Chat(pair.where, pair.kind, messages, [len(messages) - 1], None)


def render_chat(chat: Chat, tokenizer: Any, template: str | None) -> Iterator[Rendered]:
    """Usually one text. Each answer is learnt in the context that it would be generated in, so where a
    template rewrites earlier turns (to drop their reasoning, say) the chat becomes several texts."""

    def render(messages: list[Message], *, prompt: bool = False) -> str:
        try:
            source = tokenizer.get_chat_template(template, chat.tools)
            source = _FIXED_CLOCK + source if "strftime_now" in source else source
            options = {"tools": chat.tools, "chat_template": source, "add_generation_prompt": prompt}
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise DataError(chat.where, f"the chat template refuses this row: {error}") from None

    def answer_start(index: int, whole: str) -> int:
        before = chat.messages[:index]
        prompt = render(before, prompt=True)
        if whole.startswith(prompt) or whole.startswith(render(before)):
            return _shared(prompt, whole)
        # The history itself reads differently once answered, so look for where another answer would differ.
        return _shared(whole, render([*before, chat.messages[index] | {"content": "\uf8ff"}]))

    text = ""
    answers: list[tuple[int, int]] = []
    for index in chat.answers:
        whole = render(chat.messages[: index + 1])
        start = answer_start(index, whole)
        # What follows the token that ends the turn is never generated.
        whole = whole.rstrip()
        if start >= len(whole):
            raise DataError(chat.where, f"the chat template leaves message {index + 1} out")
        if not whole.startswith(text):
            yield Rendered(text, answers, True)
            answers = []
        text = whole
        answers.append((start, len(whole)))
    yield Rendered(text, answers, True)
