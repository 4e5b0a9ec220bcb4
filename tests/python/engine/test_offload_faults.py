"""What goes wrong in an offload folder is a clear error, and never reaches a weight or a checkpoint."""

import gc
import os
import re
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest

import tidemill
from engine.tiny import assert_same_bits, plain, tiny_engine

# It needs no PyTorch, so it starts quickly. Its child outlives it, as a DataLoader's worker can.
HOLDER = """
import ctypes, os, sys
from tidemill import _core
state = _core.HostOptimizer([[([4096], True)]], bfloat16=False, betas=(0.9, 0.9), eps=1, weight_decay=0,
    max_grad_norm=None, streaming=False, threads=1, folders=[sys.argv[1]], tiers=[4])
ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))
if os.fork():
    print("ready", flush=True)
sys.stdin.read()
"""


def flip_bits(path):
    data = bytearray(path.read_bytes())
    data[100::4096] = bytes(byte ^ 1 for byte in data[100::4096])
    with path.open("r+b") as file:
        file.write(data)


def truncate(path):
    os.truncate(path, 5000)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def names(folder):
    return re.escape(str(folder)) + ".*last checkpoint"


@pytest.mark.parametrize(("tier", "damage"), [(1, flip_bits), (4, flip_bits), (4, truncate)])
def test_damage_stops_steps_and_saves_until_a_restore_repairs_it(device, tmp_path, tier, damage):
    folder = tmp_path / "state"
    engine, twin = tiny_engine(device=device, offload_dir=folder, _tiers=tier), tiny_engine(device=device)
    with tidemill.Checkpointer(tmp_path / "run") as ckpt:
        engine.step([plain()])
        ckpt.save(1, {"engine": engine})
        engine.step([plain()])
        ckpt.wait()
        engine._state.optimizer.wait()
        damage(next(folder.iterdir()))
        with pytest.raises(tidemill.Error, match=names(folder)):
            ckpt.save(2, {"engine": engine})
            ckpt.wait()
        # A deferred update fails after its own step has returned.
        with pytest.raises(tidemill.Error, match=names(folder)):
            engine.step([plain()])
            engine.step([plain()])
        with pytest.raises(tidemill.Error, match=names(folder)):
            engine.save_pretrained(tmp_path / "model")
        assert ckpt.restore({"engine": engine}) == 1
    engine.step([plain()])
    for _ in range(2):
        twin.step([plain()])
    assert_same_bits(engine, twin)


def test_too_little_space_is_refused_and_leaves_nothing(tmp_path):
    with files_limited_to(10_000), pytest.raises(tidemill.Error, match=r"needs .* of disk space.*free some"):
        tiny_engine(offload_dir=tmp_path, _tiers=1)
    assert not list(tmp_path.iterdir())


def test_a_gradient_that_cannot_be_written_changes_nothing(tmp_path):
    engine, twin = tiny_engine(offload_dir=tmp_path, _tiers=3), tiny_engine()
    with files_limited_to(0), pytest.raises(tidemill.Error, match="cannot write.*" + names(tmp_path)):
        engine.step([plain(seed=5)])
    assert engine.step([plain()]).grad_norm == twin.step([plain()]).grad_norm
    assert_same_bits(engine, twin)


def test_an_update_that_cannot_be_written_is_never_used(tmp_path):
    engine = tiny_engine(offload_dir=tmp_path, _tiers=1)
    with files_limited_to(0), pytest.raises(tidemill.Error, match="cannot write.*" + names(tmp_path)):
        engine.step([plain()])
        engine.evaluate([plain()])
    for refused in (engine.state_dict, lambda: engine.step([plain()])):
        with pytest.raises(tidemill.Error, match=names(tmp_path)):
            refused()


def test_a_folder_has_one_run_at_a_time_and_only_a_dead_runs_file_is_cleared(tmp_path):
    others = {tmp_path / name for name in ("notes.txt", "tidemill-offload-mine.state")}
    for other in others:
        other.write_text("mine")
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        (left,) = set(tmp_path.iterdir()) - others
        with pytest.raises(tidemill.Error, match="another run is using it"):
            tiny_engine(offload_dir=tmp_path, _tiers=4)
        run.kill()
        run.wait()
        assert tidemill._core.state_file_bytes(str(tmp_path)) == left.stat().st_size > 0
        engine = tiny_engine(offload_dir=[tmp_path, tmp_path / "."], _tiers=4)
        assert not left.exists() and len(list(tmp_path.iterdir())) == 3
    del engine
    gc.collect()
    assert set(tmp_path.iterdir()) == others and all(other.read_text() == "mine" for other in others)


def test_the_file_goes_at_exit_even_if_python_leaks_its_owner(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "made"]
    assert subprocess.run(command, input=b"", capture_output=True, check=True).stdout == b"ready\n"
    assert not list((tmp_path / "made").iterdir())
