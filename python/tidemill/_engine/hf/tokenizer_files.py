"""An export's tokenizer: the source's files, with another chat template or beside the user's own."""

import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tidemill._core import Error
from tidemill._engine.hf.side_files import (
    CONFIG,
    PROCESSOR_TEMPLATE,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Files,
    as_json,
    as_text,
    is_named_template,
    is_processor,
    is_tokenizer,
    names_in,
    settings,
)

_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"


def split(files: Files) -> tuple[Files, Files]:
    """The tokenizer's files, and the others."""
    tokenizer = {name: data for name, data in files.items() if is_tokenizer(name)}
    return tokenizer, {name: data for name, data in files.items() if name not in tokenizer}


def with_template(files: Files, template: str) -> Files:
    """Named templates are replaced too: transformers would choose `tool_use` over the one that was learnt."""
    result = files | dict.fromkeys(_template_files(files), template.encode())
    for name in files:
        if name in (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE) or is_processor(name):
            found = settings(files, name)
            if isinstance(old := found.get("chat_template"), list):
                named = dict.fromkeys(["default", *(each["name"] for each in old)], template)
                result[name] = as_json(found | {"chat_template": _as_setting(named)})
            elif old:
                result[name] = as_json(found | {"chat_template": template})
    # Any template file hides the setting, and then there must be one for the default.
    if _template_files(files) or not settings(files, TOKENIZER_CONFIG).get("chat_template"):
        result[TEMPLATE] = template.encode()
    return result


def portable(files: Files) -> Files:
    """transformers 5 saves a list under a name where 4 expects a dict and fails. Both read the older name."""
    with suppress(Error):  # A file that cannot be parsed is copied as it is.
        config = settings(files, TOKENIZER_CONFIG)
        if isinstance(tokens := config.pop("extra_special_tokens", None), list):
            return files | {TOKENIZER_CONFIG: as_json(config | {"additional_special_tokens": tokens})}
    return files


def standalone(files: Files) -> Files:
    """For a folder without config.json, by which transformers overrules some families' tokenizer_class."""
    if not {CONFIG, TOKENIZER_CONFIG} <= files.keys():
        return files
    # A tokenizer that loads nowhere is copied as it is. Each back end raises its own kinds.
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:
        for name in (CONFIG, *(name for name in split(files)[0] if not is_named_template(name))):
            Path(folder, name).write_bytes(files[name])
        kind = type(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)).__name__
        config = settings(files, TOKENIZER_CONFIG)
        if config.get("tokenizer_class") not in (kind, f"{kind}Fast"):
            # transformers 4 knows the generic one only by this name.
            kind = "PreTrainedTokenizerFast" if kind == "TokenizersBackend" else kind
            return files | {TOKENIZER_CONFIG: as_json(config | {"tokenizer_class": kind})}
    return files


def sharing(files: Files, folder: Path) -> Files:
    """Those to write into a folder where the user may have saved a tokenizer, or may be about to."""
    tokenizer, others = split(files)
    # A tokenizer that cannot be parsed loads nowhere, and must not cost the user the weights.
    with suppress(Error):
        tokenizer = _replaceable(tokenizer, has_processor=any(map(is_processor, others)))
    present = {name for name in names_in(folder) if is_tokenizer(name) and (folder / name).is_file()}
    theirs = present & {*tokenizer, TOKENIZER, TOKENIZER_CONFIG, "tokenizer.model", "vocab.json"}
    if all((folder / name).read_bytes() == tokenizer.get(name) for name in theirs):
        return others | tokenizer
    if TOKENIZER in present and TOKENIZER in tokenizer:
        _compare_vocabularies(tokenizer, folder)
    return others


def _replaceable(files: Files, *, has_processor: bool) -> Files:
    """The same tokenizer, without files that would outlive another's `save_pretrained` and override it."""
    config = settings(files, TOKENIZER_CONFIG)
    result, changed = dict(files), dict(config)
    has_ids = "added_tokens_decoder" in config  # transformers then ignores both of the older files.
    if result.pop(_SPECIAL_TOKENS, None) and not has_ids:
        changed |= {key: _as_token(value) for key, value in settings(files, _SPECIAL_TOKENS).items()}
    if _ADDED_TOKENS in files and (has_ids or _holds_added_tokens(files)):
        del result[_ADDED_TOKENS]

    if not has_processor:  # A processor reads its template only from the files.
        result.pop(PROCESSOR_TEMPLATE, None)
        if named := {name: as_text(result.pop(file)) for file, name in _template_files(files).items()}:
            changed["chat_template"] = _as_setting(named)
    elif template := settings(files, PROCESSOR_TEMPLATE).get("chat_template"):
        own = as_text(files[TEMPLATE]) if TEMPLATE in files else config.get("chat_template")
        if template == own:
            result[TEMPLATE] = template.encode()
            del result[PROCESSOR_TEMPLATE]
    return result if changed == config else result | {TOKENIZER_CONFIG: as_json(changed)}


def _holds_added_tokens(files: Files) -> bool:
    held = {each["content"]: each["id"] for each in settings(files, TOKENIZER).get("added_tokens", ())}
    return settings(files, _ADDED_TOKENS).items() <= held.items()


def _template_files(files: Files) -> dict[str, str]:
    """Each file, and the name of the template in it."""
    named = {file: Path(file).stem for file in files if is_named_template(file)}
    return {TEMPLATE: "default"} | named if TEMPLATE in files else named


def _as_setting(named: dict[str, str]) -> str | list[dict[str, str]]:
    if list(named) == ["default"]:
        return named["default"]
    return [{"name": name, "template": text} for name, text in named.items()]


def _as_token(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_token(each) for each in value]
    is_token = isinstance(value, dict) and "content" in value
    return value | {"special": True, "__type": "AddedToken"} if is_token else value


def _compare_vocabularies(ours: Files, folder: Path) -> None:
    """The folder's tokenizer may be left over from an export of another model."""
    theirs = {TOKENIZER: (folder / TOKENIZER).read_bytes()}
    with suppress(Error):
        first, second = (settings(each, TOKENIZER).get("model", {}).get("vocab") for each in (ours, theirs))
        if first and second and first != second:
            warnings.warn(
                f"the tokenizer in {folder} has another vocabulary than the source model's, and is kept; "
                "if it is not the one that you trained with, save that one over it",
                stacklevel=2,
            )
