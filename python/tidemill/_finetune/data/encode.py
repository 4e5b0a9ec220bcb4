"""Tokenises examples into sequences that fit the context, and counts what did not fit."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidemill._finetune.data import render
from tidemill._finetune.data.examples import Chat, Document, Empty, Example, Pair
from tidemill._finetune.data.rows import BLOCK_CHARACTERS, cut_point

# A token is its id, with this bit set if the model is trained to predict it.
TARGET = np.uint32(1 << 31)
Tokens = NDArray[np.uint32]

# The tokenizer spreads a batch over the cores, and needs about a hundred bytes for each character.
_BATCH_CHARACTERS = 1 << 19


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

    def count(self, what: str, where: str) -> None:
        setattr(self, what, getattr(self, what) + 1)
        self.first.setdefault(what, where)


class Encoder:
    """With `use_template` false, pairs are joined as they are even if the tokenizer has a chat template."""

    def __init__(self, tokenizer: Any, *, seq_len: int, use_template: bool = True) -> None:
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._templated = use_template and bool(tokenizer.chat_template)
        marked, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
        self._opening = np.array(marked[: marked.index(bare[0])] if bare else [], np.uint32)
        closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._closing = np.array(closing, np.uint32) | TARGET

    def fingerprint(self) -> str:
        """Changes whenever the same examples could come out as other tokens."""
        tokenizer = self._tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        parts = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, self._opening.tolist()]
        parts += [type(tokenizer).__name__, self._seq_len, self._templated]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def sequences(self, examples: Iterable[Example], report: Report) -> Iterator[Tokens]:
        """Each has at most `seq_len` tokens and at least one target, which is never its first token."""
        rest = np.empty(0, np.uint32)
        for example, rendered, tokens in self._tokenised(self._texts(examples, report)):
            if isinstance(example, Document):
                opening = self._opening if example.starts else rest
                tokens = np.concatenate([opening, tokens, self._closing[: example.ends]])
                end = len(tokens) if example.ends else len(tokens) - len(tokens) % self._seq_len
                pieces = [tokens[at : at + self._seq_len] for at in range(0, end, self._seq_len)]
                rest = tokens[end:]
            else:
                if not rendered.templated:
                    tokens = np.concatenate([self._opening, tokens, self._closing])
                pieces = [tokens[: self._seq_len]]
                if len(tokens) > self._seq_len:
                    answered = (pieces[0][1:] >= TARGET).any()
                    report.count("truncated" if answered else "dropped_long", example.where)
            for piece in pieces:
                piece[0] &= ~TARGET
                if len(targets := np.flatnonzero(piece >= TARGET)):
                    piece = piece[: targets[-1] + 1]
                    report.tokens += len(piece)
                    report.target_tokens += len(targets)
                    report.largest_token = max(report.largest_token, int((piece & ~TARGET).max()))
                    yield piece

    def _texts(
        self, examples: Iterable[Example], report: Report
    ) -> Iterator[tuple[Example, render.Rendered]]:
        for example in examples:
            report.rows += not isinstance(example, Document) or example.starts
            if isinstance(example, Empty):
                report.count("dropped_empty", example.where)
                continue
            kind = example.kind
            if isinstance(example, Document):
                yield from ((block, render.Rendered(block.text, [], False)) for block in _blocks(example))
            elif isinstance(example, Pair) and not self._templated:
                yield example, render.render_plain(example)
            else:
                chat = example if isinstance(example, Chat) else render.as_chat(example)
                template = None if self._templated else render.PLAIN_TEMPLATE
                report.plain_template |= not self._templated
                kind += " through the chat template" if self._templated else " through a plain template"
                yield from ((chat, text) for text in render.render_chat(chat, self._tokenizer, template))
            if kind not in report.kinds:
                report.kinds.append(kind)

    def _tokenised(
        self, texts: Iterator[tuple[Example, render.Rendered]]
    ) -> Iterator[tuple[Example, render.Rendered, Tokens]]:
        while batch := _take(texts):
            offsets = self._tokenizer.is_fast and any(rendered.answers for _, rendered in batch)
            encoded = self._call([rendered.text for _, rendered in batch], offsets)
            for index, (example, rendered) in enumerate(batch):
                tokens = np.array(encoded["input_ids"][index], np.uint32)
                if isinstance(example, Document):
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
                yield example, rendered, tokens

    def _call(self, texts: list[str], offsets: bool) -> Any:
        return self._tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=offsets,
            verbose=False,
        )


def _take(texts: Iterator[tuple[Example, render.Rendered]]) -> list[tuple[Example, render.Rendered]]:
    batch, characters = [], 0
    for item in texts:
        batch.append(item)
        characters += len(item[1].text) + 1
        if characters >= _BATCH_CHARACTERS:
            break
    return batch


def _blocks(document: Document) -> Iterator[Document]:
    text, starts = document.text, document.starts
    while len(text) > 2 * BLOCK_CHARACTERS:
        end = cut_point(text, BLOCK_CHARACTERS)
        yield Document(document.where, document.kind, text[:end], starts=starts, ends=False)
        text, starts = text[end:], False
    yield Document(document.where, document.kind, text, starts=starts, ends=document.ends)
