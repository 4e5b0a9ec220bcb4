"""Recognises images, audio and video in a row. Training on such a row's text alone would teach guessing."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tidemill._finetune.data.findings import Finding, Place

_KIND = r"(image|img|picture|photo|screenshot|video|audio)s?"
# As in `images`, `image_2`, and what a processor returns.
_MEDIA = re.compile(
    rf"{_KIND}(_?\d+|_(bytes|base64|b64|data|list|array|grid_thw))?"
    r"|pixel_values\w*|input_features|jpe?g|png|wav|mp[34]"
)
# Beside a plain text, such as an article, these only say where it came from.
_LINK = re.compile(rf"{_KIND}_?(url|uri|link|path|file|filename|filepath)s?")
# These take a look at the value: `query_image` holds a picture, and `docker_image` does not.
_PERHAPS = re.compile(rf"\w+_{_KIND}|{_KIND}_(name|id)s?")
_URL_OR_BASE64 = re.compile(r"https?://|[A-Za-z0-9+/]{200}")
# What these hold shows in its suffix. `file_name` is the column of the Hub's image and audio folders.
_FILE = re.compile(r"file_?(name|path)s?|files?|paths?|media|attachments?")
_MEDIA_FILE = re.compile(
    r"(?is)data:(image|audio|video)/.*"
    r"|.*\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)(['\"]\])?"
)
_NOTHING = ("", "[]", "{}", "null", "none", "nan", "n/a", "[null]", "[none]", "true", "false")


def refusal(what: str) -> str:
    return f"{what} holds an image, audio or video, and train learns only text"


@lru_cache(1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().casefold())


def may_hold_media(name: str) -> bool:
    return any(pattern.fullmatch(_folded(name)) for pattern in (_MEDIA, _LINK, _PERHAPS))


def _is_filled(value: object) -> bool:
    """A number alone is a count or a flag. Rows without an image have a null, or a list of nulls."""
    if isinstance(value, str):
        return value.strip()[:8].lower() not in _NOTHING and not value.strip().isdigit()
    if isinstance(value, list | tuple):
        return any(isinstance(item, int | float) or _is_filled(item) for item in value)
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    return isinstance(value, bytes) and bool(value)


def _is_media_value(value: object, *, files: bool) -> bool:
    if isinstance(value, str):
        return (files or value.startswith("data:")) and bool(_MEDIA_FILE.fullmatch(value.strip()))
    if isinstance(value, list | tuple):
        return any(_is_media_value(item, files=files) for item in value)
    if not isinstance(value, dict):
        return False
    # The two ways in which `datasets` stores them.
    if value.keys() == {"bytes", "path"} or {"array", "sampling_rate"} <= value.keys():
        return _is_filled(value)
    return files and any(_is_media_value(item, files=True) for item in value.values())


def _holds_media(name: str, value: object, links: bool) -> bool:
    if _MEDIA.fullmatch(name) or (links and _LINK.fullmatch(name)):
        return _is_filled(value)
    if not (links and _PERHAPS.fullmatch(name)):
        return _is_media_value(value, files=bool(_FILE.fullmatch(name)))
    return _is_media_value(value, files=True) or any(
        isinstance(item, bytes) or (isinstance(item, str) and _URL_OR_BASE64.match(item))
        for item in (value if isinstance(value, list) else [value])
    )


def media_keys(fields: Mapping[Any, object], *, links: bool = True) -> list[str]:
    """The columns of a row, or the keys of a message or of a part, that hold an image, audio or video."""
    return [str(key) for key, value in fields.items() if _holds_media(_folded(str(key)), value, links)]


def refuse_media(fields: Mapping[Any, object], kind: str, place: Place, *, links: bool = True) -> list[str]:
    """Returns the keys that it refused. `kind` is what the error calls a key."""
    names = media_keys(fields, links=links)
    for name in names:
        cure = f"remove those rows, or remove the {kind} if the text makes sense without it"
        place.say(Finding("error", refusal(f"the {kind} {name[:40]!r}"), cure))
    return names
