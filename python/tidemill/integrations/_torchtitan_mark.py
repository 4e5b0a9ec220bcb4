"""Keeps torchtitan's own manager from starting from scratch beside tidemill's checkpoints.

That manager resumes from the highest `step-N` that has a `.metadata` file. It passes over any other in
silence, and deletes it later. A `.metadata` that DCP cannot read makes it stop instead.
"""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidemill._core import Error
from tidemill._storage.location import locate
from tidemill._storage.publish import publishing, sync

_STEP_FOLDER = re.compile(r"step-(0|[1-9]\d*)")
METADATA = ".metadata"
# To pickle, "c" and two lines name a module and a class. So its error quotes the first line.
_TEXT = (
    b"c tidemill wrote these checkpoints, so load them with TidemillCheckpointManager or TidemillReader, "
    b"or turn one into DCP's format with `tidemill convert`\n"
    b"This file only keeps torchtitan from starting from scratch\n"
)


def mark_step(folder: str, storage_options: Mapping[str, Any] | None) -> None:
    """For a folder that is named as torchtitan's are. Its save is committed, so a failure only warns."""
    try:
        if _STEP_FOLDER.fullmatch(folder.rstrip("/").rpartition("/")[2]):
            mark(folder, storage_options)
    except (Error, OSError) as error:
        message = f"{folder} is saved, but has no {METADATA}, so torchtitan's manager will pass over it"
        warnings.warn(f"{message}: {error}", stacklevel=1)


def mark(folder: str, storage_options: Mapping[str, Any] | None) -> None:
    """Leaves a `.metadata` that is there already as it is."""
    place = locate(folder, storage_options)
    if place.storage.exists(file := f"{place.path}/{METADATA}"):
        return
    if place.local:
        Path(place.path).mkdir(exist_ok=True)
        with publishing(Path(file)) as new:
            new.write_bytes(_TEXT)
        sync(Path(place.path).parent)
        return
    from tidemill._storage.object_store import ObjectStore

    store = ObjectStore(folder.rstrip("/"), storage_options or {})
    store.make_folder(place.path)
    upload = store.create(file)
    upload.append(_TEXT)
    upload.finish()
