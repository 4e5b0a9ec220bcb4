"""A run's tokenizer and its tokenised data, and all that there is to say about them."""

from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PreTrainedConfig

from tidemill import Error
from tidemill._cli.terminal import note, warn
from tidemill._cli.units import plural
from tidemill._engine.hf.families import media_tokens
from tidemill._finetune.data import order
from tidemill._finetune.data.builtin import builtin_template
from tidemill._finetune.data.corpus import Corpus, load_corpus
from tidemill._finetune.data.encode import Encoder
from tidemill._finetune.data.preference_encode import PreferenceEncoder
from tidemill._finetune.data.processor import processor_template
from tidemill._finetune.data.sources import find_all
from tidemill._finetune.options import Options


def read_tokenizer(name: str, shown: object) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each tokenizer back end raises its own kinds.
        raise Error(f"cannot load the tokenizer of {shown}: {error}") from None
    # Without any tokenizer file, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise Error(f"{shown} has no tokenizer; copy its tokenizer files beside the weights")
    tokenizer.chat_template = tokenizer.chat_template or processor_template(name)
    return tokenizer


def describe(corpus: Corpus) -> str:
    report = corpus.report
    return (
        f"{plural(len(corpus), corpus.unit)} of {plural(report.tokens, 'token')}, {report.target_tokens:,} "
        f"with loss, from {plural(report.rows, 'row')} (read as {'; '.join(report.kinds)})"
    )


class Dataset:
    """`chat_template` is the one that the flag gives, if any. `held` is the corpus of `--eval-data`."""

    def __init__(
        self, options: Options, tokenizer: Any, config: PreTrainedConfig, *, seq_len: int, cache: Path
    ) -> None:
        self._options, self._seq_len = options, seq_len
        self.chat_template = (
            builtin_template(tokenizer) if options.uses_builtin else options.read_chat_template()
        )
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        encoder = (PreferenceEncoder if options.sides > 1 else Encoder)(
            tokenizer,
            seq_len=seq_len,
            use_template=options.chat_template != "none",
            media_tokens=media_tokens(config),
        )
        sources, held = find_all(options.data, options.eval_data)
        self.corpus = load_corpus(sources, options.reading, encoder, cache)
        self.held = load_corpus(held, options.reading, encoder, cache) if held else None
        self.corpora = {"data": self.corpus} | ({"held out": self.held} if self.held else {})

    def report(self) -> None:
        """Says all but the errors."""
        for title, corpus in self.corpora.items():
            note(f"{title}: {describe(corpus)}")
            for name, fate in (
                ("truncated", f"truncated to --seq-len {self._seq_len}"),
                ("dropped_long", f"dropped because the prompt fills --seq-len {self._seq_len}"),
                ("dropped_empty", "dropped for having no text or no answer"),
            ):
                if count := getattr(corpus.report, name):
                    warn(f"{plural(count, corpus.unit)} {fate}, the first at {corpus.report.first[name]}")
            for line in corpus.report.findings.lines("note"):
                note(f"note: {line}")
            for line in corpus.report.findings.lines("warning"):
                warn(line)
        if self.corpus.report.plain_template:
            note("note: chats get a plain `User:` and `Assistant:` template, and so does the exported model")

    def refuse_errors(self, *, already_trained_on: bool = False) -> None:
        """A run that is under way may go on with the data that it has."""
        errors = [line for corpus in self.corpora.values() for line in corpus.report.findings.lines("error")]
        for line in errors if already_trained_on else errors[1:]:
            warn(line + ", with --accept-changes" * already_trained_on)
        if errors and not already_trained_on:
            raise Error(errors[0])

    def check_vocabulary(self, size: int, cure: str = "") -> None:
        largest = max(corpus.report.largest_token for corpus in self.corpora.values())
        if largest >= size:
            raise Error(f"the data has token {largest}, but the model has only {size} embeddings{cure}")

    def split(self, *, by_row: bool = True) -> tuple[list[order.Part], order.Indexes]:
        """What to train on, and the held-out examples: those of `held`, or else of `corpus`."""
        options, corpus = self._options, self.corpus
        rows = int(np.count_nonzero(corpus.starts_row))
        # A single text is like a plain text file, and its examples share no tokens.
        by_row = by_row and (rows > 1 or corpus.report.has_answers)
        training, held = order.hold_out(corpus.starts_row | (not by_row), options.eval_fraction)
        if not len(training):
            count = plural(rows, "row") if by_row else plural(len(corpus), "example")
            raise Error(f"--eval-fraction leaves none of {count} to train on")
        parts = [order.Part(training, len(training))]
        if options.data_weight:
            sources = np.split(training, np.searchsorted(training, corpus.source_ends[:-1]))
            for name, indexes in zip(options.data, sources, strict=True):
                if not len(indexes):
                    raise Error(f"--data {name} has a weight, but no example is left of it to train on")
            parts = order.mix(sources, options.data_weight)
        return parts, np.arange(len(self.held)) if self.held else held

    def report_mix(self, parts: list[order.Part]) -> None:
        total = sum(part.quota for part in parts)
        for name, part in zip(self._options.data, parts, strict=True) if self._options.data_weight else ():
            note(
                f"{name}: {part.quota / total:.1%} of each epoch, which is "
                f"{part.quota / len(part.indexes):.3g} passes over its {plural(len(part.indexes), 'example')}"
            )

    def counts(self, held_out: int) -> dict[str, int]:
        names = ("rows", "tokens", "target_tokens", "truncated", "dropped_long", "dropped_empty")
        counts = {"examples": len(self.corpus), "held_out": held_out}
        return counts | {name: getattr(self.corpus.report, name) for name in names}
