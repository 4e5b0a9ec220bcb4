"""Holds what a run will write against the free space of its folders, which need not exist yet."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tidemill import Error, _core
from tidemill._cli.units import format_size
from tidemill._finetune.options import Options

Need = tuple[Path, int]

_MOMENT_BYTES = 8  # AdamW's two, in float32.


class Shortage(NamedTuple):
    folder: Path
    needed: int
    free: int


def striped(folders: Sequence[Path], size: int) -> list[Need]:
    """Less what an earlier run has left there, which the Engine clears."""
    return [(each, size // len(folders) - _left_in(each)) for each in folders if size]


def shortages(needs: Iterable[Need]) -> list[Shortage]:
    """Folders on one file system share its space, and go by the name of the first."""
    by_device: dict[int, Shortage] = {}
    for folder, size in needs:
        try:
            existing = _existing(folder)
            device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        except OSError as error:
            raise Error(f"cannot find the free space of {folder}: {error.strerror}") from None
        first = by_device.get(device, Shortage(folder, 0, free))
        by_device[device] = first._replace(needed=first.needed + size)
    return [each for each in by_device.values() if each.needed > each.free]


def checkpoint_bytes(options: Options, each: int, trainable: int, *, fresh: bool = True) -> int:
    """The most that checkpoints of `each` raw bytes add to the folder. Differences may save nothing."""
    # An old checkpoint goes only once a new one is durable, and so does the old file of a rewritten one.
    passing = 2 if options.keep_weights or options.differences else 1
    if not fresh:
        return passing * each
    thinned = each - _MOMENT_BYTES * trainable
    return (options.keep + (options.keep_best or 0) + passing) * each + (options.keep_weights or 0) * thinned


def warnings(options: Options, saved_bytes: int, offloaded_bytes: int, score_bytes: int = 0) -> list[str]:
    """Not errors, since compression varies and a short run never has that many checkpoints."""
    state = striped(options.offload_dir, offloaded_bytes)
    found = [
        f"--offload-dir {folder} is on a file system in memory, so it saves none; choose one on a drive"
        for folder, _ in state
        if _is_in_memory(folder)
    ]
    scores = [(options.cache_dir or options.out, score_bytes)] * bool(score_bytes)
    for folder, needed, free in shortages(scores):
        found.append(
            f"the cached scores take {format_size(needed)}, but {folder} has {format_size(free)} free; "
            "make room, choose a --cache-dir on another drive, or lower --top-k"
        )
    for folder, needed, free in shortages(
        [(options.out, saved_bytes), *state, *scores] if saved_bytes else []
    ):
        if folder == options.out:
            others = ["the offloaded state"] * bool(state) + ["the cached scores"] * bool(scores)
            beside = f", with {' and '.join(others)}," if needed > saved_bytes else ""
            found.append(
                f"checkpoints and the model{beside} may take {format_size(needed)}, but {folder} has "
                f"{format_size(free)} free; make room or lower --keep"
            )
    return found


def _left_in(folder: Path) -> int:
    of_ranks = filter(Path.is_dir, folder.glob("rank-*"))
    try:
        return sum(_core.state_file_bytes(str(each).encode().decode()) for each in (folder, *of_ranks))
    except UnicodeEncodeError:
        raise Error(f"cannot keep state in {folder}: its name is not UTF-8") from None


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))


def _is_in_memory(folder: Path) -> bool:
    device = _existing(folder).stat().st_dev
    number = b"%d:%d" % (os.major(device), os.minor(device))
    mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return any(line.split()[2] == number and re.search(rb" - (tmpfs|ramfs) ", line) for line in mounts)
