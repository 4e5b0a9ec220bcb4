"""`tidemill train` under the real torchrun, on two hosts that are network namespaces."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import typer
from frameworks.train_ranks import assert_alike, usual_flags
from torch.distributed.run import get_args_parser

from cli_support import as_flags, metrics
from tidemill._cli.train import train


def unshare():
    """Root may lack the capability, as in a container, and others may lack user namespaces."""
    for user in ([], ["--user", "--map-root-user"]):
        command = ["unshare", *user, "--net", "--uts"]
        if (tried := subprocess.run([*command, "true"], capture_output=True, text=True)).returncode == 0:
            return command
    raise AssertionError(f"this test needs network namespaces, or else --deselect: {tried.stderr}")


def test_two_hosts_equal_one_process_and_stop_cleanly_when_one_torchrun_is_signalled(command, tmp_path):
    flags, out = usual_flags(tmp_path) | {"eval_every": 1, "lr": 0.001}, tmp_path / "run"
    endless = ["-m", "tidemill", "train", *as_flags(flags | {"out": out, "steps": 100_000, "timeout": "1m"})]
    script = [Path(__file__).with_name("two_hosts.sh"), tmp_path, sys.executable, *endless]
    hosts = subprocess.Popen([*unshare(), *script], env=os.environ | {"OMP_NUM_THREADS": "1"})
    try:
        deadline = time.monotonic() + 300
        while not any(out.glob("checkpoints/*-step-2")) and hosts.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        if hosts.poll() is None:
            os.kill(int((tmp_path / "node1.pid").read_text()), signal.SIGTERM)
        assert hosts.wait(120) == 0
    finally:
        hosts.terminate()
    first, second = ((tmp_path / f"node{node}.log").read_text() for node in (0, 1))
    assert "rank 1 has had SIGTERM" in first, first + second
    step = len(metrics(out))
    assert f"Stopped at step {step} of" in first and "held-out" not in second

    # Every step brought the other host's half of the weights over the wire.
    received = json.loads((tmp_path / "link.json").read_text())[0]["stats64"]["rx"]["bytes"]
    assert received > step * (flags["model"] / "model.safetensors").stat().st_size / 2

    for folder in (out, tmp_path / "alone"):
        result = command("train", *as_flags(flags | {"out": folder, "steps": step + 1}))
        assert result.code == 0 and (f"resuming from step {step} " in result.err) == (folder == out)
    # The signal may have come during that step's evaluation, which is then left out.
    assert_alike(out, tmp_path / "alone", unevaluated=step)


def test_torchrun_passes_on_every_flag():
    """Its parser refuses a later word that could be short for two of its own flags."""
    app = typer.Typer(add_completion=False)
    app.command()(train)
    flags = [name for flag in typer.main.get_command(app).params for name in flag.opts + flag.secondary_opts]
    assert "--timeout" in flags
    words = ["train", *flags, *(f"{flag}=1" for flag in flags)]
    assert get_args_parser().parse_args(["-m", "tidemill", *words]).training_script_args == words


def test_torchruns_copies_of_a_command_that_writes_are_refused_but_not_a_ranks_own_child(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/file").write_text("tide")
    pack = [sys.executable, "-m", "tidemill", "pack", tmp_path / "in", tmp_path / "out.tide"]
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "RANK": "0"}
    copy = subprocess.run(pack, env=environment, capture_output=True, text=True, start_new_session=True)
    assert copy.returncode == 2 and "torchrun has started it 2 times" in copy.stderr
    subprocess.run(pack, env=environment, check=True)
    assert (tmp_path / "out.tide").exists()
