"""A run's tokenizer and data, and the micro-batches of each step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from tidemill import Error
from tidemill._cli.terminal import note, warn
from tidemill._cli.units import plural
from tidemill._finetune.data import batches
from tidemill._finetune.data.corpus import Corpus, load_corpus
from tidemill._finetune.data.encode import Encoder
from tidemill._finetune.data.render import PLAIN_TEMPLATE
from tidemill._finetune.options import Options


def read_tokenizer(name: str, shown: object) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each tokenizer back end raises its own kinds.
        raise Error(f"cannot load the tokenizer of {shown}: {error}") from None
    # Without any tokenizer file, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise Error(f"{shown} has no tokenizer; copy its tokenizer files beside the weights")
    return tokenizer


def load_tokenizer(options: Options, name: str) -> Any:
    tokenizer = read_tokenizer(name, options.model)
    if template := options.read_chat_template():
        tokenizer.chat_template = template
    return tokenizer


def _report(title: str, corpus: Corpus, seq_len: int) -> None:
    report = corpus.report
    note(
        f"{title}: {plural(len(corpus), 'example')} of {plural(report.tokens, 'token')}, "
        f"{report.target_tokens:,} with loss (read as {'; '.join(report.kinds)})"
    )
    for name, fate in (
        ("truncated", f"truncated to --seq-len {seq_len}"),
        ("dropped_long", f"dropped because the prompt fills --seq-len {seq_len}"),
        ("dropped_empty", "dropped for having no text or no answer"),
    ):
        if count := getattr(report, name):
            warn(f"{plural(count, 'example')} {fate}, the first at {report.first[name]}")


class Inputs:
    def __init__(
        self, options: Options, tokenizer: Any, *, seq_len: int, rows: int, pack: bool, cache: Path
    ) -> None:
        self._layout: dict[str, Any] = {"rows": rows, "width": seq_len, "pack": pack}
        self._batch_size = options.batch_size
        encoder = Encoder(tokenizer, seq_len=seq_len, use_template=options.chat_template != "none")

        self.corpus = self._held_corpus = load_corpus(options.data, options.reading, encoder, cache)
        _report("data", self.corpus, seq_len)
        training, self._held = batches.hold_out(len(self.corpus), options.eval_fraction)
        if options.eval_data:
            self._held_corpus = load_corpus(options.eval_data, options.reading, encoder, cache)
            self._held = np.arange(len(self._held_corpus))
            _report("held out", self._held_corpus, seq_len)
        elif not len(training):
            raise Error(f"--eval-fraction leaves none of {plural(len(self.corpus), 'example')} to train on")
        self.order = batches.Order(training, batch_size=options.batch_size, seed=options.seed)
        self.training_examples = len(training)
        self.held_out = len(self._held)
        self.corpora = (self.corpus, self._held_corpus)
        self.step_examples = min(options.batch_size, max(len(training), self.held_out))
        # What the exported model needs: the template if it is not the model's own, and what ends an answer.
        self.chat_template = options.read_chat_template()
        self.stop_tokens: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        if self.corpus.report.plain_template:
            note("note: chats get a plain `User:` and `Assistant:` template, and so does the exported model")
            tokenizer.chat_template = self.chat_template = PLAIN_TEMPLATE

    def check_vocabulary(self, size: int) -> None:
        largest = max(corpus.report.largest_token for corpus in self.corpora)
        if largest >= size:
            raise Error(f"the tokenizer gives token {largest}, but the model has only {size} embeddings")

    def counts(self) -> dict[str, int]:
        names = ("rows", "tokens", "target_tokens", "truncated", "dropped_long", "dropped_empty")
        counts = {"examples": len(self.corpus), "held_out": self.held_out}
        return counts | {name: getattr(self.corpus.report, name) for name in names}

    def step(self, step: int) -> tuple[list[batches.MicroBatch], int]:
        """Also the count of tokens, since the Engine cannot tell a packed row's padding from an example."""
        sequences = [self.corpus[index] for index in self.order.batch(step)]
        return batches.micro_batches(sequences, **self._layout), sum(map(len, sequences))

    def evaluation(self) -> Iterator[list[batches.MicroBatch]]:
        """In groups no larger than a step, which is what memory was planned for."""
        for start in range(0, self.held_out, self._batch_size):
            sequences = [self._held_corpus[index] for index in self._held[start : start + self._batch_size]]
            yield batches.micro_batches(sequences, **self._layout)
