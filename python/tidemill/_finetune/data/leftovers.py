"""The columns that are no part of a row's example: marks that leave the row out, and whatever is not used."""

from typing import Any

from tidemill._finetune.data.columns import MEANINGFUL, REJECTED, VERDICTS, fold
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.messages import training_mark
from tidemill._finetune.data.values import as_mark, holds_text, is_blank, texts_in

_ROLES = {"system", "user", "assistant", "tool"}
_EMPTY_CELLS = ("[]", "{}", "null")
_NOT_FOR_TRAINING = Finding(
    "warning",
    "rows that are marked as not for training are left out",
    "rename the column if it means something else",
)
_LABEL_0 = Finding(
    "warning", "rows with the label 0 are trained on like any other", "write false to leave a row out"
)


def is_preference(columns: dict[str, Any]) -> bool:
    return any(
        fold(name) in REJECTED and not is_blank(value) and as_mark(value) is None
        for name, value in columns.items()
    )


def is_wanted(columns: dict[str, Any], place: Place, *, answered: bool) -> bool:
    fields = {fold(name): value for name, value in columns.items()}
    wanted = training_mark(fields, place) is not False
    # On a text, or as a number, a label is a class and no verdict.
    for name in VERDICTS if answered else ():
        if (mark := as_mark(fields.get(name), words=("true", "false", "0"))) is False or (
            name != "label" and mark == 0
        ):
            wanted = False
        elif mark == 0:
            place.say(_LABEL_0)
    if not wanted:
        place.say(_NOT_FOR_TRAINING)
        place.corrected()
    return wanted


def report_unused(columns: dict[str, Any], used: object, place: Place) -> None:
    """Says which columns are left out. One that only repeats the texts in `used` is not worth a word."""
    for name, value in columns.items():
        if is_blank(value) or value is False or value in _EMPTY_CELLS:
            continue
        if not (fold(name) in MEANINGFUL or holds_text(value)):
            continue
        known = {text.strip() for text in texts_in(used)} - {""}
        texts = {text.strip() for text in texts_in(value)}
        repeats = texts and all(any(text in each for each in known) for text in texts - known)
        # A data set often keeps a copy of the whole example, as some template wrote it out.
        copies = (
            fold(name) == "text"
            and isinstance(value, str)
            and sum(each in value for each in known - _ROLES) > 1
        )
        if not (repeats or copies):
            cure = "pass --tokens-column input_ids to train on it instead" * (fold(name) == "input_ids")
            place.say(Finding("warning", f"the column {name[:40]!r} is not used", cure))
