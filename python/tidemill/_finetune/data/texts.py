"""Decides how each example becomes text, and cuts that down to about what fits the context."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tidemill._finetune.data.builtin import PLAIN_TEMPLATE
from tidemill._finetune.data.examples import Chat, Document, Pair
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.messages import Message
from tidemill._finetune.data.render import END_OF_THOUGHT, Rendered, render_plain, render_written
from tidemill._finetune.data.rows import BLOCK_CHARACTERS, cut_point
from tidemill._finetune.data.spellings import Speller
from tidemill._finetune.data.template import Template
from tidemill._finetune.data.values import texts_in

ALREADY_MARKED = Finding("note", "text that already has its opening or closing token gets no second one")
_ALREADY_WRITTEN = Finding(
    "note", "prompts that have been through the chat template are not put through it again"
)
_ALREADY_DEFINED = Finding("note", "tools that the system text defines are not defined a second time")
_RESULT_TAGS = ("<tool_response>", "</tool_response>")
_END_ADDED = Finding("note", "the chat template ends an answer with no token, so one is added")
# Characters for a token: more than most text has, and more than any that a vocabulary holds.
_USUAL_TOKEN, _LONGEST_TOKEN = 8, 256
# A cut can change how the text just before it is tokenised.
_SPARE_TOKENS = 64


class Texts:
    """`count` gives the number of tokens in a text."""

    def __init__(self, tokenizer: Any, count: Callable[[str], int], *, seq_len: int, templated: bool) -> None:
        self.template = Template(tokenizer, None if templated else PLAIN_TEMPLATE)
        self._speller = Speller(self.template)
        self._count, self._seq_len, self._templated = count, seq_len, templated

    def head(self, text: str) -> str:
        """All of the text, or a start of it that overfills the context. Tokenising takes much memory."""
        limit = _USUAL_TOKEN * (self._seq_len + _SPARE_TOKENS)
        while len(text) > 2 * limit:
            head = text[: cut_point(text, limit)]
            if limit > _LONGEST_TOKEN * self._seq_len or self._count(head) > self._seq_len + _SPARE_TOKENS:
                return head
            limit *= 2
        return text

    def _unended(self, text: str, place: Place) -> tuple[str, str]:
        """The text without the end token that it may have, and that token."""
        bare = text.rstrip()
        if token := next((token for token in self.template.enders if bare.endswith(token)), ""):
            place.say(ALREADY_MARKED)
            place.corrected()
            return bare.removesuffix(token), token
        return text, ""

    def blocks(self, document: Document, place: Place) -> Iterator[tuple[Document, Rendered]]:
        """A last block that has its own end token is given as `templated`."""
        text, starts = document.text, document.starts
        while len(text) > 2 * BLOCK_CHARACTERS:
            end = cut_point(text, BLOCK_CHARACTERS)
            yield replace(document, text="", starts=starts, ends=False), Rendered(text[:end], [], False)
            text, starts = text[end:], False
        text, token = self._unended(text, place) if document.ends else (text, "")
        stops = frozenset([token or self.template.eos] if document.ends else [])
        yield replace(document, text="", starts=starts), Rendered(text + token, [], bool(token), stops)

    def pair(self, pair: Pair, place: Place) -> Rendered | None:
        """None if it is to go through the template, as a chat."""
        alone = not (pair.system + pair.context).strip()
        if self._templated and not (alone and self.template.has_written(pair.prompt)):
            return None
        text = self._unended(pair.completion, place)[0]
        if self._templated:
            place.say(_ALREADY_WRITTEN)
            place.corrected()
            return render_written(replace(pair, completion=text), self.template)
        return render_plain(replace(pair, completion=text))._replace(stops=frozenset([self.template.eos]))

    def verbatim(self, pair: Pair, place: Place) -> Rendered:
        """For a text that is in the format to be learnt already, and has only been cut in two."""
        text, token = self._unended(pair.completion, place)
        stop = token or self.template.eos
        whole = pair.prompt + text + stop
        return Rendered(whole, [(len(pair.prompt), len(whole))], False, frozenset([stop]))

    def answers_in_reach(self, chat: Chat) -> list[int]:
        """Up to the first that begins past the context. Each answer costs a rendering of its history."""
        if len(chat.answers) < 2:
            return chat.answers
        history = [
            " ".join([
                message["content"].rpartition(END_OF_THOUGHT)[2],
                *texts_in([call["function"] for call in message.get("tool_calls", ())]),
            ])
            for message in chat.messages
        ]  # fmt: skip
        if sum(map(len, history)) + len(history) < _USUAL_TOKEN * self._seq_len:
            return chat.answers
        tokens = first = 0
        for count, index in enumerate(chat.answers, 1):
            tokens += self._count(self.head("\n".join(history[first:index])))
            if tokens > self._seq_len + _SPARE_TOKENS:
                return chat.answers[:count]
            first = index
        return chat.answers

    def chat(self, chat: Chat, place: Place) -> list[Rendered]:
        template = self.template
        messages = chat.messages[: chat.answers[-1] + 1]
        if template.closing:
            messages = [
                message | {"content": self._unended(message["content"], place)[0]}
                if message["role"] == "assistant"
                else message
                for message in messages
            ]
        else:
            place.say(_END_ADDED)
            place.corrected()
        opening = messages[0]["content"]
        if template.opens_with_bos and opening.startswith(template.bos) and template.bos != template.eos:
            messages[0] = messages[0] | {"content": opening.removeprefix(template.bos)}
            place.say(ALREADY_MARKED)
            place.corrected()
        if template.mentions(_RESULT_TAGS[0]):
            messages = [_unwrapped(message, place) for message in messages]
        if (
            chat.tools
            and messages[0]["role"] == "system"
            and all(_is_in(tool, opening) for tool in chat.tools)
        ):
            place.say(_ALREADY_DEFINED)
            chat = replace(chat, tools=None)
        return self._speller.render(replace(chat, messages=messages), place)


def _unwrapped(message: Message, place: Place) -> Message:
    """Hermes's data has the tags that its template puts around a result."""
    opening, closing = _RESULT_TAGS
    text = message["content"].strip()
    if message["role"] != "tool" or not (text.startswith(opening) and text.endswith(closing)):
        return message
    place.corrected()
    return message | {"content": text.removeprefix(opening).removesuffix(closing).strip()}


def _is_in(tool: Any, text: str) -> bool:
    """Whether the text has the whole definition, in any notation that quotes its strings."""
    strings = [each for each in texts_in(tool) if each != "function"]
    return len(strings) > 1 and all(f'"{each}"' in text or repr(each) in text for each in strings)
