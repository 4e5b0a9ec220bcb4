"""Real ranks that start in milliseconds, each with the environment that torchrun would give it."""

import multiprocessing.connection
import os
import pickle
import signal
import traceback
from unittest import mock

import torch

import forked
from tidemill import _core
from torchrun import free_port

TIMEOUT = 300


def run(ranks, target, *args):
    """Calls target(*args) in each rank, which sets up its own process group. Returns what each returned."""
    outcomes = _job(ranks, target, args)
    assert [status for status, _ in outcomes] == [0] * ranks, _told(outcomes)
    return [value for _, value in outcomes]


def run_until_killed(ranks, nth_save, target, *args):
    """The last rank gets a real SIGKILL in its nth checkpoint, counted from 1: its file is written, and
    nothing is committed. The others are then killed too, as torchrun would do."""
    outcomes = _job(ranks, _dying, (nth_save, target, args))
    assert outcomes[-1][0] == -signal.SIGKILL and outcomes[-1][1] is None, _told(outcomes)


def _told(outcomes):
    return "\n".join(f"rank {rank} ended with {each[0]}: {each[1]}" for rank, each in enumerate(outcomes))


def _job(ranks, target, args):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
    running, outcomes = {}, [("a timeout or another rank's end", None)] * ranks
    for rank in range(ranks):
        environment = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
        process, channel = forked.start(_rank, environment, target, args)
        running[channel] = rank, process
    try:
        while running and (ready := multiprocessing.connection.wait(running, TIMEOUT)):
            rank, process = running[ready[0]]
            value = next(map(pickle.loads, forked.drain(ready[0])), None)
            process.join(TIMEOUT)
            outcomes[rank] = process.exitcode, value
            if process.exitcode != 0:
                break
            del running[ready[0]]
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    return outcomes


def _rank(environment, target, args, channel):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    try:
        channel.send(pickle.dumps(target(*args)))  # By value: the channel would only share tensors' memory.
    except BaseException:
        channel.send(pickle.dumps(traceback.format_exc()))
        os._exit(1)


class _Fatal:
    """A save's group. The ranks' reports are gathered between the last write and the commit."""

    def __init__(self, real):
        self._real, self.rank = real, real.rank if real else 0

    def broadcast(self, message):
        return self._real.broadcast(message) if self._real else message

    def gather(self, message):
        os.kill(os.getpid(), signal.SIGKILL)


def _dying(nth_save, target, args):
    if int(os.environ["RANK"]) < int(os.environ["WORLD_SIZE"]) - 1:
        return target(*args)
    real_group, real_sink, rounds, steps = _core.Group, _core.Sink.checkpoint, [None], []

    def group(exchanges):
        rounds.append(exchanges)
        return real_group(exchanges)

    def checkpoint(folder, step, retention, group, *rest):
        steps.append(step)
        fatal = len(steps) == nth_save
        return real_sink(folder, step, retention, real_group(_Fatal(rounds[-1])) if fatal else group, *rest)

    sink = mock.Mock(wraps=_core.Sink, checkpoint=checkpoint)
    with mock.patch.object(_core, "Sink", sink), mock.patch.object(_core, "Group", group):
        return target(*args)
