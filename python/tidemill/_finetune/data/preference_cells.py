"""Makes a preference of one row's cells: one prompt, with a chosen and a rejected answer."""

import copy
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tidemill._finetune.data.cells import LIST_OF_MESSAGES, Cells
from tidemill._finetune.data.columns import CHATS, COMPLETIONS, JUDGEMENT, fold
from tidemill._finetune.data.examples import Empty, Example, Pair, Preference
from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.findings import Finding
from tidemill._finetune.data.messages import Turn, is_message, read_turns
from tidemill._finetune.data.preference_columns import NEEDED, PreferenceColumns
from tidemill._finetune.data.values import holds_text, is_blank, parsed

IDENTICAL = Finding("warning", "pairs whose two answers are the same are dropped")
_OTHER_PROMPTS = Finding("warning", "pairs whose two sides answer different prompts are dropped")
_NO_PROMPT = Finding(
    "error",
    "there is no prompt: no column holds one, and the two sides do not begin with the same text or turns",
    "name its column with --prompt-column or --messages-column, or remove those rows",
)
_REPEATED_PROMPT = Finding(
    "warning",
    "both answers begin with the prompt, so the model sees it twice",
    "remove the prompt's column if the answers are whole texts",
)
_ANSWERED_PROMPT = Finding(
    "warning", "the prompt ends with an assistant's turn, so each answer is a second one"
)
_SCORED_LOWER = Finding("warning", "the rejected answer has the higher score, and is still the rejected one")
_ROLE = re.compile(r"""["'](role|from)["']: ?["'](user|human)["']""")
# How Anthropic's transcripts open a turn.
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(
        1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False))
    )


def _shared_turns(first: list[Turn], second: list[Turn]) -> int:
    return _shared_length([turn.message for turn in first], [turn.message for turn in second])


def _role(turns: list[Turn], index: int) -> str | None:
    return turns[index].message["role"] if -len(turns) <= index < len(turns) else None


def _is_whole(side: list[Turn]) -> bool:
    """Whether a side is a chat from its start, and not only an answer."""
    return _role(side, 0) not in ("assistant", None)


class PreferenceCells(Cells):
    _columns: PreferenceColumns

    def _example(self) -> Example:
        columns = self._columns
        names = columns.chosen or "", columns.rejected or ""
        self._refuse_marks(names)
        self._parse_messages(names)
        self._unwrap_request()
        history = self._history()
        if history or columns.messages or self._tools() or any(map(self._holds_turns, self._parts(names))):
            example = self._chats(history, names)
        else:
            texts = self._text(names[0]), self._text(names[1])
            example = self._answers(*texts) if columns.prompt else self._whole_texts(*texts)
        if isinstance(example, Preference):
            self._report_judgements()
        return example

    def _parts(self, names: tuple[str, str]) -> list[str]:
        return [name for name in (self._columns.prompt, *names) if name]

    def _holds_turns(self, name: str | None) -> bool:
        return bool(name) and super()._holds_turns(name)

    def _dropped(self, why: Finding) -> Empty:
        self._place.say(why)
        return Empty(self._where, unwanted=True)

    def _refuse_marks(self, names: tuple[str, str]) -> None:
        """A column named `rejected` may only say whether the row's one answer was."""
        value = self._values[names[1]]
        has_one_answer = fold(names[0]) in (*COMPLETIONS, *CHATS) and fold(names[1]) == "rejected"
        if has_one_answer and fold(value) in ("true", "false"):
            raise DataError(self._where, f"{names[1]!r} is {value}, and {NEEDED}")

    def _parse_messages(self, names: tuple[str, str]) -> None:
        """Messages that CSV holds as text. One answer alone may be meant as that very JSON."""
        found = {name: self._messages_in(name) for name in self._parts(names)}
        found = {name: value for name, value in found.items() if value is not None}
        if (
            self._columns.messages
            or any(name not in names or fold(name) in CHATS for name in found)
            or all(name in found or is_blank(self._values[name]) for name in names)
        ):
            self._values = self._values | found
            self.rest |= found

    def _messages_in(self, name: str) -> Any:
        """None unless the cell is a text that spells a message, a list of them or a request with them."""
        if not isinstance(text := self._values[name], str):
            return None
        value = parsed(text)
        if value is text and LIST_OF_MESSAGES.match(text) and _ROLE.search(text):
            raise DataError(self._where, f"{name!r} looks like messages, but is not valid JSON")
        turns = value.get("messages", [value]) if isinstance(value, dict) else value
        return value if isinstance(turns, list) and all(map(is_message, turns)) else None

    def _unwrap_request(self) -> None:
        """OpenAI's layout has the messages and the tools in one object."""
        name = self._columns.prompt or ""
        request = self._values.get(name)
        if not (isinstance(request, dict) and "messages" in request):
            return
        others = {f"{name}.{key}": value for key, value in request.items() if key != "messages"}
        self._values = self._values | others | {name: request["messages"]}
        self.rest |= others
        if not self._columns.tools and f"{name}.tools" in others:
            self._columns = replace(self._columns, tools=f"{name}.tools")

    def _question(self) -> Pair:
        columns = self._columns
        system, prompt, context = map(self._text, (columns.system, columns.prompt, columns.context))
        return Pair(
            self._where, self._kind, system, prompt, context, "", fold(columns.prompt) == "instruction"
        )

    def _answers(self, chosen: str, rejected: str) -> Example:
        asked = self._question()
        if not (chosen.strip() and rejected.strip() and (asked.prompt + asked.context).strip()):
            return Empty(self._where)
        if holds_text(asked.prompt) and chosen.startswith(asked.prompt) and rejected.startswith(asked.prompt):
            self._place.say(_REPEATED_PROMPT)
        sides = (replace(asked, completion=answer) for answer in (chosen, rejected))
        return Preference(self._where, self._kind, next(sides), next(sides))

    def _whole_texts(self, chosen: str, rejected: str) -> Example:
        """Cuts them where TRL does: at the first difference, or before a space that precedes it."""
        if not (chosen.strip() and rejected.strip()):
            return Empty(self._where)
        if chosen == rejected:
            return self._dropped(IDENTICAL)
        at = _shared_length(chosen, rejected)
        prompt, rests = chosen[:at], (chosen[at:], rejected[at:])
        if not prompt.strip():
            return self._dropped(_NO_PROMPT)
        if prompt.rfind(_HUMAN) > prompt.rfind(_ASSISTANT) and all(_ASSISTANT in rest for rest in rests):
            return self._dropped(_OTHER_PROMPTS)
        if prompt.rstrip().endswith(_ASSISTANT) and not all(rest.strip() for rest in rests):
            return Empty(self._where)
        at -= prompt.endswith(" ") or not all(rests)
        sides = (
            Pair(self._where, self._kind, "", text[:at], "", text[at:], False) for text in (chosen, rejected)
        )
        return Preference(self._where, self._kind, next(sides), next(sides), implicit=True)

    def _asked(self, history: list[Turn]) -> list[Turn]:
        """The turns of the columns that hold the prompt."""
        columns = self._columns
        if columns.messages:
            return read_turns(self._list(columns.messages), self._place)
        if self._holds_turns(columns.prompt):
            return history + self._turns(columns.prompt, "user")
        question = self._question().as_chat().messages[-2]
        return history + [Turn(question)] * bool(question["content"])

    def _whole_chats(self, history: list[Turn], sides: list[list[Turn]]) -> list[list[Turn]]:
        """Puts the prompt before each side that does not have it already."""
        untaken = dict(self.rest)
        asked = self._asked(history)
        self.rest = {
            name: value
            for name, value in untaken.items()
            if name in self.rest or name == self._columns.system
        }
        if not asked:  # One side may be a whole chat, and the other only a second version of its last turn.
            asked = next((side[:-1] for side in sides if _is_whole(side)), [])
            return [side if _is_whole(side) else asked + side for side in sides]
        # The column may hold the chosen chat, with its answer.
        if _role(asked, -1) == "assistant" and asked[-1].message == sides[0][-1].message:
            asked = asked[:-1]
        if all(map(_is_whole, sides)) and (_role(asked, -1) == "user" or _shared_turns(asked, sides[0])):
            # Left for the report, which says nothing of a column that the chats repeat.
            self.rest = untaken | {name: self._values[name] for name in [self._columns.history] if name}
            return sides
        if _role(asked, -1) == "assistant" and not any(map(_is_whole, sides)):
            self._place.say(_ANSWERED_PROMPT)
        return [side if _shared_turns(asked, side) == len(asked) else asked + side for side in sides]

    def _chats(self, history: list[Turn], names: tuple[str, str]) -> Example:
        sides = [self._turns(name, "assistant") for name in names]
        if not all(sides):
            return Empty(self._where)
        chats = self._whole_chats(history, sides)
        shared = _shared_turns(*chats)
        parting = [_role(chat, shared) for chat in chats]
        if parting == [None, None]:
            return self._dropped(IDENTICAL)
        if not shared and parting == ["assistant"] * 2:
            has_column = self._columns.prompt or self._columns.messages
            return Empty(self._where) if has_column else self._dropped(_NO_PROMPT)
        if None not in parting and parting != ["assistant"] * 2:
            return self._dropped(_OTHER_PROMPTS)
        prompt = [turn._replace(trained=False) for turn in chats[0][:shared]]
        # Copied, since making a chat completes its messages in place.
        chosen, rejected = (self._chat(copy.deepcopy(prompt), chat[shared:]) for chat in chats)
        if isinstance(chosen, Empty) or isinstance(rejected, Empty):
            return Empty(self._where)
        return Preference(self._where, self._kind, chosen, rejected)

    def _report_judgements(self) -> None:
        """Scores are too short for the usual report of unused columns."""
        scores: dict[str, float] = {}
        for name in [name for name in self.rest if JUDGEMENT.search(fold(name))]:
            if isinstance(value := self.rest[name], int | float | str) and not is_blank(value):
                self._take(name)
                self._place.say(
                    Finding("warning", f"the column {name[:40]!r} is not used", "every pair counts the same")
                )
                if re.fullmatch(r"-?\d+(\.\d+)?", str(value).strip()) and "logp" not in fold(name):
                    scores[fold(name)] = float(value)
        for name, score in scores.items():
            if "chosen" in name and scores.get(name.replace("chosen", "rejected"), score) > score:
                self._place.say(_SCORED_LOWER)
