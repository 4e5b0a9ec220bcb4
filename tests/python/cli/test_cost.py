import json
import subprocess
import sys

import pytest
import torch

import tidemill

GIB = 2**30


@pytest.fixture
def cost(command):
    return lambda *flags: json.loads(command("cost", "--json", *flags).out)


def test_it_reproduces_nvidias_published_example(cost):
    small = cost("--parameters", "70B", "--gpus", 8)["blocking"]
    assert (round(small["stored_bytes"] / GIB), round(small["idle_cost"])) == (782, 2203)
    for ratio, saving in ((1.27, 56289), (1.18, 40388)):
        large = cost("--parameters", "405B", "--gpus", 128, "--ratio", ratio)
        assert round(large["blocking"]["idle_cost"]) == 203934
        assert round(large["compressed"]["saving"]) == saving


def test_a_slow_codec_makes_compressed_saving_stall_longer(cost):
    result = cost("--parameters", "70B", "--codec-speed", "0.3125GiB/s")
    assert result["bottleneck"] == "codec"
    assert result["compressed"]["idle_cost"] == pytest.approx(2 * result["blocking"]["idle_cost"])


def test_the_advised_interval_is_close_to_youngs_and_costs_less(cost):
    blocking = cost("--parameters", "70B", "--gpu-mtbf", "8000h")["blocking"]
    young = (2 * blocking["stall_seconds"] * 1000 * 3600) ** 0.5
    assert blocking["advised_interval_seconds"] == pytest.approx(young, rel=0.01)
    assert blocking["advised_cost"] < blocking["total_cost"] + blocking["lost_work_cost"]


def test_a_real_checkpoint_gives_size_and_ratio(cost, tmp_path):
    state = {"weight": torch.randn(512, 512).bfloat16()}
    tidemill.save(state, tmp_path / "one")
    with tidemill.Checkpointer(tmp_path / "many") as checkpointer:
        checkpointer.save(2, {"weight": torch.zeros(8)})
        checkpointer.save(1, state)
    for name in ("one", "many"):
        result = cost("--checkpoint", tmp_path / name)
        assert result["blocking"]["stored_bytes"] == 2**19
        assert result["compressed"]["stored_bytes"] == pytest.approx(
            (tmp_path / "one").stat().st_size, rel=0.01
        )
    scaled = cost("--checkpoint", tmp_path / "one", "--parameters", "1B")
    assert scaled["compressed"]["stored_bytes"] == pytest.approx(
        12e9 / result["assumptions"]["ratio"], rel=0.01
    )


def test_every_flag_is_printed_as_an_assumption(command):
    flags = {word for word in command("cost", "--help").out.split() if word.startswith("--")}
    printed = set(command("cost", "--parameters", "1B").out.split())
    assert flags - printed == {"--checkpoint", "--json", "--help"}


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("", 2, "--parameters 70B"),
        ("--parameters many", 2, "a count such as"),
        ("--parameters 1B --ratio nan", 2, "--ratio"),
        ("--parameters 1B --interval 30", 2, "a time such as"),
        ("--parameters 1B --storage-speed 5", 2, "a speed such as"),
        ("--parameters 1B --gpus 0", 2, "--gpus"),
        ("--parameters 1B --gpu 8", 2, "--gpus"),
        ("--parameters 1T --bytes-per-parameter 1e308", 2, "too large or too small"),
        ("--parameters 1B --ratio 1e-300 --storage-speed 1e-300B/s", 2, "too large or too small"),
        ("--checkpoint no-such-file", 1, "no-such-file"),
    ],
)
def test_a_mistake_gets_one_line(command, flags, code, cause):
    result = command("cost", *flags.split())
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1)
    assert cause in result.err


def test_help_cost_and_early_mistakes_import_no_torch(tmp_path):
    tidemill.save({"weight": torch.randn(64)}, tmp_path / "file")
    code = (
        "import sys; from tidemill._cli.main import main;"
        "codes = [main(line.split()) for line in ('--help', 'cost --checkpoint file', "
        "'train --model m --data missing --out o')];"
        "print(codes, {'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    assert printed.splitlines()[-1] == "[0, 0, 1] set()"


def test_the_module_is_the_same_command():
    result = subprocess.run([sys.executable, "-m", "tidemill", "costs"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
