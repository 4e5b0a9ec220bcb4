"""A limit on the size of files stands in for a full disk: the kernel writes what fits, and then refuses."""

import errno
import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import pytest
import torch

import tidemill
from cli_support import outcome
from tidemill._cli.main import main
from tidemill._engine.engine import Engine
from tidemill._finetune import dataset, folder, loop, metrics

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # A late import would leave half a .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def errors(result):
    assert result.code == 1 and "Traceback" not in result.err
    return [line for line in result.err.splitlines() if line.startswith(("error", "warning"))]


@pytest.fixture
def saved(command, tmp_path):
    tidemill.save({"w": torch.randn(5000)}, tmp_path / "state.tide")
    assert command("pack", tmp_path / "state.tide", tmp_path / "archive.tide").code == 0
    return {"export": "state.tide", "pack": "state.tide", "unpack": "archive.tide"}


@pytest.mark.parametrize("room", [0, 15_000])
@pytest.mark.parametrize("name", ["export", "pack", "unpack"])
def test_the_old_output_stays(command, saved, tmp_path, name, room):
    (out := tmp_path / "out").write_text("old")
    with room_for(room):
        result = command(name, tmp_path / saved[name], out, "--force")
    assert (result.code, result.err) == (1, f"error: cannot write {out}: File too large\n")
    assert out.read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["archive.tide", "out", "state.tide"]


@pytest.mark.parametrize("room", [0, 3000, 50_000])
def test_an_exported_folder_never_appears(command, finished, model, tmp_path, room):
    with room_for(room):
        result = command("export", finished, tmp_path / "hf", "--tokenizer", model)
    (line,) = errors(result)
    assert line.endswith(f" {tmp_path / 'hf'}: File too large") and not os.listdir(tmp_path)


@pytest.fixture(scope="module")
def finished(train_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(train_flags(out=out, steps=2)) == 0
    return out


@pytest.mark.parametrize(
    ("owner", "writer", "path"),
    [
        (folder.RunFolder, "mark", "run.json"),
        (dataset, "load_corpus", "cache/"),
        (metrics.Metrics, "add_step", "metrics.jsonl"),
        (metrics.Metrics, "add_checkpoint", "tensorboard/events"),
        (loop.Loop, "run", "checkpoints/"),
        (Engine, "save_pretrained", "model:"),
        (Engine, "write_trace", "trace.json"),
    ],
)
def test_a_run_names_the_file_and_resumes(
    command, train_flags, finished, out, monkeypatch, owner, writer, path
):
    real = getattr(owner, writer)
    room = {"checkpoints/": 20_000, "model:": 3000}.get(path, 10)

    def cramped(*arguments, **named):
        with room_for(room):
            return real(*arguments, **named)

    flags = train_flags(out=out, steps=2, tensorboard=True, trace=out / "trace.json")
    with monkeypatch.context() as patch:
        patch.setattr(owner, writer, cramped)
        (line,) = errors(command(*flags))
    assert f"{out}/{path}" in line and line.endswith("File too large")
    assert not [*out.rglob("*.partial"), *out.glob("trace.json")]
    assert (out / "model").exists() == (path == "trace.json")
    for log in out.glob("metrics.jsonl"):
        assert all(json.loads(text) for text in log.read_text().splitlines())
    assert command(*flags).code == 0
    assert outcome(out) == outcome(finished)


def test_a_disk_that_reports_only_when_synced(command, saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.EDQUOT, "")

    monkeypatch.setattr(os, "fsync", full)
    result = command("export", tmp_path / "state.tide", tmp_path / "out")
    assert result.err == f"error: cannot write {tmp_path / 'out'}: Disk quota exceeded\n"
    assert not (tmp_path / "out").exists()


_NO_ROOM = "error: cannot write standard output: No space left on device"


def test_standard_output_of_every_command(command, saved, train_flags, finished, model, tmp_path):
    for arguments in (
        *([name, tmp_path / source, tmp_path / name] for name, source in saved.items()),
        ["inspect", finished],
        ["verify", finished, "--json"],
        ["plan", "--model", model, "--device", "cpu", "--tflops", 1],
        ["cost", "--parameters", "7B"],
        train_flags(out=finished, steps=2),
        ["train", "--help"],
        ["pack", "-h"],
        ["--version"],
        [],
    ):
        with open("/dev/full", "w") as full, redirect_stdout(full):
            assert errors(command(*arguments)) == [_NO_ROOM]


def test_python_adds_nothing_at_exit():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "tidemill", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=environment)
    assert (done.returncode, done.stderr) == (1, f"{_NO_ROOM}\n")
