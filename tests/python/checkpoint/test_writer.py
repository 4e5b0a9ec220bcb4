"""One writer to a folder, its options, and its failures."""

import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import tidemill
from tidemill import Checkpointer


@contextmanager
def full_disk():
    """Makes the kernel refuse writes past a megabyte in any file."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("ask", "left"),
    [(lambda c: c.save(3, {}), "step-3"), (Checkpointer.wait, "step-1"), (Checkpointer.close, "step-1")],
)
def test_a_failure_is_raised_once_at_the_next_call_and_costs_no_other_checkpoint(tmp_path, ask, left):
    with Checkpointer(tmp_path, keep=1) as ckpt:
        ckpt.save(1, {"n": 1}).wait()
        with full_disk():
            ckpt.save(2, {"w": torch.randn(3_000_000)})
            assert ckpt.load() == {"n": 1}
        with pytest.raises(tidemill.Error, match=r"step 2 was not saved: cannot write .*File too large"):
            ask(ckpt)
    assert [path.name[7:] for path in tmp_path.glob("[!.]*")] == [left]


def test_a_second_writer_is_refused_and_readers_are_not(tmp_path):
    with Checkpointer(tmp_path) as first:
        first.save(1, {"w": torch.randn(1_000_000)})
        second = Checkpointer(tmp_path)
        assert second.restore({"w": torch.empty(1_000_000)}) == 1
        with pytest.raises(tidemill.Error, match="another writer"):
            second.save(2, {})
    second.save(2, {}).wait()
    with pytest.raises(tidemill.Error, match="closed"):
        first.save(3, {})


def test_a_dropped_checkpointer_finishes_its_save_and_frees_the_folder(tmp_path):
    Checkpointer(tmp_path).save(1, {"n": 1})
    Checkpointer(tmp_path).save(2, {"n": 2})
    assert tidemill.load(tmp_path) == {"n": 2}


def test_retention_after_a_rollback(tmp_path):
    with Checkpointer(tmp_path, keep=2, keep_every=100) as ckpt:
        for step in (100, 250, 350):
            ckpt.save(step, {"n": step})
        assert ckpt.restore({"n": 0}, step=100) == 100
        ckpt.save(150, {"n": 150})
        ckpt.save(150, {"n": -150})
    assert ckpt.steps() == [100, 350, 150]
    assert ckpt.load() == {"n": -150}


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Checkpointer("run") as ckpt:
        monkeypatch.chdir("/")
        ckpt.save(0, {})
    assert Checkpointer(tmp_path / "run").steps() == [0]


@pytest.mark.parametrize(
    "option", [{"keep": 0}, {"keep_every": "5"}, {"codec": "lz4"}, {"staging_bytes": -1}, {"group": "world"}]
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(tidemill.Error, match=next(iter(option))):
        Checkpointer(tmp_path, **option)


def test_a_bad_step_or_folder_is_refused_at_once(tmp_path):
    with pytest.raises(tidemill.Error, match="step must be"):
        Checkpointer(tmp_path).save(-1, {})
    (tmp_path / "file").touch()
    with pytest.raises(tidemill.Error, match="cannot make the folder"):
        Checkpointer(tmp_path / "file" / "run").save(1, {})


def test_a_linked_checkpoint_is_read_but_never_pruned(tmp_path):
    original = Path(Checkpointer(tmp_path / "a").save(1, {"n": 1}).wait())
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / original.name).symlink_to(original)
    with Checkpointer(tmp_path / "b", keep=1) as ckpt:
        assert ckpt.restore({"n": 0}) == 1
        ckpt.save(2, {"n": 2})
    assert tidemill.load(original) == {"n": 1}


def test_an_emptied_checkpoint_is_damage_and_its_name_can_be_used_again(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        path = Path(ckpt.save(1, {}).wait())
        for file in path.iterdir():
            file.unlink()
        with pytest.warns(UserWarning), pytest.raises(tidemill.CorruptionError):
            ckpt.restore({})
        path.rmdir()
        ckpt.save(1, {})
    assert Checkpointer(tmp_path).steps() == [1]


def test_a_callers_mistake_does_not_shield_a_checkpoint_from_pruning(tmp_path):
    with Checkpointer(tmp_path, keep=1) as ckpt:
        ckpt.save(1, {"n": 1})
        with pytest.raises(tidemill.Error, match="no part"):
            ckpt.load(only=["m"])
        ckpt.save(2, {"n": 2})
    assert ckpt.steps() == [2]


def test_threads_that_race_on_the_first_save_all_store_theirs(tmp_path):
    def work(ckpt, gate, first):
        gate.wait()
        return [ckpt.save(step, {"n": step}).wait() for step in (first, first + 4)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for trial in range(20):
            with Checkpointer(tmp_path / str(trial)) as ckpt, ThreadPoolExecutor(4) as pool:
                list(pool.map(work, [ckpt] * 4, [threading.Barrier(4)] * 4, range(4)))
            assert [ckpt.load(step)["n"] for step in range(8)] == [*range(8)]
    finally:
        sys.setswitchinterval(interval)
