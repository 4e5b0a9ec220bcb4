"""Real child processes that start in milliseconds, from a server that has only done the imports."""

import multiprocessing.forkserver
import os
import sys
from pathlib import Path
from unittest import mock

_SERVER = multiprocessing.get_context("forkserver")
_PRELOADED = ["fork_server"]
_SERVER.set_forkserver_preload(_PRELOADED)


def preload(*modules):
    """More for the server to import, if it has not started yet."""
    _PRELOADED.extend(modules)
    _SERVER.set_forkserver_preload(_PRELOADED)


def launch(target, *args):
    """Runs target(*args), and returns the process."""
    # The server does not inherit sys.path.
    here = Path(__file__).parent
    folders = filter(None, [os.environ.get("PYTHONPATH"), str(here), str(here.parent)])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(folders)):
        multiprocessing.forkserver.ensure_running()
    process = _SERVER.Process(target=target, args=args)
    # pytest names a test module by its path from the root, where the child must find a target defined there.
    with mock.patch.object(sys, "path", [*sys.path, str(here.parents[1])]):
        process.start()
    return process


def start(target, *args):
    """Runs target(*args, channel), and returns the process and the channel's other end."""
    ours, theirs = _SERVER.Pipe()
    process = launch(target, *args, theirs)
    theirs.close()
    return process, ours


def drain(channel):
    """All that the child sends until it ends."""
    messages = []
    try:
        while channel.poll(120):
            messages.append(channel.recv())
    except EOFError:
        pass
    return messages
