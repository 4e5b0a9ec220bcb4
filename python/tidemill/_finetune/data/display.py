"""Shows examples as the model sees them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tidemill._cli.units import plural
from tidemill._finetune.data.encode import TARGET, Tokens

OPENING, CLOSING = "⟦", "⟧"
SIDES = ("chosen", "rejected")
LEGEND = f"{OPENING}this{CLOSING} carries loss"


def spans(tokens: Tokens, tokenizer: Any) -> Iterator[dict[str, Any]]:
    """The runs of tokens with and without loss. How a token reads can depend on the one before it."""
    ids, end, before = (tokens & ~TARGET).tolist(), 0, ""
    for loss, run in itertools.groupby(tokens >= TARGET):
        start, end = end, end + len(list(run))
        text = tokenizer.decode(ids[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        own = text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[start:end])
        yield {"text": own, "loss": bool(loss), "tokens": end - start}
        before = text


def _shortened(text: str, most: int | None) -> str:
    if most is None or len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} more characters … {text[-half:]}"


def lines(tokens: Tokens, tokenizer: Any, *, most_characters: int | None = None) -> list[str]:
    """Behind a bar, so that no line of the data passes for one of tidemill's."""
    found = list(spans(tokens, tokenizer))
    most = most_characters and max(most_characters // len(found), 80)
    texts = ((_shortened(span["text"], most), span["loss"]) for span in found)
    marked = "".join(f"{OPENING}{text}{CLOSING}" if loss else text for text, loss in texts)
    return [f"  | {line}" for line in marked.split("\n")]


def example_lines(
    sequences: Sequence[Tokens], tokenizer: Any, *, most_characters: int | None = None
) -> list[str]:
    """Each side of a pair gets a title."""
    found = []
    for side, tokens in zip(SIDES, sequences, strict=False):
        found += [f"  {side}, {plural(len(tokens), 'token')}:"] * (len(sequences) > 1)
        found += lines(tokens, tokenizer, most_characters=most_characters)
    return found


def example_spans(sequences: Sequence[Tokens], tokenizer: Any) -> dict[str, list[dict[str, Any]]]:
    names = SIDES if len(sequences) > 1 else ["spans"]
    return {name: list(spans(tokens, tokenizer)) for name, tokens in zip(names, sequences, strict=True)}
