"""`make gpu-check`: builds, runs the GPU tests and then the benchmarks, and prints one table.

It installs nothing, and uses this Python as it is. The exit status is 1 if a test fails, or a target is
missed or could not be measured.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A stage ends within this, and the first one's share includes the build.
STAGE_SECONDS = 480
TIMED_OUT = 124


@dataclass(frozen=True)
class Stage:
    arguments: str
    # Added on the simulator, to make the work small.
    rehearsal: str = "--small"

    @property
    def is_test(self) -> bool:
        return self.arguments.startswith("-m pytest")


# These have no GPU test, and import packages that a GPU host need not have.
IGNORED = " ".join(
    f"--ignore tests/python/checkpoint/test_{name}.py" for name in ("configs", "tensor_subclasses")
)
STAGES = {
    "save-tests": Stage(
        f"-m pytest -q -m gpu tests/python/codec tests/python/checkpoint {IGNORED}",
        "-k test_fence_makes_any_write_safe",
    ),
    "train-tests": Stage(
        # A host that lacks PEFT fails LoRA's tests, and still runs the others.
        "-m pytest -q -m gpu --continue-on-collection-errors tests/python/engine tests/python/cli",
        "-k test_the_layer_loop",
    ),
    "codec": Stage("-m bench.codec.gpu"),
    "checkpoint": Stage("-m bench.checkpoint.saving --device cuda --parts save --repeats 1"),
    "train": Stage("-m bench.engine.gpu_train"),
    "engine": Stage("-m bench.engine.gpu --part peers"),
    "engine-7b": Stage("-m bench.engine.gpu --part large"),
}

Row = tuple[str, str, str]


def run(command: Sequence[str], log: Path, seconds: float) -> int:
    """Shows the output as it comes, and keeps it. `timeout` also ends the command's children."""
    limited = ["timeout", "--kill-after=5", str(max(1, int(seconds))), *command]
    with (
        subprocess.Popen(limited, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child,
        log.open("wb") as file,
    ):
        for line in child.stdout or ():
            file.write(line)
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    return child.returncode


def judge(name: str, status: int, seconds: float, output: str, *, simulated: bool) -> tuple[bool, list[Row]]:
    """Whether the stage passed, and its rows. A simulation's speeds mean nothing, so they are left out."""
    verdict = (
        "ended well" if status == 0 else "TIMED OUT" if status == TIMED_OUT else f"FAILED, status {status}"
    )
    rows = [(name, f"{seconds:.0f} s", verdict)]
    passed = status == 0
    for word, what, figure in re.findall(r"^(met|MISSED|FAILED|figure) +(.*?): (.*)$", output, re.M):
        if simulated and word != "FAILED":
            rows.append((what, "", "simulated, so not judged"))
            continue
        rows.append((what, figure, "" if word == "figure" else word))
        passed &= word in ("met", "figure")
    return passed, rows


def build(folder: str, logs: Path) -> None:
    configure = ["cmake", "-S", ".", "-B", folder, "-DTIDEMILL_PYTHON=ON"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_PREFIX_PATH={ROOT / 'offline-deps'}"]
    compile_ = ["cmake", "--build", folder, "-j", str(len(os.sched_getaffinity(0)))]
    for command in (configure, compile_):
        if run(command, logs / "build.log", STAGE_SECONDS) != 0:
            sys.exit("The build failed.")
    probe = "import sys, tidemill._core, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe], check=False).returncode != 0:
        sys.exit("The build is done, but PyTorch sees no GPU here, so no GPU test or benchmark ran.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--simulated", action="store_true", help="rehearse at small sizes")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; there are {', '.join(STAGES)}")

    logs = Path(os.environ.get("OUT") or ROOT / "build/gpu")
    logs.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=path, PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
    start = time.monotonic()
    build("build/dev" if args.simulated else "build/gpu", logs)

    rows: list[Row] = []
    failed: list[Stage] = []
    for name, stage in STAGES.items():
        if args.stages and name not in args.stages:
            continue
        if not stage.is_test and any(each.is_test for each in failed):
            rows.append((name, "", "not run, since a test failed"))
            continue
        command = [sys.executable, *stage.arguments.split(), *(stage.rehearsal.split() * args.simulated)]
        log = logs / f"{name}.log"
        status = run(command, log, STAGE_SECONDS - (time.monotonic() - start))
        seconds, start = time.monotonic() - start, time.monotonic()
        passed, more = judge(name, status, seconds, log.read_text(errors="replace"), simulated=args.simulated)
        rows += more
        failed += [] if passed else [stage]

    table = "| Check | Figure | Verdict |\n|---|---|---|\n" + "".join(
        f"| {' | '.join(row)} |\n" for row in rows
    )
    (logs / "table.md").write_text(table)
    print(f"\n{table}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
