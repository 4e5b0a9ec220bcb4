"""Prints the table in docs/planning.md of which models fit which machines. It plans, and measures nothing."""

import argparse
import contextlib
import io
import json
import tempfile
from typing import Any

from bench import report
from bench.engine.published import MODELS
from tidemill._cli.main import main as tidemill

MACHINES = {
    "4090, 64 GiB": "--gpu 4090 --host-memory 64GiB",
    "4090, 128 GiB": "--gpu 4090 --host-memory 128GiB",
    "H100, 512 GiB": "--gpu H100 --host-memory 512GiB",
    "H200, 2 TiB": "--gpu H200 --host-memory 2TiB",
}
TRAININGS = {"Full": "", "LoRA": "--lora-rank 16"}


def plan(model: str, machine: str, training: str) -> dict[str, Any]:
    flags = f"{MACHINES[machine]} {TRAININGS[training]} --offload-dir offload --json"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        tidemill(["plan", "--model", model, *flags.split()])
    result: dict[str, Any] = json.loads(printed.getvalue())
    return result


def cell(plan: dict[str, Any]) -> str:
    """Counts only the advice that keeps the training's result."""
    ways = [plan] if plan["fits"] else [each for each in plan["advice"] if each["same_result"]]
    if not ways:
        return "No"
    seconds, on_disk = ways[0]["step_seconds"], ways[0]["offloaded_bytes"]
    time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    return time + (f", {on_disk / 2**30:,.0f} GiB on disk" if on_disk else "")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)
            rows += [
                [name, kind, *(cell(plan(folder, each, kind)) for each in MACHINES)] for kind in TRAININGS
            ]
    report.table("Planned time a step", ["Model", "Training", *MACHINES], rows)


if __name__ == "__main__":
    main()
