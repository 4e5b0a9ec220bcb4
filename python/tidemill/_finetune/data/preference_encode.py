"""Tokenises preferences as TRL's DPOTrainer does. A pair is kept, or dropped and counted, whole."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tidemill._finetune.data.encode import TARGET, Encoder, Item, Report, Tokens, to_last_target
from tidemill._finetune.data.examples import Chat, Example, Pair, Preference
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.preference_cells import IDENTICAL
from tidemill._finetune.data.render import Rendered

_BUILTIN = "--chat-template builtin can express them"
_CUT_ALIKE = Finding(
    "warning",
    "pairs whose two answers are the same as far as --seq-len reaches are dropped",
    "raise --seq-len",
)
_REWRITTEN = Finding(
    "warning",
    "pairs are dropped where the chat template rewrites earlier turns as an answer goes on",
    _BUILTIN,
)
_MERGED = Finding(
    "warning",
    "the tokenizer joins a prompt's end to the start of an answer, so the loss begins inside the prompt",
    "end the prompt where a token ends: a space usually belongs to the word after it",
)
_SOME_WITHOUT_PROMPT = Finding(
    "warning",
    "some rows lack the prompt that others have, so their answers are read as whole texts",
    "remove them if their prompt has been lost",
)
_AS_WRITTEN = Finding(
    "note",
    "whole texts are not put through the chat template, and what both begin with is the prompt",
)


def _shared(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero((first[:length] ^ second[:length]) & ~TARGET)
    return int(differences[0]) if len(differences) else length


def _answering_from(start: int, tokens: Tokens) -> Tokens:
    """Moves the start of the first answer."""
    tokens[:start] &= ~TARGET
    targets = np.flatnonzero(tokens >= TARGET)
    tokens[start : targets[0] if len(targets) else None] |= TARGET
    return tokens


def _noticing_lost_prompts(examples: Iterable[Example], report: Report) -> Iterator[Example]:
    """Two answers whose row has lost its prompt would pass for whole texts, if they began with one word."""
    explicit, implicit, first = False, 0, ""
    for example in examples:
        if isinstance(example, Preference) and example.implicit:
            implicit, first = implicit + 1, first or example.where
        explicit |= isinstance(example, Preference) and not example.implicit
        yield example
    for _ in range(implicit * explicit):
        report.findings.add(_SOME_WITHOUT_PROMPT, first)


class PreferenceEncoder(Encoder):
    """Each preference becomes three items, which are its prompt and its two sides, and then two sequences."""

    sides = 2

    def sequences(self, examples: Iterable[Example], report: Report) -> Iterator[tuple[Tokens, bool]]:
        encoded = self._tokenised(self._items(_noticing_lost_prompts(examples, report), report))
        for triple in zip(encoded, encoded, encoded, strict=True):
            for number, sequence in enumerate(self._sides(triple, report)):
                report.keep(sequence)
                yield sequence, number == 0

    def _sides(self, triple: tuple[tuple[Item, Tokens], ...], report: Report) -> list[Tokens]:
        (asked, _), *answered = triple
        place = asked.place
        prompt, *sides = (
            tokens if item.rendered.templated else self._opened(tokens, place) for item, tokens in triple
        )
        # Both sides start at one token, or their sums would not be probabilities given the same prompt.
        start = min(_shared(prompt, side) for side in sides)
        is_cut = any(item.cut for item, _ in answered) or max(map(len, sides)) > self._seq_len
        chosen, rejected = (to_last_target(_answering_from(start, side)[: self._seq_len]) for side in sides)
        if start >= self._seq_len or not (len(chosen) and len(rejected)):
            report.count("dropped_long" if is_cut else "dropped_empty", place.where)
            return []
        if np.array_equal(chosen, rejected):
            place.say(_CUT_ALIKE if is_cut and not np.array_equal(sides[0], sides[1]) else IDENTICAL)
            return []
        if start < len(prompt) and not (isinstance(asked.example, Preference) and asked.example.implicit):
            place.say(_MERGED)
        if is_cut:
            report.count("truncated", place.where)
        for (item, _), side in zip(answered, sides, strict=True):
            self._refuse_media(side, place)
            self._note_stops(item, side, report)
        return [chosen, rejected]

    def _texts_of(self, example: Example, place: Place, report: Report) -> Iterator[Item]:
        assert isinstance(example, Preference)
        report.has_answers = True
        chosen, rejected = (
            self._side(side, place, report, implicit=example.implicit)
            for side in (example.chosen, example.rejected)
        )
        if not (chosen and rejected):
            place.say(_REWRITTEN)
            return
        prompt, other = sorted(
            (item.rendered.text[: item.rendered.answers[0][0]] for item in (chosen, rejected)), key=len
        )
        if not (other.startswith(prompt) or chosen.cut or rejected.cut):
            place.say(_REWRITTEN)
            return
        # Without the answers' texts, which a batch of items would keep in memory.
        blank = Chat(example.where, example.kind, [], [], None)
        asked = replace(example, chosen=blank, rejected=blank)
        yield from (Item(asked, place, Rendered(prompt, [], chosen.rendered.templated)), chosen, rejected)

    def _side(self, side: Pair | Chat, place: Place, report: Report, *, implicit: bool) -> Item | None:
        """With all that ends its text. None if the chat template makes several texts of it."""
        if implicit:
            assert isinstance(side, Pair)
            place.say(_AS_WRITTEN)
            if side.kind not in report.kinds:
                report.kinds.append(side.kind)
            return self._clipped(side, place, self._texts.verbatim(side, place))
        item, *more = super()._texts_of(side, place, report)
        if more or item.cut:
            return None if more else item
        template, rendered = self._texts.template, item.rendered
        # TRL's loss also covers what a template writes after the token that ends the answer.
        end = template.after_closing if rendered.templated else template.eos
        *earlier, (start, _) = rendered.answers
        text = rendered.text + end
        return item._replace(rendered=rendered._replace(text=text, answers=[*earlier, (start, len(text))]))
