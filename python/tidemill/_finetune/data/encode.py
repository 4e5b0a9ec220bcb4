"""Tokenises examples into sequences that fit the context, and counts what did not fit."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidemill._finetune.data.examples import Chat, Document, Empty, Example, Pair, Preference, Tokenised
from tidemill._finetune.data.findings import Finding, Findings, Place
from tidemill._finetune.data.render import Rendered
from tidemill._finetune.data.texts import ALREADY_MARKED, Texts

# A token is its id, with this bit set if the model is trained to predict it.
TARGET = np.uint32(1 << 31)
Tokens = NDArray[np.uint32]

# The tokenizer spreads a batch over the cores, and needs about a hundred bytes for each character.
_BATCH_CHARACTERS = 1 << 19
_NO_END = Finding(
    "warning",
    "no token can end the text, so the model will not learn to stop",
    "give its tokenizer an eos_token",
)


@dataclass
class Report:
    """What reading found. `first` has the place of the first row that each of the last three counted."""

    kinds: list[str] = field(default_factory=list)
    plain_template: bool = False
    rows: int = 0
    tokens: int = 0
    target_tokens: int = 0
    largest_token: int = 0
    truncated: int = 0
    dropped_empty: int = 0
    dropped_long: int = 0
    first: dict[str, str] = field(default_factory=dict)
    # The ids that end answers and texts.
    stop_tokens: list[int] = field(default_factory=list)
    has_answers: bool = False
    findings: Findings = field(default_factory=Findings)

    def count(self, what: str, where: str) -> None:
        setattr(self, what, getattr(self, what) + 1)
        self.first.setdefault(what, where)

    def keep(self, sequence: Tokens) -> None:
        self.tokens += len(sequence)
        self.target_tokens += int(np.count_nonzero(sequence >= TARGET))
        self.largest_token = max(self.largest_token, int((sequence & ~TARGET).max()))


def to_last_target(tokens: Tokens) -> Tokens:
    """Empty if there is none. Nothing predicts a first token, so that stops being a target."""
    tokens[:1] &= ~TARGET
    targets = np.flatnonzero(tokens >= TARGET)
    return tokens[: targets[-1] + 1 if len(targets) else 0]


class Item(NamedTuple):
    """One text of a row. It is `cut` if more of the row follows that is past the context."""

    example: Example
    place: Place
    rendered: Rendered
    cut: bool = False


class Encoder:
    """With `use_template` false, pairs are joined as they are even if the tokenizer has a chat template.

    `media_tokens` are the ids that stand for an image, audio or video. Rows with one are refused.
    """

    # How many sequences in a row make one example.
    sides = 1

    def __init__(
        self, tokenizer: Any, *, seq_len: int, use_template: bool = True, media_tokens: Iterable[int] = ()
    ) -> None:
        # A config may keep a default id that means something else to this tokenizer.
        self.media_tokens = sorted(tokenizer.added_tokens_decoder.keys() & set(media_tokens))
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._templated = use_template and bool(tokenizer.chat_template)
        marked, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
        self._opening = np.array(marked[: marked.index(bare[0])] if bare else [], np.uint32)
        closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._closing = np.array(closing, np.uint32) | TARGET
        self._texts = Texts(tokenizer, self._count, seq_len=seq_len, templated=self._templated)

    def fingerprint(self) -> str:
        """Changes whenever the same examples could come out as other tokens."""
        tokenizer = self._tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        parts = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, self._opening.tolist()]
        parts += [type(tokenizer).__name__, self._seq_len, self._templated]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def sequences(self, examples: Iterable[Example], report: Report) -> Iterator[tuple[Tokens, bool]]:
        """Each has at most `seq_len` tokens and at least one target, which is never its first token.

        It comes with whether it is the first of its row.
        """
        rest, last = np.empty(0, np.uint32), None
        for item, tokens in self._tokenised(self._items(examples, report)):
            example = item.example
            self._refuse_media(tokens, item.place)
            if isinstance(example, Document):
                tokens = (
                    self._opened(tokens, item.place) if example.starts else np.concatenate([rest, tokens])
                )
                tokens = np.concatenate(
                    [tokens, self._closing[: example.ends and not item.rendered.templated]]
                )
                pieces, rest = self._split(tokens, ends=example.ends)
            elif isinstance(example, Tokenised) and example.targets[1:].all():
                pieces, _ = self._split(tokens, ends=True)
            else:
                if not item.rendered.templated:
                    tokens = np.concatenate([self._opened(tokens, item.place), self._closing[: not item.cut]])
                pieces = [tokens[: self._seq_len]]
                if len(tokens) > self._seq_len or item.cut:
                    answered = (pieces[0][1:] >= TARGET).any()
                    report.count("truncated" if answered else "dropped_long", example.where)
            self._note_stops(item, tokens, report)
            for piece in map(to_last_target, pieces):
                if len(piece):
                    report.keep(piece)
                    yield (
                        piece,
                        item.place is not last or (isinstance(example, Document) and not example.is_row),
                    )
                    last = item.place

    def _refuse_media(self, tokens: Tokens, place: Place) -> None:
        for token in self.media_tokens:
            if (tokens & ~TARGET == token).any():
                what = f"the token {self._tokenizer.convert_ids_to_tokens(token)} stands for an image, audio"
                place.say(
                    Finding("error", f"{what} or video, and train learns only text", "remove those rows")
                )

    def _split(self, tokens: Tokens, *, ends: bool) -> tuple[list[Tokens], Tokens]:
        end = len(tokens) if ends else len(tokens) - len(tokens) % self._seq_len
        return [tokens[at : at + self._seq_len] for at in range(0, end, self._seq_len)], tokens[end:]

    def _opened(self, tokens: Tokens, place: Place) -> Tokens:
        if len(self._opening) and np.array_equal(tokens[: len(self._opening)] & ~TARGET, self._opening):
            place.say(ALREADY_MARKED)
            place.corrected()
            return tokens
        return np.concatenate([self._opening, tokens])

    def _note_stops(self, item: Item, tokens: Tokens, report: Report) -> None:
        if "" in item.rendered.stops and not isinstance(item.example, Tokenised):
            item.place.say(_NO_END)
        for stop in sorted(filter(None, item.rendered.stops)):
            token = self._tokenizer.convert_tokens_to_ids(stop)
            if token not in report.stop_tokens and (tokens == np.uint32(token) | TARGET).any():
                report.stop_tokens.append(token)

    def _items(self, examples: Iterable[Example], report: Report) -> Iterator[Item]:
        for example in examples:
            report.rows += not isinstance(example, Document) or example.starts
            place = Place(example.where, report.findings)
            if isinstance(example, Empty):
                if not example.unwanted:
                    report.count("dropped_empty", example.where)
                continue
            yield from self._texts_of(example, place, report)

    def _texts_of(self, example: Example, place: Place, report: Report) -> Iterator[Item]:
        assert not isinstance(example, Empty | Preference)
        texts = self._texts
        kind = example.kind
        report.has_answers |= isinstance(example, Pair | Chat)
        if isinstance(example, Document):
            yield from (Item(block, place, rendered) for block, rendered in texts.blocks(example, place))
        elif isinstance(example, Tokenised):
            stops = frozenset([texts.template.eos, texts.template.closing])
            yield Item(example, place, Rendered("", [], True, stops))
        elif isinstance(example, Pair) and (joined := texts.pair(example, place)):
            yield self._clipped(example, place, joined)
        else:
            chat = example if isinstance(example, Chat) else example.as_chat()
            answers = texts.answers_in_reach(chat)
            *earlier, final = texts.chat(replace(chat, answers=answers), place)
            yield from (self._clipped(chat, place, rendered) for rendered in earlier)
            yield self._clipped(chat, place, final, cut=answers != chat.answers)
            report.plain_template |= not self._templated
            kind += " through the chat template" if self._templated else " through a plain template"
        if kind not in report.kinds:
            report.kinds.append(kind)

    def _clipped(self, example: Example, place: Place, rendered: Rendered, *, cut: bool = False) -> Item:
        head = self._texts.head(rendered.text)
        # Without the example's text, which a batch of items would keep in memory.
        return Item(Empty(example.where), place, rendered._replace(text=head), cut or head != rendered.text)

    def _tokenised(self, items: Iterator[Item]) -> Iterator[tuple[Item, Tokens]]:
        while batch := _take(items):
            offsets = self._tokenizer.is_fast and any(item.rendered.answers for item in batch)
            encoded = self._call([item.rendered.text for item in batch], offsets)
            for index, item in enumerate(batch):
                example, rendered = item.example, item.rendered
                tokens = np.array(encoded["input_ids"][index], np.uint32)
                if isinstance(example, Tokenised):
                    tokens = example.ids.astype(np.uint32) | example.targets * TARGET
                elif isinstance(example, Document):
                    tokens |= TARGET
                elif offsets:
                    starts, ends = np.array(encoded["offset_mapping"][index]).reshape(-1, 2).T
                    for start, end in rendered.answers:
                        # Trimmed offsets give a token of spaces no width, at the end of those spaces.
                        tokens[(ends > start) & ((starts < end) | (ends == end))] |= TARGET
                else:
                    for span in rendered.answers:
                        first, last = self._call([rendered.text[:end] for end in span], False)["input_ids"]
                        tokens[len(first) : len(last)] |= TARGET
                yield item, tokens

    def _count(self, text: str) -> int:
        return len(self._call([text], False)["input_ids"][0])

    def _call(self, texts: list[str], offsets: bool) -> Any:
        return self._tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=offsets,
            verbose=False,
        )


def _take(items: Iterator[Item]) -> list[Item]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += 1 + len(item.example.ids if isinstance(item.example, Tokenised) else item.rendered.text)
        if size >= _BATCH_CHARACTERS:
            break
    return batch
