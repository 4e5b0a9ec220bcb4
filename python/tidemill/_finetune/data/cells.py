"""Makes an example of one row's cells. Whatever else the row has is reported."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidemill._finetune.data import tools
from tidemill._finetune.data.columns import (
    PREFERENCES,
    TOKEN_MASKS,
    Columns,
    fold,
)
from tidemill._finetune.data.examples import Chat, Document, Empty, Example, Pair, Tokenised
from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.findings import Finding, Place
from tidemill._finetune.data.leftovers import is_preference, is_wanted, report_unused
from tidemill._finetune.data.media import refuse_media
from tidemill._finetune.data.messages import Turn, is_message, read_turns
from tidemill._finetune.data.values import (
    as_list,
    as_text,
    is_blank,
    is_parts,
    parsed,
)

_IGNORED_LABEL = -100
LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_OPENS = Finding("note", "an assistant's turn that opens a chat answers nothing, and carries no loss")
_AFTER_LAST_ANSWER = Finding("warning", "turns after a chat's last answer with loss are left out")


class Cells:
    """One row. Keeps in `rest` the columns that have not been taken."""

    def __init__(self, values: dict[str, Any], columns: Columns, place: Place) -> None:
        self._values, self._columns, self._place = values, columns, place
        self._where = place.where
        self._kind = ", ".join(map(fold, columns.names()))
        self._given, self.rest = values, dict(values)

    def _take(self, name: str | None) -> Any:
        self.rest.pop(name or "", None)
        return self._values[name] if name else None

    def _text(self, name: str | None) -> str:
        return as_text(self._take(name), repr(name), self._where)

    def _list(self, name: str | None) -> list[Any]:
        return as_list(self._take(name), repr(name), self._where)

    def read(self, *, named: bool) -> Example:
        """With `named`, the user chose the columns, and so has said which answer of several to learn."""
        example, columns, place = self._example(), self._columns, self._place
        if not self.rest:
            return example
        if not named and is_preference(self.rest):
            place.say(PREFERENCES)
            return example
        if not is_wanted(self.rest, place, answered=bool(columns.messages or columns.completion)):
            return Empty(place.where, unwanted=True)
        media = refuse_media(self.rest, "column", place, links=not columns.text)
        if not isinstance(example, Empty):
            taken = [value for name, value in self._given.items() if name not in self.rest]
            unused = {name: value for name, value in self.rest.items() if name not in media}
            report_unused(unused, [taken, example.messages if isinstance(example, Chat) else None], place)
        return example

    def _example(self) -> Example:
        columns = self._columns
        if columns.tokens:
            return self._tokenised(columns.tokens)
        if columns.text:
            text = self._text(columns.text)
            return Document(self._where, self._kind, text) if text.strip() else Empty(self._where)
        if columns.messages:
            return self._chat([], self._masked(read_turns(self._list(columns.messages), self._place)))
        history = self._history()
        self._parse_cells()
        if any(map(self._holds_turns, (columns.prompt, columns.completion))):
            asked = [turn._replace(trained=False) for turn in self._turns(columns.prompt, "user")]
            answer = self._turns(columns.completion, "assistant")
            if [turn.message for turn in answer[: len(asked)]] == [turn.message for turn in asked]:
                answer = answer[len(asked) :]  # The completion is the whole chat.
                self._place.corrected()
            return self._chat(history + asked, answer)
        if fold(columns.prompt) == "query":
            self._place.corrected()
        parts = [
            self._text(name) for name in (columns.system, columns.prompt, columns.context, columns.completion)
        ]
        system, prompt, context, completion = parts
        if not completion.strip() or not (prompt + context).strip():
            return Empty(self._where)
        pair = Pair(
            self._where,
            self._kind,
            system,
            prompt,
            context,
            completion,
            fold(columns.prompt) == "instruction",
        )
        if history or self._tools():
            return self._chat(history, list(map(Turn, pair.as_chat().messages[-2:])))
        return pair

    def _masked(self, turns: list[Turn]) -> list[Turn]:
        """Applies a `loss_mask` column that has a value for each turn."""
        mask = parsed(self.rest.get("loss_mask"))
        if not isinstance(mask, list) or len(mask) != len(turns):
            return turns
        self._take("loss_mask")
        self._place.corrected()
        return [
            turn._replace(trained=turn.trained and bool(on)) for turn, on in zip(turns, mask, strict=True)
        ]

    def _parse_cells(self) -> None:
        """Lists of messages that CSV holds as text. A completion alone may be meant as that very JSON."""
        for name in (self._columns.prompt or "", self._columns.completion or ""):
            value = self._values[name]
            if not isinstance(value, str) or not LIST_OF_MESSAGES.match(value):
                return
            if not isinstance(turns := parsed(value), list) or not all(map(is_message, turns)):
                return
            self._values = self._values | {name: turns}
            self._place.corrected()

    def _holds_turns(self, name: str | None) -> bool:
        value = self._values[name or ""]
        return isinstance(value, list | dict) and not (value and is_parts(value))

    def _turns(self, name: str | None, role: str) -> list[Turn]:
        if not self._holds_turns(name):
            return [Turn({"role": role, "content": self._text(name)})]
        value = self._take(name)
        return read_turns(value if isinstance(value, list) else [value], self._place)

    def _history(self) -> list[Turn]:
        """Earlier turns, as messages or as LLaMA-Factory's pairs of question and answer."""
        name = self._columns.history
        value = parsed(self._values[name]) if name else None
        messages = []
        for entry in value if isinstance(value, list) else ():
            if isinstance(entry, list | tuple) and len(entry) == 2:
                messages += [
                    {"role": "user", "content": entry[0]},
                    {"role": "assistant", "content": entry[1]},
                ]
            elif isinstance(entry, dict) and entry.keys() & {"role", "from"}:
                messages.append(entry)
            else:
                return []
        if messages:
            self._take(name)
            self._place.corrected()
        return read_turns(messages, self._place)

    def _tools(self) -> list[Any] | None:
        """A column of that name may hold something else, and is then left unused."""
        name = self._columns.tools
        if not name or not (defined := tools.definitions(self._values[name], repr(name), self._place)):
            return None
        self._take(name)
        self._place.corrected()
        return defined

    def _chat(self, before: list[Turn], after: list[Turn]) -> Chat | Empty:
        columns, turns = self._columns, before + after
        has_system = any(turn.message["role"] == "system" for turn in turns)
        if not has_system and (system := self._text(columns.system)).strip():
            turns.insert(0, Turn({"role": "system", "content": system}))
        messages = [turn.message for turn in turns]
        tools.name_results(messages)
        said = [
            bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning"})
            for message in messages
        ]
        # An answer needs something to answer.
        first = said.index(True) + 1 if any(said) else len(turns)
        spoken = [i for i in range(first, len(turns)) if said[i] and messages[i]["role"] == "assistant"]
        answers = [index for index in spoken if turns[index].trained]
        if not answers or (before and answers[-1] < len(turns) - len(after)):
            return Empty(self._where)
        if any(said[answers[-1] + 1 :]):
            self._place.say(_AFTER_LAST_ANSWER)
        if messages[first - 1]["role"] == "assistant" and turns[first - 1].trained:
            self._place.say(_OPENS)
        defined = self._tools()
        tools.drop_foreign_nulls(messages, defined or [], self._place)
        return Chat(self._where, self._kind, messages, answers, defined)

    def _numbers(self, name: str) -> NDArray[np.int64]:
        values = self._list(name)
        if not all(isinstance(value, int) and _IGNORED_LABEL <= value < 1 << 31 for value in values):
            raise DataError(self._where, f"{name!r} should be a flat list of whole numbers below 2**31")
        return np.array(values, np.int64)

    def _tokenised(self, name: str) -> Example:
        ids = self._numbers(name)
        targets, present = np.ones(len(ids), bool), np.ones(len(ids), bool)
        for other in [key for key in self.rest if fold(key) in ("labels", *TOKEN_MASKS)]:
            if is_blank(self._values[other]):
                continue
            if len(values := self._numbers(other)) != len(ids):
                raise DataError(self._where, f"{other!r} has {len(values)} values for {len(ids)} tokens")
            if fold(other) == "attention_mask":
                present = values != 0
            elif fold(other) != "labels":
                targets &= values != 0
            elif ((values == ids) | (values == _IGNORED_LABEL)).all():
                targets &= values == ids
            else:
                raise DataError(self._where, "each label should be its own token's id, not shifted, or -100")
        ids, targets = ids[present], targets[present]
        if (ids < 0).any():
            raise DataError(self._where, f"{name!r} has a negative id")
        return Tokenised(self._where, self._kind, ids, targets) if targets[1:].any() else Empty(self._where)
