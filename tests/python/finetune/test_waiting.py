import pytest

from tidemill._engine.timings import summarise
from tidemill._finetune.waiting import WaitAdvisor


def step(**changes):
    """One second of forward and three of backward, which hide everything unless `changes` say otherwise."""
    seconds = summarise([], 0) | {"forward": 1, "backward": 3, "update": 0.5, "upload": 0.5} | changes
    parts = ("forward", "backward", "transfer_wait", "update_wait")
    return seconds | {"total": sum(seconds[name] for name in parts)}


SLOW_UPDATE = step(update=5, update_wait=4)


def advice(steps, **changes):
    settings = {"device_type": "cuda", "streaming": False, "batch_size": 8, "examples": 1000}
    advisor = WaitAdvisor(**settings | changes)
    return [text for timings in steps if (text := advisor.add(timings))]


def test_a_deferred_update_needs_a_forward_pass_as_long_and_is_mentioned_once():
    assert advice([SLOW_UPDATE] * 30) == [
        "the GPU spends 50% of each step waiting, mostly for AdamW on the host; "
        "to hide that, start a new run with --batch-size 40 or more"
    ]


def test_a_streaming_update_hides_behind_the_backward_pass():
    (text,) = advice([step(update=6, update_wait=3)] * 8, streaming=True)
    assert "--batch-size 16 " in text


@pytest.mark.parametrize(
    ("timings", "cause", "size"),
    [(step(upload=6, transfer_wait=2), "weights", 24), (step(download=6, transfer_wait=3), "gradients", 16)],
)
def test_a_slow_link_is_named(timings, cause, size):
    (text,) = advice([timings] * 8)
    assert cause in text
    assert f"--batch-size {size} " in text


def test_warming_up_and_odd_steps_do_not_count():
    assert advice([SLOW_UPDATE] * 5 + [step()] * 3) == []
    assert advice([step(forward=60)] * 5 + [SLOW_UPDATE] * 3) == advice([SLOW_UPDATE] * 8)


@pytest.mark.parametrize(
    "timings",
    [
        step(update=1.2, update_wait=0.2),
        step(update=1.2, update_wait=4.2, checkpoint_wait=4),
        step(transfer_wait=1),
        step(forward=0, update_wait=1),
    ],
    ids=["a short wait", "a checkpoint", "passes that are long enough", "no time to scale"],
)
def test_nothing_is_said_where_a_larger_batch_is_not_the_cure(timings):
    assert advice([timings] * 8) == []


def test_nothing_is_said_on_the_cpu():
    assert advice([SLOW_UPDATE] * 8, device_type="cpu") == []


def test_no_batch_size_is_named_that_the_data_cannot_fill():
    (text,) = advice([SLOW_UPDATE] * 8, examples=6)
    assert text.endswith("takes 30 examples a step, more than the data has")
