"""What the benchmarks share: tables in Markdown, the verdict on a target, and the machine's description."""

import argparse
import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

RESULTS = Path(__file__).parent.parent / "build" / "bench"


def machine(*packages: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"]
    return ", ".join(parts + [f"{name} {version(name)}" for name in packages])


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
    print(flush=True)


def target(
    name: str, measured: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    met = (at_least is None or measured >= at_least) and (at_most is None or measured <= at_most)
    bound = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {name}: {measured:.4g} ({bound})", flush=True)


def figure(name: str, measured: float) -> None:
    """For the table of `make gpu-check`, where there is no target."""
    print(f"figure {name}: {measured:.4g}", flush=True)


def unmeasured(name: str, reason: str) -> None:
    print(f"FAILED {name}: {reason}", flush=True)


def gpu_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to rehearse on the simulated GPU")
    return parser


def has_gpu(benchmark: str) -> bool:
    import torch

    if not torch.cuda.is_available():
        print(f"{benchmark}: there is no GPU here, so nothing was measured.")
        return False
    print(f"{torch.cuda.get_device_name()}, {machine('torch', 'transformers')}")
    return True


def record(name: str, figures: object) -> None:
    """Keeps a benchmark's figures as JSON."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(figures, indent=1))
