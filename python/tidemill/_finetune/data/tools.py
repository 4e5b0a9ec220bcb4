"""Brings tool definitions and calls into the one shape that transformers documents for its templates."""

import json
from collections.abc import Collection
from typing import Any

from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.values import as_text, is_blank, parsed

Call = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_NOT_JSON = Finding("warning", "a tool call's arguments are not a JSON object, and are learnt as written")
_AS_COLUMNS = Finding(
    "note",
    "Parquet and Arrow give the arguments of all tool calls one order and type, and nulls are left out",
    "store the arguments as JSON text to keep them exactly",
)
_FOREIGN_NULLS = Finding("note", "null arguments that the tool does not have are left out")
_CALL_KEYS = {"type", "function", "name", "id", "call_id", "index", *_ARGUMENT_KEYS}


def _without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # How Arrow gives a map.
        value = dict(value)
    if isinstance(value, dict):
        return {
            key: _without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep
        }
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def _checked(value: Any, what: str, place: Place) -> Any:
    try:
        as_text(json.dumps(value, ensure_ascii=False), what, place.where)
    except TypeError as error:
        raise DataError(place.where, f"{what} is not JSON ({error}); store it as JSON text") from None
    return value


def definitions(value: object, what: str, place: Place) -> list[Any]:
    """Empty if `value` is anything but one definition or a list of them."""
    value = parsed(value)
    listed = list(map(parsed, value)) if isinstance(value, list) else [value]
    if not all(tool and isinstance(tool, dict) for tool in listed):
        return []
    found = []
    for tool in listed:
        # A schema has nulls of its own only under these two, and `datasets` writes JSONL with Arrow's.
        tool = _without_nulls(tool, () if place.sparse else ("default", "const"))
        function = parsed(tool.get("function", tool))
        if isinstance(function, dict) and "name" in function and tool.get("type", "function") == "function":
            function = {
                "parameters" if key == "input_schema" else key: parsed(item) if key == "parameters" else item
                for key, item in function.items()
                if key != "type"
            }
            # Storage may have sorted the keys, and templates print them in order.
            first = {key: function[key] for key in ("name", "description", "parameters") if key in function}
            tool = {"type": "function", "function": first | function}
        found.append(_checked(tool, what, place))
    return found


def _arguments(function: dict[str, Any], place: Place) -> Any:
    given: Any = next((function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))), {})
    if place.sparse and given and not isinstance(given, str):
        place.say(_AS_COLUMNS)
        given = _without_nulls(given)
    # Converting a data set sometimes encodes the text a second time.
    value = parsed(given)
    if isinstance(value, str) and value.startswith('"{'):
        unquoted = parsed(f"[{value}]")
        value = parsed(unquoted[0]) if isinstance(unquoted, list) else value
    if isinstance(value, dict) or value is None:
        return value or {}
    place.say(_NOT_JSON)
    return given


def calls(value: object, what: str, place: Place) -> list[Call]:
    found = []
    value = parsed(value)
    for call in map(parsed, value if isinstance(value, list) else [] if is_blank(value) else [value]):
        function = parsed(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DataError(
                place.where, f"a tool call in {what} should be JSON with a name, but is {str(call)[:60]}"
            )
        fields = {key: item for key, item in (*call.items(), *function.items()) if not is_blank(item)}
        if strange := fields.keys() - _CALL_KEYS:
            place.say(
                Finding("warning", f"the key {min(map(str, strange))[:40]!r} of a tool call is not used")
            )
        function = {"name": function["name"], "arguments": _arguments(fields, place)}
        identity = call.get("id") or call.get("call_id")
        found.append({"type": "function", "function": function} | ({"id": str(identity)} if identity else {}))
    return list(_checked(found, what, place))


def drop_foreign_nulls(messages: list[dict[str, Any]], defined: list[Any], place: Place) -> None:
    """`datasets` writes JSONL in which each call has the arguments of all the others, as nulls."""
    known = {}
    for function in (tool.get("function") for tool in defined):
        if isinstance(function, dict) and isinstance(schema := function.get("parameters"), dict):
            known[str(function.get("name"))] = list(schema.get("properties") or ())
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if isinstance(given := function["arguments"], dict) and function["name"] in known:
            own = known[function["name"]]
            function["arguments"] = {
                key: item for key, item in given.items() if item is not None or key in own
            }
            if len(function["arguments"]) < len(given):
                place.say(_FOREIGN_NULLS)


def name_results(messages: list[dict[str, Any]]) -> None:
    """Gives each result its function's name, which only some spellings carry."""
    waiting: list[Call] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls", ()))
        elif waiting:
            same = (call for call in waiting if call.get("id") == message.get("tool_call_id"))
            waiting.remove(call := next(same, waiting[0]))
            message.setdefault("name", call["function"]["name"])
