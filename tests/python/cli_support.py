"""What the tests of the commands share. It is a module of its own so that forked runs can import it."""

import itertools
import json
import os
import signal
import sys

from safetensors.torch import load_file

from tidemill._cli.main import main

_FILE_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.truncate", "shutil.rmtree")


def as_flags(options):
    """`batch_size=4` is `--batch-size 4`; True is a bare flag, and None leaves the flag out."""
    flags = []
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values] * (values is not None):
            flags += ["--" + name.replace("_", "-")] + [str(value)] * (value is not True)
    return flags


def everything(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def outcome(out):
    """All that must be the same however often a run was interrupted."""
    lines = [
        {key: line.get(key) for key in ("step", "loss", "grad_norm", "lr", "eval_loss")}
        for line in metrics(out)
    ]
    return lines, weights(out / "model")


def weights(folder):
    return {name: value.numpy().tobytes() for name, value in load_file(folder / "model.safetensors").items()}


def run_in_child(arguments, log, killed_at=None):
    """With `killed_at`, sends itself SIGKILL just before that many of Python's changes to files in --out."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    out = arguments[arguments.index("--out") + 1]
    changes = itertools.count(1)

    def watch(event, details):
        changing = event in _FILE_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if changing and str(details[0]).startswith(out) and next(changes) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    if killed_at:
        sys.addaudithook(watch)
    sys.exit(main(arguments))
