"""Runs a framework's training with each way of saving, and compares the stalls and the whole runs.

A stall is the time in the framework's call to save, plus all that training waits for that save later.
"""

import argparse
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from bench.checkpoint.workload import MODEL, Workload, scratch_folder
from bench.report import machine, table, target
from tidemill._checkpoint import pending

STEPS, SAVE_EVERY = 8, 2  # The last save has no step after it, so it counts only in the whole run.
ROWS = 2  # Of 256 tokens, for each rank in each step.


class Clock:
    """One rank's stalls. tidemill's fences are counted without the caller's help."""

    def __init__(self) -> None:
        self.stalls: list[float] = []
        self.run_seconds = 0.0
        self._timing = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the training and the wait for its last save, but not the set-up."""
        with mock.patch.object(pending, "fence_all", self.waiting()(pending.fence_all)):
            start = time.perf_counter()
            yield
            self.run_seconds = time.perf_counter() - start

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around the framework's call to save."""
        self.stalls.append(0.0)
        with self.waiting():
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a later wait for the last save."""
        nested, self._timing, start = self._timing, True, time.perf_counter()
        try:
            yield
        finally:
            self._timing = nested
            if self.stalls and not nested:
                self.stalls[-1] += time.perf_counter() - start


# Trains for STEPS steps, and saves into the folder after every SAVE_EVERY.
Run: TypeAlias = Callable[[Path, Clock], None]


def pretrained() -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()


def rows() -> list[dict[str, torch.Tensor]]:
    """Enough for two ranks, from the text that the other checkpoint benchmarks train on."""
    return [{"input_ids": row, "labels": row} for row in Workload().text.split(256)[: 2 * ROWS * STEPS]]


def _rank(rank: int, ranks: int, port: int, run: Run, folder: Path, results: Any) -> None:
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    place |= {"MASTER_PORT": port, "OMP_NUM_THREADS": threads}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(threads)
    run(folder, clock := Clock())
    results.put((clock.stalls, clock.run_seconds))


def _measure(run: Run, ranks: int, folder: Path) -> tuple[float, float, float]:
    """The slowest rank's steady stall, first stall and whole run. Each run has fresh processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank, (ranks, port, run, folder, results), nprocs=ranks)
    stalls, wholes = zip(*(results.get() for _ in range(ranks)), strict=True)
    first, *steady, _ = map(max, zip(*stalls, strict=True))
    shutil.rmtree(folder)
    os.sync()  # Or the next run would pay for what this one left unwritten.
    return median(steady), first, max(wholes)


def compare(title: str, packages: list[str], theirs: Mapping[str, Run], ours: Run, ranks: int = 1) -> None:
    """Each run must be a function that can be pickled. `--only TEXT` selects comparisons by their titles."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default="")
    if parser.parse_args().only not in title:
        return
    print(machine("torch", *packages))
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        runs = {**theirs, "tidemill": ours}
        found = {name: _measure(run, ranks, Path(scratch, "run")) for name, run in runs.items()}
    header = ["", "stall", "first stall", "whole run"]
    table(f"{title}, in seconds", header, [(name, *figures) for name, figures in found.items()])
    for name in theirs:
        target(f"{title}: stall / that of {name}", found["tidemill"][0] / found[name][0], at_most=0.1)
