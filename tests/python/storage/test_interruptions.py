import itertools
import signal
import sys
import threading
import uuid

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import tidemill
from integration_support import assert_same
from tidemill._storage.s3_backend import S3Backend


@pytest.fixture(params=["s3", "fsspec"])
def store(request):
    """A URL, its options, and the methods through which every request to it goes."""
    if request.param == "s3":
        return request.getfixturevalue("url"), request.getfixturevalue("s3").options, S3Backend, ["call"]
    return f"memory://{uuid.uuid4().hex}", {}, MemoryFileSystem, ["cat_file", "ls", "info"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_signal_in_any_request_of_a_restore_is_not_blamed_on_the_checkpoint(store, stop, monkeypatch):
    url, options, owner, methods = store
    saved, left = {"x": torch.randn(1 << 16)}, -1
    with tidemill.Checkpointer(url, storage_options=options) as ckpt:
        ckpt.save(1, {"x": torch.zeros(1 << 16)})
        ckpt.save(2, saved)

    def interrupting(real):
        def request(*arguments, **named):
            nonlocal left
            if threading.current_thread() is threading.main_thread() and (left := left - 1) == 0:
                signal.raise_signal(signal.SIGUSR1)
            return real(*arguments, **named)

        return request

    for name in methods:
        monkeypatch.setattr(owner, name, interrupting(getattr(owner, name)))
    handler = signal.default_int_handler if stop is KeyboardInterrupt else lambda *_: sys.exit(1)
    before = signal.signal(signal.SIGUSR1, handler)
    ckpt, state = tidemill.Checkpointer(url, storage_options=options), {"x": torch.zeros(1 << 16)}
    try:
        for number in itertools.count(1):
            left = number
            try:
                step = ckpt.restore(state)
                break
            except stop:
                pass
    finally:
        monkeypatch.undo()
        signal.signal(signal.SIGUSR1, before)
    assert left > 0, "a signal was swallowed"
    assert number > 4 and step == 2 and ckpt.steps() == [1, 2]
    assert_same(state, saved)
