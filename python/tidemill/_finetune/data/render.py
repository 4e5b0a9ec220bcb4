"""Writes pairs and chats out as the text that the model sees, and finds the answers in it."""

import os.path
from typing import NamedTuple

from tidemill._finetune.data.examples import Chat, Pair
from tidemill._finetune.data.messages import Message
from tidemill._finetune.data.template import Template

END_OF_THOUGHT = "</think>"
_UNSEEN = "\uf8ff"


class Rendered(NamedTuple):
    """`answers` are ranges of characters. Text that is `templated` already has its special tokens."""

    text: str
    answers: list[tuple[int, int]]
    templated: bool
    # The tokens that end the answers.
    stops: frozenset[str] = frozenset()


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


def render_written(pair: Pair, template: Template) -> Rendered:
    """For a prompt that has been through the template already."""
    opened = not template.opens_with_bos or pair.prompt.startswith(template.bos)
    prompt, stop = ("" if opened else template.bos) + pair.prompt, template.closing or template.eos
    text = prompt + pair.completion + stop
    return Rendered(text, [(len(prompt), len(text))], True, frozenset([stop]))


def render_chat(chat: Chat, template: Template, *, keep_thoughts: bool = False) -> list[Rendered]:
    """Usually one text. Each answer is learnt in the context that it would be generated in, so where a
    template rewrites earlier turns (to drop their reasoning, say) the chat becomes several texts.

    `keep_thoughts` is for a template that drops reasoning even from the answer that is being learnt.
    """

    def render(messages: list[Message], *, prompt: bool = False) -> str:
        return template.render(messages, chat.tools, prompt=prompt)

    def answered(before: list[Message], answer: Message) -> str:
        if not keep_thoughts or not isinstance(answer["content"], str):
            return render([*before, answer])
        hidden = answer | {"content": answer["content"].replace(END_OF_THOUGHT, _UNSEEN * 2)}
        return render([*before, hidden]).replace(_UNSEEN * 2, END_OF_THOUGHT)

    def answer_start(before: list[Message], whole: str) -> int:
        prompt = render(before, prompt=True)
        if whole.startswith(prompt):
            return len(prompt)
        if whole.startswith(history := render(before)):
            return max(_shared(prompt, whole), len(history))
        # The history itself reads differently once answered, so look for where another answer would differ.
        return _shared(whole, render([*before, {"role": "assistant", "content": _UNSEEN}]))

    texts: list[Rendered] = []
    for index in chat.answers:
        before, answer = chat.messages[:index], chat.messages[index]
        whole = answered(before, answer)
        start = answer_start(before, whole)
        whole, stop = template.end(whole, calls="tool_calls" in answer)
        last = texts.pop() if texts and whole.startswith(texts[-1].text) else Rendered("", [], True)
        span = min(start, len(whole)), len(whole)
        texts.append(Rendered(whole, [*last.answers, span], True, last.stops | {stop}))
    return texts
