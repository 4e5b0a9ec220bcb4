"""Turns the rows of a data file into documents, pairs and chats."""

import ast
import json
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tidemill._finetune.data import rows
from tidemill._finetune.data.columns import Columns, fold
from tidemill._finetune.data.files import DataError, Text, open_source

Message = dict[str, Any]

_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the user said about the files. What is left out is detected."""

    format: str | None = None
    encoding: str | None = None
    columns: Columns = field(default_factory=Columns)


@dataclass(frozen=True)
class Document:
    """Text with loss on every token. A long one arrives as several blocks."""

    where: str
    kind: str
    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Pair:
    where: str
    kind: str
    system: str
    prompt: str
    context: str
    completion: str
    alpaca: bool


@dataclass(frozen=True)
class Chat:
    """`answers` are the indexes of the messages that carry loss."""

    where: str
    kind: str
    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None


@dataclass(frozen=True)
class Empty:
    """A row with no text or no answer. It is dropped and counted."""

    where: str


Example = Document | Pair | Chat | Empty


def _text(value: object, what: str, where: str) -> str:
    if value is None or value != value:  # pandas writes NaN for a missing text
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in value):
        return "".join(_text(part.get("text"), what, where) for part in value)
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            value.encode()
            return value
    except UnicodeError:
        raise DataError(where, f"{what} has broken Unicode, such as half of an emoji") from None
    raise DataError(where, f"{what} should be text, but is {str(value)[:60]}")


def _list(value: object, what: str, where: str) -> list[Any]:
    """A list, or a cell that holds one as JSON or as pandas prints it."""
    if isinstance(value, str) and value.strip():
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value.strip())
                break
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    if isinstance(value, list):
        return value
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return []
    raise DataError(where, f"{what} should be a list, but is {str(value)[:60]!r}")


def _message(value: object, number: int, where: str) -> Message:
    if not isinstance(value, dict):
        raise DataError(where, f"message {number} should have a role and content, but is {str(value)[:60]!r}")
    # Parquet gives every message the keys of all the others, as nulls.
    names = {fold(key) for key in value}
    message = {fold(key): item for key, item in value.items() if item is not None}
    spelled = message.pop("role", None) or message.pop("from", None)
    role = _ROLE_OF.get(fold(unicodedata.normalize("NFKC", str(spelled))))
    if role is None:
        raise DataError(where, f"message {number} has the role {spelled!r}; expected {', '.join(_ROLES)}")
    key = next((key for key in ("content", "value", "text") if key in message), None)
    if not names & {"content", "value", "text", "tool_calls"}:
        raise DataError(where, f"message {number} has no content")
    content = _text(message.pop(key) if key else None, f"message {number}", where)
    return message | {"role": role, "content": content}


def _messages(value: object, role: str, column: str, where: str) -> list[Message]:
    """A prompt or a completion: either a list of messages, or the text of one."""
    if isinstance(value, list):
        return [_message(item, number, where) for number, item in enumerate(value, 1)]
    return [{"role": role, "content": _text(value, repr(column), where)}]


def _example(row: dict[str, Any], columns: Columns, where: str) -> Example:
    def text(name: str | None) -> str:
        return _text(row[name], repr(name), where) if name else ""

    kind = ", ".join(map(fold, columns.names()))
    if columns.text:
        document = text(columns.text)
        return Document(where, kind, document) if document.strip() else Empty(where)

    system = text(columns.system)
    if columns.prompt and columns.completion:
        prompt, completion = row[columns.prompt], row[columns.completion]
        if not isinstance(prompt, list) and not isinstance(completion, list):
            parts = text(columns.prompt), text(columns.context), text(columns.completion)
            if not parts[2].strip() or not (parts[0] + parts[1]).strip():
                return Empty(where)
            return Pair(where, kind, system, *parts, alpaca=fold(columns.prompt) == "instruction")
        before = _messages(prompt, "user", columns.prompt, where)
        after = _messages(completion, "assistant", columns.completion, where)
    else:
        name = str(columns.messages)
        before, after = [], _messages(_list(row[name], repr(name), where), "user", name, where)

    if system.strip() and all(message["role"] != "system" for message in before + after):
        before.insert(0, {"role": "system", "content": system})
    said = (index for index, message in enumerate(before + after) if message["content"].strip())
    first_said = next(said, len(before + after))
    answers = [
        index
        for index, message in enumerate(after, len(before))
        # An answer needs something to answer. A weight of 0 is how a turn is left out.
        if index > first_said and message["role"] == "assistant" and message.get("weight") != 0
        if message["content"].strip() or message.get("tool_calls")
    ]
    tools = _list(row[columns.tools], repr(columns.tools), where) if columns.tools else None
    return Chat(where, kind, before + after, answers, tools or None) if answers else Empty(where)


def _documents(text: Text) -> Iterator[Document]:
    blocks = rows.text_blocks(text)
    block, starts = next(blocks, None), True
    while block is not None:
        following = next(blocks, None)
        yield Document(str(text.path), "plain text", block, starts=starts, ends=following is None)
        block, starts = following, False


def _from_rows(source: Iterator[rows.Row], named: Columns) -> Iterator[Example]:
    find = lru_cache(64)(named.find)
    for where, value in source:
        row = {named.text or "text": value} if isinstance(value, str) else value
        if row is None or row == {}:
            continue
        if not isinstance(row, dict):
            raise DataError(where, f"a row should be an object with named columns, but is {str(row)[:60]}")
        columns = find(tuple(row))
        if columns is None:
            raise DataError(where, named.why_not(row))
        yield _example(row, columns, where)


def read_examples(
    path: Path, reading: Reading, on_progress: Callable[[int], None] = lambda _: None
) -> Iterator[Example]:
    """Streams a file's examples, and raises if it has none. `on_progress` gets the bytes read so far."""
    found = False
    with open_source(path) as source:
        format = reading.format or rows.format_of(source, reading.encoding)
        named = reading.columns
        examples: Iterator[Example]
        if format == "parquet":
            examples = _from_rows(rows.parquet_rows(source, named), named)
        elif format == "text":
            if named.names():
                raise DataError(path, "it is read as plain text, which has no columns; give its --format")
            examples = _documents(Text(source, reading.encoding))
        else:
            read = rows.csv_rows if format == "csv" else rows.json_rows
            examples = _from_rows(read(Text(source, reading.encoding), named), named)
        for example in examples:
            found = found or not isinstance(example, Empty)
            on_progress(source.position())
            yield example
    if not found:
        raise DataError(path, "it is empty, or no row has text to learn from")


def check_start(path: Path, reading: Reading) -> None:
    """Reads up to the first usable example, so that most mistakes show before a model is fetched."""
    next(example for example in read_examples(path, reading) if not isinstance(example, Empty))
