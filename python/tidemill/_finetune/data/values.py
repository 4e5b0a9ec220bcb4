"""Reads one cell of a row as text, a list or a mark, however its file format had to spell it."""

import ast
import json
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from tidemill._finetune.data import media
from tidemill._finetune.data.files import DataError

_PART_KEYS = ("text", "value", "content")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MARK_WORDS = {"true": True, "false": False, "yes": True, "no": False, "0": 0, "0.0": 0, "1": 1, "1.0": 1}
_SUBSTANTIAL_CHARACTERS = 30
_SUBSTANTIAL_BYTES = 40
# Python's parser takes about a kilobyte for each item.
_MOST_LITERAL_ITEMS = 200_000


def is_blank(value: object) -> bool:
    """pandas writes NaN for a missing value."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})


def is_parts(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") and not part.get("role") for part in value
    )


def _require_no_media(part: object, what: str, where: str) -> None:
    if isinstance(part, dict) and (keys := media.media_keys(part)):
        raise DataError(where, media.refusal(f"{keys[0][:40]!r} in {what}"))


def part_text(part: dict[str, Any], what: str, where: str) -> str:
    if part["type"] not in _TEXT_PARTS:
        raise DataError(where, f"{what} has a part of type {part['type']!r}, and train learns only text")
    _require_no_media(part, what, where)
    if not part.keys() & _PART_KEYS:
        raise DataError(where, f"{what} has a text part with the keys {', '.join(part)}; expected text")
    return as_text(next((part[key] for key in _PART_KEYS if part.get(key) is not None), None), what, where)


def as_text(value: Any, what: str, where: str) -> str:
    try:
        if isinstance(value, str):
            value.encode()
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        raise DataError(where, f"{what} has broken Unicode, such as half of an emoji") from None
    if value is None or value != value:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if is_parts(value):
        return "".join(part_text(part, what, where) for part in value)
    for part in value if isinstance(value, list) else [value]:  # Some layouts give parts no type.
        _require_no_media(part, what, where)
    raise DataError(where, f"{what} should be text, but is {str(value)[:60]}")


def _literal(text: str) -> Any:
    if text.count(",") > _MOST_LITERAL_ITEMS:
        raise ValueError("too many items")
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def parsed(value: object) -> Any:
    """What a text holds as JSON, or as pandas prints it. Anything else comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "null")):
        for parse in (json.loads, _literal):
            try:
                return parse(value.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return value


def as_list(value: object, what: str, where: str) -> list[Any]:
    value = parsed(value)
    if isinstance(value, list):
        return value
    if is_blank(value):
        return []
    raise DataError(where, f"{what} should be a list, but is {str(value)[:60]!r}")


def as_mark(value: object, words: Collection[str] = _MARK_WORDS) -> float | None:
    """A truth value or a number, and None for anything else."""
    if isinstance(value, str):
        value = _MARK_WORDS[word] if (word := value[:20].strip().lower()) in words else None
    return value if isinstance(value, int | float) and value == value else None


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def holds_text(value: object) -> bool:
    """About a sentence or more, unlike a tag, a date, a digest or a URL. A list's items count together."""
    if isinstance(value, dict):
        return any(map(holds_text, value.values()))
    if isinstance(value, list | tuple):
        own = " ".join(item for item in value if isinstance(item, str))
        return holds_text(own) or any(holds_text(item) for item in value if not isinstance(item, str))
    if not isinstance(text := value, str):
        return False
    if text.isascii():
        return len(text) >= _SUBSTANTIAL_CHARACTERS and len(text.split(None, 3)) > 3
    return len(text.encode(errors="replace")) >= _SUBSTANTIAL_BYTES
