"""Decides from a row's column names where a preference has its prompt and its two answers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from tidemill._finetune.data import columns
from tidemill._finetune.data.columns import Columns

NEEDED = "--objective dpo needs rows with a chosen and a rejected answer"
_CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")


@dataclass(frozen=True, kw_only=True)
class PreferenceColumns(Columns):
    """The prompt is in `messages` or in `prompt`, or else it is what both answers begin with."""

    chosen: str | None = None
    rejected: str | None = None

    def find(self, names: Iterable[str]) -> "PreferenceColumns | None":
        pick = columns.picker(names)
        taken = [pick(name, ()) for name in self.names()]
        rejected = pick(self.rejected, columns.REJECTED, *taken)
        # ms-swift adds only the rejected answer to a row that is ready for supervised training.
        chosen = pick(self.chosen, (*_CHOSEN, *columns.COMPLETIONS, *columns.CHATS), rejected, *taken)
        if not (chosen and rejected):
            return None
        messages = None if self.prompt else pick(self.messages, columns.CHATS, chosen, rejected)
        prompt = None if self.messages else pick(self.prompt, columns.PROMPTS, chosen, rejected)
        if (self.messages and not messages) or (self.prompt and not prompt):
            return None
        taken += [chosen, rejected, messages, prompt]
        found = PreferenceColumns(
            system=pick(None, columns.SYSTEMS, *taken),
            tools=pick(None, columns.TOOLS, *taken),
            chosen=chosen,
            rejected=rejected,
        )
        if messages or not prompt:
            return replace(found, messages=messages)
        context = None if self.prompt else pick(None, columns.CONTEXTS, *taken)
        return replace(found, prompt=prompt, context=context, history=pick(None, ["history"], *taken))

    def why_not(self, names: Collection[str]) -> str:
        pick, found = columns.picker(names), columns.listed(names)
        if missing := [name for name in self.names() if not pick(name, ())]:
            return f"expected the column {' and '.join(map(repr, missing))}, found {found}"
        return (
            f"{NEEDED}, and found the columns {found}; name yours with --chosen-column and "
            "--rejected-column, or leave out --objective to learn from one answer or from text"
        )
