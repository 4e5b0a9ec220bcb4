"""Peak memory and time of `tidemill convert`, beside PyTorch's own ways. Each runs in a new process."""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import tidemill
from bench.checkpoint.limits import MIB, _reset_peak, _status
from bench.checkpoint.savers import drop_from_cache
from bench.checkpoint.workload import scratch_folder
from bench.report import machine, table, target
from tidemill._cli.main import main as command

LARGEST_MIB = 256
NAMES = {"torch.save": "state.pt", "DCP": "state.dcp", "tidemill": "state"}


def make_inputs(folder: Path, gib: float) -> None:
    layers = max(1, round((gib * 1024 - LARGEST_MIB) / 64))
    state = {"embedding": torch.randn(LARGEST_MIB * 64, 4096)}
    state |= {f"layers.{index}.weight": torch.randn(4096, 4096) for index in range(layers)}
    torch.save(state, folder / NAMES["torch.save"])
    with warnings.catch_warnings(action="ignore"):
        dcp_save(state, checkpoint_id=folder / NAMES["DCP"], no_dist=True)
    with tidemill.Checkpointer(folder / NAMES["tidemill"], staging_bytes=64 * MIB) as checkpointer:
        checkpointer.save(1, state)


def convert(source: Path, out: Path) -> None:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        if command(["convert", str(source), str(out)]):
            raise RuntimeError("the conversion failed")


def load_and_save(source: Path, out: Path) -> None:
    torch.save(torch.load(source, weights_only=True), out)


def measure(way: Callable[[Path, Path], object], source: Path, out: Path) -> tuple[float, int, int]:
    """Seconds until the output is on disk, and the peaks of its own and of resident memory, in MiB."""
    warnings.simplefilter("ignore")
    own, done = [_status("RssAnon")], threading.Event()

    def sample() -> None:  # The kernel keeps a peak only of the total, which includes cached pages of files.
        while not done.wait(0.005):
            own.append(_status("RssAnon"))

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    before, began = _reset_peak(), time.perf_counter()
    way(source, out)
    os.sync()
    seconds = time.perf_counter() - began
    done.set()
    sampler.join()
    return seconds, round(max(own) - own[0]), round(_status("VmHWM") - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=3, help="the size of the state")
    gib = parser.parse_args().gib
    print(machine("torch"))
    ways: list[tuple[str, str, str, Callable[[Path, Path], object]]] = [
        ("torch.save", "torch.save", "torch.load, torch.save", load_and_save),
        ("torch.save", "DCP", "torch_save_to_dcp", format_utils.torch_save_to_dcp),
        ("DCP", "torch.save", "dcp_to_torch_save", format_utils.dcp_to_torch_save),
        *((source, to, "tidemill convert", convert) for source in NAMES for to in NAMES if source != to),
    ]
    rows, peaks = [], []
    with (
        tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(make_inputs, folder := Path(scratch), gib).result()
        for source, to, name, way in ways:
            os.sync()
            drop_from_cache(folder)
            (folder / "out").mkdir()
            seconds, peak, resident = pool.submit(
                measure, way, folder / NAMES[source], folder / "out" / NAMES[to]
            ).result()
            shutil.rmtree(folder / "out")
            rows.append([source, to, name, seconds, peak, resident])
            peaks += [peak] * (way is convert)
    table(
        f"{gib:g} GiB of float32, whose largest tensor has {LARGEST_MIB} MiB",
        ["from", "to", "with", "seconds", "own memory, MiB", "resident, MiB"],
        rows,
    )
    target("convert's own memory beyond the largest tensor, MiB", max(peaks) - LARGEST_MIB, at_most=128)


if __name__ == "__main__":
    main()
