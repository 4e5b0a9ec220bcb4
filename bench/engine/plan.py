"""`tidemill plan`'s host memory against the peak of real `tidemill train` processes."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import report

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHORT = "--seq-len 128 --batch-size 2"
_ONE_ROW = "--seq-len 64 --batch-size 1"
# A model without a slash is one of bench.engine.random_models. Each run has a folder of its own to work in.
_CASES = {
    "deferred": (_SMALL, _SHORT),
    "streaming": (_SMALL, f"{_SHORT} --update streaming"),
    "frozen": (_SMALL, f"{_SHORT} --freeze *.mlp.*"),
    "bfloat16": (_SMALL, f"{_ONE_ROW} --dtype bfloat16"),
    "long": ("distilbert/distilgpt2", "--seq-len 512 --batch-size 2"),
    "lora": (_SMALL, f"{_SHORT} --lora-rank 16"),
    "lora-1b": ("llama-1b", f"{_ONE_ROW} --lora-rank 16"),
    "mxfp4": ("gpt-oss-mxfp4-1b", f"{_ONE_ROW} --lora-rank 16"),
    "disk": (_SMALL, f"{_SHORT} --offload-dir offload --host-memory 2.5GiB"),
    "disk-400m": ("llama-400m", f"{_ONE_ROW} --offload-dir offload --host-memory 2.5GiB"),
    "disk-lora": ("llama-1b", f"{_ONE_ROW} --lora-rank 16 --offload-dir offload --host-memory 3.5GiB"),
}
# Small enough that a save fills it on any disk, so that the plan's whole figure is put to the test.
_STAGING = ["--staging-memory", "128MiB"]
_COMMAND = [sys.executable, "-m", "tidemill"]


def _peak_bytes(arguments: list[str], folder: str) -> int:
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(_COMMAND + arguments, stdout=log, stderr=log, cwd=folder)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_maxrss * 1024


def _measure(model: str, flags: str, folder: str) -> tuple[int, int, int]:
    """The plan's bytes, and the peaks of a run that loads, saves and exports, and of one that resumes it."""
    if "/" not in model:
        # In a process of its own, since a child's peak starts from its parent's size.
        maker = [sys.executable, "-m", "bench.engine.random_models", model, f"{folder}/{model}"]
        subprocess.run([*maker, "--tokenizer", _SMALL], check=True)
    shared = ["--model", model, "--device", "cpu", *flags.split(), *_STAGING]
    plan = json.loads(subprocess.check_output([*_COMMAND, "plan", "--json", *shared], cwd=folder))
    words = random.Random(0).choices(["tide", "mill", "turns", "the", "and", "grinds"], k=20_000)
    Path(folder, "data.txt").write_text(" ".join(words))
    train = ["train", *shared, "--data", "data.txt", "--out", "run"]
    train += ["--save-every", "1", "--keep", "1", "--max-grad-norm", "0" if "streaming" in flags else "1"]
    first, resumed = (_peak_bytes([*train, "--steps", steps], folder) for steps in ("2", "3"))
    parts = ("host", "staging", "kept_activation", "kept_weight")
    return sum(plan[f"{part}_bytes"] for part in parts), first, resumed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=_CASES)
    parser.add_argument("--scratch", type=Path, help="where the files go; it must not be held in memory")
    arguments, rows, errors = parser.parse_args(), [], []
    for name in arguments.case or _CASES:
        model, flags = _CASES[name]
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            planned, *peaks = _measure(model, flags, os.path.abspath(folder))
        errors.append(planned / max(peaks) - 1)
        sizes = [f"{size / 2**20:,.0f}" for size in (planned, *peaks)]
        rows.append([model.rpartition("/")[2], f"`{flags}`", *sizes, f"{errors[-1]:+.1%}"])
    print(report.machine("torch", "transformers"))
    report.table("Host memory in MiB", ["Model", "Flags", "Plan", "Peak", "Peak, resumed", "Error"], rows)
    report.target("the plan's largest error", max(map(abs, errors)), at_most=0.1)


if __name__ == "__main__":
    main()
