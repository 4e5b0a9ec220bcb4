"""What the tests of reading and tokenising share."""

import itertools

from tidemill._finetune.data.encode import TARGET


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def shown(corpus, tokenizer):
    """Each sequence as text, with brackets around what carries loss."""
    return [
        "".join(
            ("[{}]" if target else "{}").format(tokenizer.decode([int(token & ~TARGET) for token in run]))
            for target, run in itertools.groupby(corpus[index], lambda token: token >= TARGET)
        )
        for index in range(len(corpus))
    ]


def said(corpus, level="warning"):
    return corpus.report.findings.lines(level)
