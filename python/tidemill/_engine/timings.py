"""Where a step's time went, and the Chrome trace, from the spans that the core records."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from tidemill._core import Error, Span

_TRACKS = ("compute", "upload", "download", "optimizer", "host", "collective")
_FOREGROUND = ("forward", "loss", "backward", "transfer_wait", "update_wait")
_BACKGROUND = ("upload", "download", "collective", "update", "checkpoint_wait")
_COUNTED_AS = {"embed": "forward", "norm": "update"}


def summarise(spans: Iterable[Span], total: float) -> dict[str, float]:
    """The foreground's keys and `other` add up to `total`. `disk_wait` is a part of `transfer_wait`."""
    seconds = dict.fromkeys((*_FOREGROUND, *_BACKGROUND, "disk_wait"), 0.0)
    for span in spans:
        key = span.track if span.track in seconds else _COUNTED_AS.get(span.name, span.name)
        seconds[key] += span.end - span.start
    seconds["transfer_wait"] += seconds["disk_wait"]
    # On a GPU the host may wait while the device is still busy, and that costs nothing.
    left = total
    for key in _FOREGROUND:
        seconds[key] = min(seconds[key], left)
        left -= seconds[key]
    seconds["disk_wait"] = min(seconds["disk_wait"], seconds["transfer_wait"])
    return {"total": total, **seconds, "other": left}


def write_trace(path: str | os.PathLike[str], spans: Iterable[Span]) -> None:
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": index, "args": {"name": track}}
        for index, track in enumerate(_TRACKS)
    ]
    events += (
        {
            "ph": "X",
            "name": span.name,
            "pid": 0,
            "tid": _TRACKS.index(span.track),
            "ts": round(span.start * 1e6, 1),
            "dur": round((span.end - span.start) * 1e6, 1),
            "args": {"layer": span.block - 1} if span.block else {},
        }
        for span in spans
    )
    try:
        Path(path).write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise Error(f"cannot write the trace to {path}: {error.strerror}") from error
