"""Runs a function in a new process on a simulated machine, since PyTorch and tidemill remember a GPU."""

import traceback
import warnings
from types import SimpleNamespace

import forked
import gpu_sim


def run_on(settings, function, *arguments):
    """What it returned, the warnings that it gave, and the simulator's counts at its end."""
    process, channel = forked.start(_child, settings, function, arguments)
    messages = forked.drain(channel)
    process.kill()
    process.join()
    assert messages, f"the child ended with {process.exitcode}"
    (outcome,) = messages
    assert outcome.failure is None, outcome.failure
    assert outcome.counts["misuses"] == outcome.counts["pushed_contexts"] == 0
    return outcome


def _child(settings, function, arguments, channel):
    value = failure = None
    with gpu_sim.configured(**settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = function(*arguments)
        except BaseException:
            failure = traceback.format_exc()
        messages = [str(each.message) for each in caught if each.category is RuntimeWarning]
        channel.send(
            SimpleNamespace(value=value, failure=failure, warnings=messages, counts=gpu_sim.counts())
        )


def total(counts, prefix):
    return sum(value for name, value in counts.items() if name.startswith(prefix))
