"""Works out what an export needs from a run of release 1, whose checkpoints do not keep it."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from tidemill import Error
from tidemill._cli.terminal import warn
from tidemill._engine.hf import side_files, tokenizer_files
from tidemill._engine.hf.side_files import CONFIG, GENERATION_CONFIG, TEMPLATE, Files
from tidemill._finetune.data.corpus import read_footer
from tidemill._finetune.dataset import read_tokenizer
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.record import Record

# What release 1 trained chats with if the model had no template. It must not follow later changes.
_PLAIN_TEMPLATE = "".join([
    "{{ bos_token if bos_token and bos_token != eos_token }}{% for message in messages %}",
    "{% if message.tool_calls %}{{ raise_exception('tool calls need a --chat-template') }}{% endif %}",
    "{{ message.role | capitalize ~ ':\\n' ~ message.content }}",
    "{{ eos_token if message.role == 'assistant' and eos_token }}{{ '\\n\\n' }}{% endfor %}",
    "{{ 'Assistant:\\n' if add_generation_prompt }}",
])  # fmt: skip
_ANSWER = "The answer"


def read_template(path: Path) -> str:
    try:
        template = side_files.as_text(path.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise Error(
            f"cannot read the chat template {path}: {error}; give --chat-template a UTF-8 file"
        ) from None
    if "messages" not in template:
        raise Error(
            f"{path} is not a Jinja chat template, which reads `messages`; give one with --chat-template"
        )
    return template


def remaining_files(run: RunFolder, record: Record) -> Files:
    """Without the source: its config from the record, and the rest from the model that the run wrote."""
    exported = side_files.read(str(run.model), run.model).files if run.flags() and run.model.is_dir() else {}
    files = {name: data for name, data in exported.items() if name == GENERATION_CONFIG}
    config = {key: json.loads(value) for key, value in sorted(record["config"].items())}
    return files | tokenizer_files.split(exported)[0] | {CONFIG: side_files.as_json(config)}


def training(
    run: RunFolder, record: Record, files: Files, template: str | None
) -> tuple[str | None, list[int]]:
    """The chat template, unless it was the tokenizer's own, and the stop tokens. `template` is the user's."""
    if not tokenizer_files.split(files)[0]:
        return template, []
    tokenizer = _load_tokenizer(files)
    flags = run.version_1_flags()
    report = _cached_report(run, flags.get("cache_dir"), record["data_digest"])
    if template is None:
        template = _template(run, flags.get("chat_template"), report, bool(tokenizer.chat_template))
    tokenizer.chat_template = template or tokenizer.chat_template
    had_chats = report is None or any("template" in kind for kind in report["kinds"])
    ends = [tokenizer.eos_token_id, _end_of_turn(tokenizer) if had_chats else None]
    return template, [token for token in ends if token is not None]


def _load_tokenizer(files: Files) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        return read_tokenizer(folder, "the run's model")


def _cached_report(run: RunFolder, cache_dir: str | None, digest: str) -> dict[str, Any] | None:
    """How the data was read, from the footer of its token cache."""
    for folder in (run.cache, *(run.places(cache_dir) if cache_dir else ())):
        for path in folder.glob("*.tokens"):
            if (footer := read_footer(path)).get("digest") == digest:
                with suppress(KeyError, TypeError):
                    return {key: footer["report"][key] for key in ("kinds", "plain_template")}
    return None


def _template(run: RunFolder, asked: str | None, report: dict[str, Any] | None, has_own: bool) -> str | None:
    if report and report["plain_template"]:
        return _PLAIN_TEMPLATE
    if (asked == "auto" and has_own) or (asked in ("auto", "none") and report):
        return None
    unchanged = asked and asked == run.flags().get("chat_template")
    if unchanged and (exported := run.model / TEMPLATE).is_file():
        return read_template(exported)
    if asked is None or asked in ("auto", "none"):
        warn(
            "the run's folder no longer shows which chat template it trained with, so the tokenizer is "
            "exported as it is; if that was another, give it with --chat-template FILE"
        )
        return None
    return read_template(next((path for path in run.places(asked) if path.is_file()), Path(asked)))


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the template puts right after an answer."""
    if not tokenizer.chat_template:
        return None
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": _ANSWER}]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition(_ANSWER)[2].lstrip()
    except TemplateError:
        warn("the chat template refuses a plain chat, so the export stops only at the model's own end tokens")
        return None
    added = tokenizer.added_tokens_decoder.items()
    return next((number for number, each in added if each.special and after.startswith(each.content)), None)
