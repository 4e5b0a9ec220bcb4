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
_CASES = {
    "deferred": (_SMALL, "--seq-len 128 --batch-size 2"),
    "streaming": (_SMALL, "--seq-len 128 --batch-size 2 --update streaming"),
    "frozen": (_SMALL, "--seq-len 128 --batch-size 2 --freeze *.mlp.*"),
    "bfloat16": (_SMALL, "--seq-len 64 --batch-size 1 --dtype bfloat16"),
    "long": ("distilbert/distilgpt2", "--seq-len 512 --batch-size 2"),
}
# Small enough that a save fills it on any disk, so that the plan's whole figure is put to the test.
_STAGING = ["--staging-memory", "128MiB"]
_COMMAND = [sys.executable, "-m", "tidemill"]


def _peak_bytes(arguments: list[str]) -> int:
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(_COMMAND + arguments, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_maxrss * 1024


def _measure(model: str, flags: str) -> tuple[int, int, int]:
    """The plan's bytes, and the peaks of a run that loads, saves and exports, and of one that resumes it."""
    shared = ["--model", model, "--device", "cpu", *flags.split(), *_STAGING]
    plan = json.loads(subprocess.check_output([*_COMMAND, "plan", "--json", *shared]))
    with tempfile.TemporaryDirectory() as folder:
        words = random.Random(0).choices(["tide", "mill", "turns", "the", "and", "grinds"], k=20_000)
        Path(folder, "data.txt").write_text(" ".join(words))
        train = ["train", *shared, "--data", f"{folder}/data.txt", "--out", f"{folder}/run"]
        train += ["--save-every", "1", "--keep", "1", "--max-grad-norm", "0" if "streaming" in flags else "1"]
        first, resumed = (_peak_bytes([*train, "--steps", steps]) for steps in ("2", "3"))
    parts = ("host", "staging", "kept_activation", "kept_weight")
    return sum(plan[f"{part}_bytes"] for part in parts), first, resumed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=_CASES)
    rows, errors = [], []
    for name in parser.parse_args().case or _CASES:
        model, flags = _CASES[name]
        planned, *peaks = _measure(model, flags)
        errors.append(planned / max(peaks) - 1)
        sizes = [f"{size / 2**20:,.0f}" for size in (planned, *peaks)]
        rows.append([model.split("/")[1], f"`{flags}`", *sizes, f"{errors[-1]:+.1%}"])
    print(report.machine("torch", "transformers"))
    report.table("Host memory in MiB", ["Model", "Flags", "Plan", "Peak", "Peak, resumed", "Error"], rows)
    report.target("the plan's largest error", max(map(abs, errors)), at_most=0.1)


if __name__ == "__main__":
    main()
