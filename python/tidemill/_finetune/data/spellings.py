"""Templates disagree on how a chat is spelled. This finds the spelling of which one loses the least."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tidemill._finetune.data.examples import Chat
from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.messages import REASONING_KEYS, Message
from tidemill._finetune.data.pieces import CURE, Marked, is_verbatim
from tidemill._finetune.data.render import END_OF_THOUGHT, Rendered, render_chat
from tidemill._finetune.data.template import Refusal, Template

Change = Callable[[Chat], Chat]
Spelling = tuple[Change, ...]

_FOLDED = Finding(
    "warning",
    "the chat template does not take the system text, so that opens the user's next turn",
    "write prompts to the trained model in the same way",
)


def _each(change: Callable[[Message], Message]) -> Change:
    return lambda chat: replace(chat, messages=[change(message) for message in chat.messages])


@_each
def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _system_in_user(chat: Chat) -> Chat:
    messages: list[Message] = []
    answers, waiting, learnt = [], [], set(chat.answers)
    for index, message in enumerate(chat.messages):
        if message["role"] in ("system", "developer"):
            waiting += [message["content"]] if message["content"].strip() else []
            continue
        if waiting and message["role"] == "user":
            message = message | {"content": "\n\n".join([*waiting, message["content"]])}
        elif waiting:
            messages.append({"role": "user", "content": "\n\n".join(waiting)})
        answers += [len(messages)] * (index in learnt)
        messages.append(message)
        waiting = []
    return replace(chat, messages=messages, answers=answers)


@_each
def _reasoning_in_content(message: Message) -> Message:
    if "reasoning" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning"}
    return rest | {"content": f"<think>\n{message['reasoning']}\n{END_OF_THOUGHT}\n\n{message['content']}"}


def _keep_thoughts(chat: Chat) -> Chat:
    """Changes how the chat is rendered, and not the chat."""
    return chat


@_each
def _arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        return function | {
            "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        }

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _short_ids(chat: Chat) -> Chat:
    """Mistral's templates insist on nine letters or digits."""
    numbers = itertools.count()
    messages, waiting = [], []
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{next(numbers):05}") for call in calls]
            message = message | {
                "tool_calls": [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            }
        elif message["role"] == "tool" and waiting:
            waiting.remove(
                ids := next((ids for ids in waiting if ids[0] == message.get("tool_call_id")), waiting[0])
            )
            message = message | {"tool_call_id": ids[1]}
        messages.append(message)
    return replace(chat, messages=messages)


@_each
def _no_content_as_null(message: Message) -> Message:
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


@_each
def _reasoning_under_every_key(message: Message) -> Message:
    return (
        dict.fromkeys(REASONING_KEYS, message["reasoning"]) | message if "reasoning" in message else message
    )


def _changes(chat: Chat, template: Template) -> list[Change]:
    """Those that could matter to this chat, in the order in which they are applied."""
    roles = {message["role"] for message in chat.messages}
    keys = {key for message in chat.messages for key in message}
    thinks = "reasoning" in keys or any(END_OF_THOUGHT in message["content"] for message in chat.messages)
    candidates: dict[Change, object] = {
        _developer_as_system: "developer" in roles,
        _system_in_user: roles & {"system", "developer"},
        _reasoning_in_content: "reasoning" in keys and template.mentions("think>"),
        _keep_thoughts: thinks and template.mentions(END_OF_THOUGHT),
        _arguments_as_text: "tool_calls" in keys,
        _short_ids: "tool_calls" in keys,
        _no_content_as_null: "tool_calls" in keys,
    }
    return [change for change, applies in candidates.items() if applies]


def _features(chat: Chat) -> object:
    """Chats that are alike in this are taken to need the same spelling, until one does not do with it."""
    learnt = set(chat.answers)
    return bool(chat.tools), frozenset(
        (
            message["role"],
            index == 0,
            index in learnt,
            bool(message["content"]),
            END_OF_THOUGHT in message["content"],
            "reasoning" in message,
            "tool_calls" in message,
        )
        for index, message in enumerate(chat.messages)
    )


class _Trial(NamedTuple):
    spelling: Spelling
    losses: frozenset[Finding]

    def cost(self) -> tuple[int, int]:
        return sum(loss.level == "error" for loss in self.losses), len(self.losses)


class Speller:
    """Renders chats, and says at their place what the template leaves out."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._known: dict[object, _Trial] = {}

    def render(self, chat: Chat, place: Place) -> list[Rendered]:
        try:
            trial, texts = self._choose(chat)
        except Refusal as refusal:
            raise DataError(chat.where, f"the chat template refuses this row: {refusal}; {CURE}") from None
        for loss in sorted(trial.losses):
            place.say(loss)
        if _system_in_user in trial.spelling:
            place.say(_FOLDED)
        if trial.spelling:
            place.corrected()
        return texts

    def _render(self, chat: Chat, spelling: Spelling) -> list[Rendered]:
        for change in (*spelling, _reasoning_under_every_key):
            chat = change(chat)
        return render_chat(chat, self._template, keep_thoughts=_keep_thoughts in spelling)

    def _choose(self, chat: Chat) -> tuple[_Trial, list[Rendered]]:
        features = _features(chat)
        if known := self._known.get(features):
            try:
                texts = self._render(chat, known.spelling)
                if not (known.spelling or known.losses) and is_verbatim(chat, texts):
                    return known, texts
                trial = self._try(Marked(chat), known.spelling)
                if trial.losses <= known.losses:
                    return trial, texts
            except Refusal:
                pass
        trial = min(self._trials(chat), key=_Trial.cost)
        if not known or known.spelling == trial.spelling:
            self._known[features] = _Trial(trial.spelling, trial.losses | (known or trial).losses)
        return trial, self._render(chat, trial.spelling)

    def _try(self, marked: Marked, spelling: Spelling) -> _Trial:
        return _Trial(spelling, marked.losses(self._render(marked.chat, spelling)))

    def _trials(self, chat: Chat) -> Iterator[_Trial]:
        """The fewest changes first, until nothing is lost. Raises if the template refuses them all."""
        marked, changes = Marked(chat), _changes(chat, self._template)
        refusals = []
        for count in range(len(changes) + 1):
            for spelling in itertools.combinations(changes, count):
                try:
                    trial = self._try(marked, spelling)
                except Refusal as refusal:
                    refusals.append(refusal)
                    continue
                yield trial
                if not trial.losses:
                    return
        if len(refusals) == 2 ** len(changes):
            raise refusals[0]
