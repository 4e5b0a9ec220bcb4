"""Decides from a row's column names what it holds."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("input", "context")
_COMPLETIONS = ("completion", "output", "response", "answer")
_SYSTEMS = ("system", "system_prompt")


def fold(name: object) -> str:
    return str(name).replace("\ufeff", "").strip().casefold()


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The name of the column in each role: those that the user named, or those that were found."""

    text: str | None = None
    messages: str | None = None
    system: str | None = None
    prompt: str | None = None
    context: str | None = None
    completion: str | None = None
    tools: str | None = None

    def names(self) -> list[str]:
        return [name for field in fields(self) if (name := getattr(self, field.name)) is not None]

    def find(self, names: Iterable[str]) -> "Columns | None":
        """The roles of `names`, honouring the ones in `self`. None if they make no example."""
        exact = list(names)
        folded = {fold(name): name for name in exact}

        def pick(named: str | None, usual: Iterable[str], *taken: str | None) -> str | None:
            if named is not None:
                return named if named in exact else folded.get(fold(named))
            return next((folded[name] for name in usual if folded.get(name) not in (None, *taken)), None)

        system, tools = pick(None, _SYSTEMS), pick(None, ["tools"])
        detect = not self.names()
        if (detect or self.messages) and (messages := pick(self.messages, _CHATS)):
            return Columns(messages=messages, system=system, tools=tools)
        if detect or self.prompt or self.completion:
            completion = pick(self.completion, _COMPLETIONS, pick(self.prompt, ()))
            prompt = pick(self.prompt, _PROMPTS, completion)
            if prompt and completion:
                context = None if self.prompt else pick(None, _CONTEXTS, prompt, completion)
                return Columns(
                    system=system, prompt=prompt, context=context, completion=completion, tools=tools
                )
        # Last, because sets of pairs and chats often carry a rendered copy under this name.
        if (detect or self.text) and (text := pick(self.text, ["text"])):
            return Columns(text=text)
        return None

    def why_not(self, names: Iterable[str]) -> str:
        found = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
        if named := self.names():
            partner = " with its other half" if bool(self.prompt) != bool(self.completion) else ""
            return f"expected the column {' and '.join(map(repr, named))}{partner}, found {found}"
        return (
            "expected the columns text, prompt and completion, instruction and output, messages or "
            f"conversations, found {found}; name yours with --text-column, --prompt-column and "
            "--completion-column, or --messages-column"
        )
