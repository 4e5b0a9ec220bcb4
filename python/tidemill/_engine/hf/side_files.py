"""Which of a model's files, other than its weights, belong in an export, and reading them."""

import json
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, list_repo_files

from tidemill._core import Error

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"

# What to take, not what to leave: a folder may hold anything, from optimizer states to private data.
_TOKENIZER = (
    "*tokenizer*.json", "tokenizer.model*", "*.model", "*.spm", "*.tiktoken", "tekken.json", "*vocab.json",
    "vocab.txt", "vocab.bpe", "merges.txt", "bpe.codes", "emoji.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template*.jinja", PROCESSOR_TEMPLATE,
)  # fmt: skip
_PROCESSOR = ("*processor_config.json",)
_LICENCE = ("licen[cs]e*", "notice*", "use_policy*")
# A larger file is weights under a tokenizer's name, such as word2vec.model.
_MOST_BYTES = 256 << 20

Files = dict[str, bytes]


class SideFiles(NamedTuple):
    files: Files
    left_out: list[str]
    # False if the Hub could not be reached, so that it may have files that the cache lacks.
    complete: bool


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return "/" not in name and name[:1] != "." and any(fnmatchcase(name.lower(), each) for each in patterns)


def is_named_template(name: str) -> bool:
    return name.startswith(f"{NAMED_TEMPLATES}/") and _matches(name.partition("/")[2], ["*.jinja"])


def is_tokenizer(name: str) -> bool:
    return _matches(name, _TOKENIZER) or is_named_template(name)


def is_processor(name: str) -> bool:
    return _matches(name, _PROCESSOR)


def is_side_file(name: str) -> bool:
    others = (CONFIG, GENERATION_CONFIG, "*.py", *_PROCESSOR, *_LICENCE)
    return is_tokenizer(name) or _matches(name, others)


def names_in(folder: Path) -> list[str]:
    found = [*folder.glob("*"), *folder.glob(f"{NAMED_TEMPLATES}/*")]
    return sorted({path.relative_to(folder).as_posix() for path in found} - {NAMED_TEMPLATES})


def read(name: str, folder: Path) -> SideFiles:
    """`folder` is the model's own, or its snapshot in the Hub's cache, into which what is missing comes."""
    listed = [] if os.path.isdir(name) else _download(name, folder)
    names = {*names_in(folder), *(listed or ())}
    files = {}
    for each in filter(is_side_file, sorted(names)):
        path = folder / each
        if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= _MOST_BYTES:
            files[each] = path.read_bytes()
    # Code is the model's only if a config names it. It is copied, and never run.
    if not any(each.endswith("config.json") and b'"auto_map"' in data for each, data in files.items()):
        files = {each: data for each, data in files.items() if not each.endswith(".py")}
    left_out = {each.partition("/")[0] for each in names - files.keys() if not each.startswith(".")}
    return SideFiles(files, sorted(left_out), complete=listed is not None)


def _download(name: str, snapshot: Path) -> list[str] | None:
    """Returns the names of all files of the snapshot's commit, or None if the Hub cannot be reached."""
    try:
        names = list_repo_files(name, revision=snapshot.name)
        for each in filter(is_side_file, names):
            hf_hub_download(name, each, revision=snapshot.name)
    except Exception:  # The Hub's client raises its HTTP library's errors as well as its own.
        return None
    return names


def settings(files: Files, name: str) -> dict[str, Any]:
    """A JSON file's object, which is empty if there is no such file."""
    try:
        value = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise Error(f"cannot read the model's {name}: {error}; repair or remove it") from None
    if not isinstance(value, dict):
        raise Error(f"cannot read the model's {name}: expected a JSON object; repair or remove it")
    return value


def as_json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def as_text(data: bytes) -> str:
    """Editors on Windows add a BOM or write UTF-16, and transformers reads neither."""
    return data.decode(json.detect_encoding(data))
