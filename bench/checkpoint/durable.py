"""The time until a save is durable, beside a warm safetensors and the fastest raw write of the same bytes."""

import mmap
import os
import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.checkpoint.limits import MIB
from bench.checkpoint.savers import Safetensors, Saver, Tidemill, Uncompressed, timed
from bench.checkpoint.workload import Workload
from bench.report import table, target


class RawWriter(NamedTuple):
    """Direct I/O from huge pages, into a file that is allocated beforehand."""

    in_flight: int
    mebibytes: int
    syncs_meanwhile: bool = False

    def __str__(self) -> str:
        return f"{self.in_flight} x {self.mebibytes} MiB{', syncing meanwhile' * self.syncs_meanwhile}"

    def write(self, path: Path, contents: memoryview) -> None:
        size = self.mebibytes * MIB
        written = threading.Event()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, len(contents))

        def write_at(offset: int) -> int:
            return os.pwrite(descriptor, contents[offset : offset + size], offset)

        def sync() -> None:
            while self.syncs_meanwhile and not written.wait(0.02):
                os.fdatasync(descriptor)

        with ThreadPoolExecutor(1) as syncer, ThreadPoolExecutor(self.in_flight) as writers:
            syncing = syncer.submit(sync)
            try:
                assert sum(writers.map(write_at, range(0, len(contents), size))) == len(contents)
            finally:
                written.set()
            syncing.result()
        os.fsync(descriptor)
        os.close(descriptor)


RAW_WRITERS = [RawWriter(8, 4), RawWriter(4, 16), RawWriter(4, 4, syncs_meanwhile=True)]


def _stored_bytes(folder: Path) -> memoryview:
    """The largest file in the folder, padded to whole pages."""
    path = max(folder.rglob("*.tide"), key=lambda each: each.stat().st_size)
    size = path.stat().st_size
    memory = mmap.mmap(-1, size + -size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    with path.open("rb") as file:
        assert file.readinto(memory) == size
    return memoryview(memory)


def _save(saver: Saver, step: int) -> float:
    return timed(saver.save, step) + timed(saver.wait)


def _remove(folder: Path) -> None:
    """Leaves the disk with nothing to do, so that nobody pays for the writer before."""
    shutil.rmtree(folder)
    os.sync()


def compare(work: Workload, folder: Path, repeats: int) -> None:
    """The writers take turns, so that a slow spell of the disk hits them alike."""
    peer = Safetensors(folder / "peer", work.model, work.optimizer)
    ours = [kind(folder / kind.__name__, work.model, work.optimizer) for kind in (Tidemill, Uncompressed)]
    stored = {}
    for saver in ours:
        # These are the times of a run under way, whose first saves have shown that lazy ones are safe.
        for _ in range(2):
            shutil.rmtree(saver.folder, ignore_errors=True)
            saver.save(0)
            work.update()
            saver.wait()
        stored[saver.name] = _stored_bytes(saver.folder)
        _remove(saver.folder)
    times = defaultdict(list)
    for step in range(1, repeats + 1):
        # The second save gets the pages of the cache that the first has just given up. The faster one counts.
        both = []
        for _ in range(2):
            both.append(_save(peer, step))
            _remove(peer.folder)
        times[peer.name].append(min(both))
        for saver in ours:
            times[saver.name].append(_save(saver, step))
            assert saver.last.stats.lazy
            _remove(saver.folder)
            for raw in RAW_WRITERS:
                (folder / "raw").mkdir()
                seconds = timed(raw.write, folder / "raw" / "bytes", stored[saver.name])
                times[f"the bytes of {saver.name}, {raw}"].append(seconds)
                _remove(folder / "raw")
    for saver in ours:
        saver.close()

    result = {name: median(seconds) for name, seconds in times.items()}
    table(
        "Until durable, beside a warm safetensors and raw direct writes",
        ["", f"seconds, median of {repeats}", "least", "most"],
        [(name, result[name], min(seconds), max(seconds)) for name, seconds in times.items()],
    )
    target("to durable / a warm safetensors'", result[Tidemill.name] / result[peer.name], at_most=0.85)
    for saver in ours:
        best = min(result[f"the bytes of {saver.name}, {raw}"] for raw in RAW_WRITERS)
        size = f"{len(stored[saver.name]) / 1e9:.2f} GB"
        target(f"{saver.name} / the best raw write of its {size}", result[saver.name] / best, at_most=1.1)
