"""Decides from a row's column names what it holds."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields

from tidemill._finetune.data.findings import Finding

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input", "query")
CONTEXTS = ("input", "context")
COMPLETIONS = ("completion", "output", "response", "answer")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
TOKEN_MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
# False or 0 under one of these leaves a turn or a row out of the loss. Under the MASKS, true does.
MASKS = ("masked", "mask")
MARKS = (
    "weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask",
    "train", "training", "trainable", "train_detail", *MASKS,
)  # fmt: skip
# KTO's verdict on an answer.
VERDICTS = ("label", "kto_tag")
# What says how much better one answer of a preference is, or which of them is.
JUDGEMENT = re.compile(r"score|rating|reward|margin|logp|^(label|winner|choice|preference|better.*)$")
# Leaving one of these out is always worth a warning, however little it holds.
MEANINGFUL = (
    *CHATS, *PROMPTS, *CONTEXTS, *COMPLETIONS, *SYSTEMS, *TOOLS, *REJECTED,
    "history", "chosen", "reasoning", "reasoning_content", "thinking", "chat_template_kwargs",
    "input_ids", "position_ids", "seq_lengths", "choices", "options", "documents", "result",
    "tool_responses", "reasoning_details", "thinking_blocks",
)  # fmt: skip
PREFERENCES = Finding(
    "error",
    "the data holds preferences, with a chosen and a rejected answer, and train learns one answer",
    "to learn from both, pass --objective dpo; to learn the chosen one, pass --messages-column chosen if it "
    "is a whole chat, or else --completion-column chosen with --prompt-column",
)


def fold(name: object) -> str:
    return str(name).replace("\ufeff", "").strip().casefold()


def matters(name: str) -> bool:
    """Whether a column can bear on training though it holds no text."""
    return fold(name) in (*MEANINGFUL, *MARKS, *VERDICTS, *TOKEN_MASKS, "labels") or bool(
        JUDGEMENT.search(fold(name))
    )


def picker(names: Iterable[str]) -> Callable[..., str | None]:
    """Finds among `names` the one that the user named, or else the first usual one that is not taken."""
    exact = list(names)
    folded = {fold(name): name for name in exact}

    def pick(named: str | None, usual: Iterable[str], *taken: str | None) -> str | None:
        if named is not None:
            return named if named in exact else folded.get(fold(named))
        return next((folded[name] for name in usual if folded.get(name) not in (None, *taken)), None)

    return pick


def listed(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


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
    history: str | None = None
    tokens: str | None = None

    def names(self) -> list[str]:
        return [name for role in fields(self) if (name := getattr(self, role.name)) is not None]

    def find(self, names: Iterable[str]) -> "Columns | None":
        """The roles of `names`, honouring the ones in `self`. None if they make no example."""
        pick = picker(names)
        system, tools = pick(None, SYSTEMS), pick(None, TOOLS)
        detect = not self.names()
        if (detect or self.messages) and (messages := pick(self.messages, CHATS)):
            return Columns(messages=messages, system=system, tools=tools)
        if detect or self.prompt or self.completion:
            completion = pick(self.completion, COMPLETIONS, pick(self.prompt, ()))
            prompt = pick(self.prompt, PROMPTS, completion)
            if prompt and completion:
                context = None if self.prompt else pick(None, CONTEXTS, prompt, completion)
                history = pick(None, ["history"], prompt, completion)
                return Columns(
                    system=system,
                    prompt=prompt,
                    context=context,
                    completion=completion,
                    tools=tools,
                    history=history,
                )
        # After those, because sets of pairs and chats often carry a rendered copy under this name.
        if (detect or self.text) and (text := pick(self.text, ["text"])):
            return Columns(text=text)
        if (detect or self.tokens) and (tokens := pick(self.tokens, ["input_ids"])):
            return Columns(tokens=tokens)
        return None

    def why_not(self, names: Collection[str]) -> str:
        found = listed(names)
        if named := self.names():
            partner = " with its other half" if bool(self.prompt) != bool(self.completion) else ""
            return f"expected the column {' and '.join(map(repr, named))}{partner}, found {found}"
        if set(REJECTED) & set(map(fold, names)):
            return f"{PREFERENCES.what}; {PREFERENCES.cure}"
        return (
            "expected the columns text, prompt and completion, instruction and output, messages, "
            f"conversations or input_ids, found {found}; name yours with --text-column, --prompt-column and "
            "--completion-column, or --messages-column"
        )


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the user said about the files. What is left out is detected."""

    format: str | None = None
    encoding: str | None = None
    columns: Columns = field(default_factory=Columns)
