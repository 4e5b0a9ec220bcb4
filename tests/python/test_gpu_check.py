"""The verdict of `make gpu-check`, from lines as the benchmarks print them."""

import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
check = runpy.run_path(ROOT / "scripts/gpu_check.py")
report = runpy.run_path(ROOT / "bench/report.py")


@pytest.mark.parametrize(
    ("say", "on_hardware", "simulated"),
    [
        (lambda: report["target"]("speed", 2, at_least=1), True, True),
        (lambda: report["figure"]("speed", 2), True, True),
        (lambda: report["target"]("speed", 2, at_most=1), False, True),
        (lambda: report["unmeasured"]("a peer", "it raised"), False, False),
    ],
    ids=["met", "a figure", "missed", "unmeasured"],
)
def test_a_missed_or_unmeasured_target_fails_its_stage(say, on_hardware, simulated, capsys):
    say()
    output = capsys.readouterr().out
    passed, rows = check["judge"]("stage", 0, 1, output, simulated=False)
    assert (passed, len(rows)) == (on_hardware, 2)
    assert check["judge"]("stage", 0, 1, output, simulated=True)[0] == simulated


def test_a_stage_is_ended_at_its_limit(tmp_path):
    status = check["run"]([sys.executable, "-c", "import time; time.sleep(60)"], tmp_path / "log", 1)
    assert check["judge"]("stage", status, 1, "", simulated=False) == (False, [("stage", "1 s", "TIMED OUT")])
