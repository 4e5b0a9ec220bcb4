"""What `tidemill preview` prints. It reads the model's config and tokenizer, and none of its weights."""

import os
import tempfile
from pathlib import Path

import numpy as np

from tidemill._cli.terminal import print_json, print_table, say
from tidemill._cli.units import plural
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.source import resolve
from tidemill._finetune import objectives
from tidemill._finetune.data import display
from tidemill._finetune.dataset import read_tokenizer
from tidemill._finetune.options import Options
from tidemill._finetune.planning import choose_seq_len


def preview(options: Options, *, examples: int, as_json: bool) -> None:
    """Raises what `train` would of this data, once the examples are shown."""
    name = os.path.expanduser(options.model)
    config = resolve(name, weights=False).config
    tokenizer = read_tokenizer(name, options.model)
    objective = objectives.choose(options, config, tokenizer)
    seq_len = choose_seq_len(objective.options.seq_len, config.get_text_config())
    with tempfile.TemporaryDirectory() as scratch:
        data = objective.load_data(seq_len=seq_len, cache=options.cache_dir or Path(scratch))
        parts, held = data.split()
        corpus = data.corpus
        chosen = (
            np.unique(np.linspace(0, len(corpus) - 1, min(examples, len(corpus))).round())
            .astype(int)
            .tolist()
        )
        counts = data.counts(len(held)) | {"longest": corpus.longest() // corpus.sides}
        stops = tokenizer.convert_ids_to_tokens(corpus.report.stop_tokens)
        if as_json:
            shown = [
                {"example": i + 1, **display.example_spans(corpus.sequences(i), tokenizer)} for i in chosen
            ]
            findings = [
                entry for each in data.corpora.values() for entry in each.report.findings.entries.values()
            ]
            print_json({"examples": shown, "data": counts, "stop_tokens": stops, "findings": findings})
        else:
            for index in chosen:
                title = f"Example {index + 1:,} of {len(corpus):,}, {plural(len(corpus[index]), 'token')}"
                say(
                    f"{title}; {display.LEGEND}:",
                    *display.example_lines(corpus.sequences(index), tokenizer),
                    "",
                )
            rows = [(name.replace("_", " "), f"{count:,}") for name, count in counts.items()]
            print_table([*rows, ("stops at", " ".join(map(str, stops)) or "nothing")], align="<>")
        data.report()
        data.report_mix(parts)
        data.check_vocabulary(vocabulary.rows_needed(config, tokenizer))
        data.refuse_errors()
