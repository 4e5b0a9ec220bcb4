"""Holds what a run will write against the free space of its folders, which need not exist yet."""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tidemill import Error
from tidemill._cli.units import format_size
from tidemill._finetune.options import Options

Need = tuple[Path, int]


class Shortage(NamedTuple):
    folder: Path
    needed: int
    free: int


def striped(folders: Sequence[Path], size: int) -> list[Need]:
    return [(folder, size // len(folders)) for folder in folders] if size else []


def shortages(needs: Iterable[Need]) -> list[Shortage]:
    """Folders on one file system share its space, and go by the name of the first."""
    by_device: dict[int, Shortage] = {}
    for folder, size in needs:
        try:
            existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
            device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        except OSError as error:
            raise Error(f"cannot find the free space of {folder}: {error.strerror}") from None
        first = by_device.get(device, Shortage(folder, 0, free))
        by_device[device] = first._replace(needed=first.needed + size)
    return [each for each in by_device.values() if each.needed > each.free]


def lack_of_space(options: Options, saved_bytes: int, offloaded_bytes: int) -> str | None:
    """Only a warning, since compression varies and a short run never has that many checkpoints."""
    needs = [(options.out, saved_bytes), *striped(options.offload_dir, offloaded_bytes)]
    for folder, needed, free in shortages(needs):
        if folder == options.out:
            state = ", with the offloaded state," if needed > saved_bytes else ""
            return (
                f"checkpoints and the model{state} may take {format_size(needed)}, but {folder} has "
                f"{format_size(free)} free; make room or lower --keep"
            )
    return None
