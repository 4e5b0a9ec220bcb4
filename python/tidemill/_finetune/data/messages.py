"""Brings the turns of a chat into one shape: `role`, `content`, and maybe `reasoning` and `tool_calls`."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from tidemill._finetune.data import tools
from tidemill._finetune.data.columns import MARKS, MASKS, fold
from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.media import refuse_media
from tidemill._finetune.data.values import as_mark, as_text, is_blank, is_parts, parsed, part_text

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_KEYS = ("content", "value", "text")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": (
        "tool",
        "function",
        "observation",
        "ipython",
        "tool_response",
        "function_response",
        "environment",
    ),
    # Such a turn's content is the assistant's call.
    "function_call": ("function_call", "tool_call"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_PARTIAL_WEIGHT = Finding("warning", "a weight other than 0 or 1 counts as 1")
_FINE_MARK = Finding("warning", "a list that marks parts of a turn for training is not followed")
_PART_MARK = Finding(
    "warning", "a turn has a part that is marked as not for training, so all of it carries no loss"
)
_ONLY_ANSWERS = Finding("warning", "a turn is marked for training, but only the assistant's turns carry loss")


class Turn(NamedTuple):
    message: Message
    trained: bool = True


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any(
        fold(key) in ("role", "from") and fold(item) in _ROLE_OF for key, item in value.items()
    )


def training_mark(fields: Mapping[str, object], place: Place) -> bool | None:
    """Whether a turn or a row, with folded keys, is marked for training. None if it has no mark."""
    marks = {key: mark for key in MARKS if key in fields and (mark := as_mark(fields[key])) is not None}
    if any(mark not in (0, 1) for key, mark in marks.items() if key != "loss"):
        place.say(_PARTIAL_WEIGHT)
    if any(isinstance(fields.get(key), list | dict) and fields[key] for key in MARKS):
        place.say(_FINE_MARK)
    return all(bool(mark) != (key in MASKS) for key, mark in marks.items()) if marks else None


def _unpack(parts: list[dict[str, Any]], message: Message, what: str, place: Place) -> list[Turn]:
    """Moves typed parts into the message. Results of tools that are among them become turns of their own."""
    results = []
    for part in parts:
        kind = part["type"]
        inner = next((part[key] for key in (kind, *_CONTENT_KEYS) if part.get(key) is not None), None)
        if kind in ("reasoning", "thinking"):
            message["reasoning"] = message.get("reasoning", "") + as_text(inner, what, place.where)
        elif kind in ("tool_call", "tool_use"):
            message.setdefault("tool_calls", []).extend(tools.calls(inner or part, what, place))
        elif kind == "tool_result":
            identity = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            results.append(Turn({"role": "tool", "content": _result(inner, what, place)} | identity))
        else:
            message["content"] += part_text(part, what, place.where)
        if part.get("text") is None:
            place.corrected()
    return results


def _result(value: object, what: str, place: Place) -> str:
    if isinstance(value, dict | list) and not is_parts(value):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, what, place.where)


def _read(value: object, what: str, place: Place) -> tuple[str, list[Turn]]:
    value = parsed(value)
    if not isinstance(value, dict):
        raise DataError(place.where, f"{what} should have a role and content, but is {str(value)[:60]!r}")
    # Parquet gives every message the keys of all the others, as nulls.
    fields = {fold(key): item for key, item in value.items() if item is not None}
    spelled = fields.pop("role", None) or fields.pop("from", None)
    role = _ROLE_OF.get(fold(unicodedata.normalize("NFKC", str(spelled))))
    if role is None:
        raise DataError(place.where, f"{what} has the role {spelled!r}; expected {', '.join(_ROLES)}")
    if not set(map(fold, value)) & {*_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS}:
        raise DataError(place.where, f"{what} has no content")
    content = next((fields.pop(key) for key in _CONTENT_KEYS if key in fields), None)
    if fields.keys() - {"weight"} or isinstance(fields.get("weight"), str):
        place.corrected()

    message: Message = {"role": "assistant" if role == "function_call" else role, "content": ""}
    for key in REASONING_KEYS:
        if not is_blank(fields.get(key)) and message.get("reasoning", fields[key]) == fields[key]:
            message["reasoning"] = as_text(fields.pop(key), f"the {key} of {what}", place.where)
    results = []
    if role == "function_call":
        text = as_text(content, what, place.where) if is_parts(content) else content
        # LLaMA-Factory keeps the thought before the call's JSON.
        if isinstance(text, str) and "</think>" in text and isinstance(parsed(text), str):
            thought, _, text = text.partition("</think>")
            message["reasoning"] = thought.strip().removeprefix("<think>").strip()
        if "name" in fields and not (isinstance(inner := parsed(text), dict) and "name" in inner):
            text = {"name": fields.pop("name"), "arguments": text}
        message["tool_calls"] = tools.calls(text, what, place)
    elif role == "tool":
        message["content"] = _result(content, what, place)
    elif content and is_parts(content):
        results = _unpack(content, message, what, place)
        unwanted = [training_mark(part, place) is False for part in content]
        if any(unwanted):
            fields["train"] = False
            place.corrected()
        if any(unwanted) and not all(unwanted):
            place.say(_PART_MARK)
    else:
        message["content"] = as_text(content, what, place.where)
    for key in _CALL_KEYS:
        if made := tools.calls(fields.pop(key, None), what, place):
            message["tool_calls"] = message.get("tool_calls", []) + made

    refuse_media(fields, "message key", place)
    mark = training_mark(fields, place)
    if mark and message["role"] != "assistant":
        place.say(_ONLY_ANSWERS)
    # A template may know the other keys, such as `name`.
    rest = {key: item for key, item in fields.items() if key not in (*MARKS, *message) and not is_blank(item)}
    own = [Turn(message | rest, mark is not False)] if message["content"] or not results else []
    return role, results + own


def read_turns(values: list[Any], place: Place) -> list[Turn]:
    turns: list[Turn] = []
    for number, value in enumerate(values, 1):
        role, read = _read(value, f"message {number}", place)
        last = turns[-1] if turns else None
        # In the older spelling, what the assistant says and each call that it makes are turns in a row.
        if role == "function_call" and last and last.message["role"] == "assistant":
            call = read[0]
            if last.trained == call.trained and call.message.keys() == {"role", "content", "tool_calls"}:
                last.message.setdefault("tool_calls", []).extend(call.message["tool_calls"])
                continue
        turns += read
    return turns
