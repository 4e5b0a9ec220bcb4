"""Stopping on a signal, and what SIGTERM does to a pending save."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tidemill
from checkpoint.children import save_and_be_terminated, signal_data_workers, stop_signals_in_a_fork
from forked import drain, start
from tidemill import Checkpointer


@pytest.fixture
def earlier():
    """What the handler from before the Checkpointer has been given."""
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    yield seen
    signal.signal(signal.SIGUSR1, before)


def test_a_stop_signal_is_only_noted_until_close(tmp_path, earlier):
    before = signal.getsignal(signal.SIGUSR1)
    with Checkpointer(tmp_path, stop_signals=[signal.SIGUSR1]) as ckpt:
        assert not ckpt.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert ckpt.should_stop() and ckpt.should_stop()
    assert signal.getsignal(signal.SIGUSR1) is before
    assert earlier == []


def test_two_checkpointers_both_hear_and_may_close_in_any_order(tmp_path, earlier):
    before = signal.getsignal(signal.SIGUSR1)
    first, second = (Checkpointer(tmp_path / name, stop_signals=signal.SIGUSR1) for name in "ab")
    signal.raise_signal(signal.SIGUSR1)
    assert first.should_stop() and second.should_stop()
    first.close()
    second.close()
    assert signal.getsignal(signal.SIGUSR1) is before


def test_a_dropped_checkpointer_swallows_no_signal(tmp_path, earlier):
    Checkpointer(tmp_path, stop_signals=[signal.SIGUSR1])
    signal.raise_signal(signal.SIGUSR1)
    assert earlier == [signal.SIGUSR1]


@pytest.mark.parametrize("given", [[signal.SIGKILL], ["SIGTERM"], [999], "SIGTERM"])
def test_bad_stop_signals_are_refused(tmp_path, given):
    with pytest.raises(tidemill.Error, match="stop_signals takes"):
        Checkpointer(tmp_path, stop_signals=given)


def test_stop_signals_need_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(tidemill.Error, match="main thread"):
        pool.submit(Checkpointer, tmp_path, stop_signals=[signal.SIGTERM]).result()


def test_a_forked_worker_can_still_be_terminated(tmp_path):
    assert drain(start(stop_signals_in_a_fork, tmp_path)[1]) == [[-signal.SIGTERM] * 2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_data_workers_outlive_a_signal_to_the_whole_job_but_obey_their_parent(tmp_path, number):
    assert drain(start(signal_data_workers, tmp_path, number)[1]) == [(list(range(1, 11)), True), 0]


@pytest.mark.parametrize("pending", [True, False])
def test_sigterm_ends_the_process_once_the_pending_save_is_durable(tmp_path, pending):
    process, channel = start(save_and_be_terminated, tmp_path, pending)
    channel.recv()
    os.kill(process.pid, signal.SIGTERM)
    time.sleep(0.2)
    (tmp_path / "go").touch()
    process.join(30)
    assert process.exitcode == -signal.SIGTERM
    assert torch.equal(tidemill.load(tmp_path / "run")["w"], torch.ones(9))
