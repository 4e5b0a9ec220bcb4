"""Recognises, by their names, checkpoints that a Checkpointer does not resume from."""

import os
import re
import shlex
from itertools import islice

from tidemill._core import Error
from tidemill._storage.location import Location

_MOST_SUBFOLDERS = 16
_MOST_LOCAL_NAMES = 10_000
_OWN = re.compile(r"\d+-step-\d+")
_LIKELY = re.compile(r"c(hec)?kp(oin)?t|step|epoch|iter|model|save|best|last|final|run", re.IGNORECASE)
# Files, a Checkpointer's unfinished work, and folders that may be huge.
_NOT_ENTERED = re.compile(
    r"\..*|.*\.[a-z][a-z0-9]{0,10}|\d+-step-\d+.*|.*\b(cache|data(sets?)?|images|logs?|tensorboard|wandb)",
    re.IGNORECASE,
)
_RESAVE = "load it once with {}, then save the state with the Checkpointer"
_FROM_FILE = "run `tidemill convert {file} {top} --as-step N`, where N is its step"
_FROM_FOLDER = _FROM_FILE.replace("{file}", "{quoted_folder}")
# In order of precedence: a name, what it is a sign of, and what to do about the folder that has it.
_SIGNS = [
    (r"\d+-step-\d+", "a Checkpointer's checkpoint", "give the Checkpointer the folder {folder!r}"),
    (
        r"checkpoint-\d+|trainer_state\.json",
        "a Hugging Face Trainer's checkpoint",
        "use the Trainer's resume_from_checkpoint",
    ),
    (r"manifest\.tide", "one checkpoint under another name", _FROM_FOLDER),
    (r".*\.tide", "a tidemill file", _FROM_FILE),
    (r"\.metadata|.*\.distcp", "a DCP checkpoint", _FROM_FOLDER),
    (r".*\.safetensors", "weights in safetensors", _RESAVE.format("safetensors or from_pretrained")),
    (
        r".*\.(pt|pth|ckpt|pth\.tar)|(pytorch_model|adapter_model|optimizer).*\.bin",
        "a PyTorch checkpoint",
        _FROM_FILE,
    ),
]
_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|iter|epoch)[-_=]?\d+")


def describe_other_checkpoints(location: Location) -> str | None:
    """A warning for a folder without checkpoints, if it or a folder just below it seems to hold others."""
    top = _names(location, location.path)
    if "run.json" in top and any(map(_OWN.fullmatch, _names(location, f"{location.path}/checkpoints"))):
        cure = f"run that command again, or give the Checkpointer {location.path + '/checkpoints'!r}"
        return _warning(location, "run.json", "a run of `tidemill train`", cure)
    if found := _recognise(location, "", [name for name in top if not _OWN.fullmatch(name)]):
        return found
    entered = [name for name in top if not _NOT_ENTERED.fullmatch(name)]
    for name in sorted(entered, key=lambda name: not _LIKELY.search(name))[:_MOST_SUBFOLDERS]:
        inside = _names(location, f"{location.path}/{name}")
        if found := _recognise(location, f"{name}/", inside):
            return found
    return None


def _recognise(location: Location, prefix: str, names: list[str]) -> str | None:
    for pattern, what, cure in _SIGNS:
        if name := next(filter(re.compile(pattern).fullmatch, names), None):
            folder = f"{location.path}/{prefix}".rstrip("/")
            return _warning(location, prefix + name, what, cure.format(**_words(location, folder, name)))
    # At the top, such a folder is entered instead, which tells whose it is and whether it holds only samples.
    if prefix and _LIKELY.search(prefix) and (name := next(filter(_STEP_FOLDER.fullmatch, names), None)):
        words = _words(location, f"{location.path}/{prefix}{name}", "")
        cure = f"{_RESAVE.format('that tool')}. If it is DCP's, {_FROM_FOLDER.format(**words)}"
        return _warning(location, prefix + name, "another tool's checkpoint", cure)
    return None


def _words(location: Location, folder: str, name: str) -> dict[str, str]:
    """For a cure. A path is quoted as a shell needs it, unless it has characters that a terminal obeys."""
    paths = {"top": location.path, "quoted_folder": folder, "file": f"{folder}/{name}"}
    quoted = {key: shlex.quote(path) if path.isprintable() else repr(path) for key, path in paths.items()}
    return quoted | {"folder": folder}


def _warning(location: Location, name: str, what: str, cure: str) -> str:
    return (
        f"nothing was restored, since {location.path} has no checkpoint of a Checkpointer. But it holds "
        f"{name!r}, which looks like {what}. To resume from that, {cure}"
    )


def _names(location: Location, folder: str) -> list[str]:
    """Nothing for a file, or a folder that cannot be read: this search must never fail a restore."""
    try:
        if not location.local:
            return sorted(location.storage.names(folder))
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in islice(entries, _MOST_LOCAL_NAMES))
    except (OSError, Error):
        return []
