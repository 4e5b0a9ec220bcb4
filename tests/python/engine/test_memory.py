"""The estimate of a step's memory, and the cap that rests on it."""

import itertools

import pytest
from torch.profiler import ProfilerActivity, profile

from engine.tiny import packed, plain, tiny_engine
from tidemill._engine.batches import read_micro_batches


def estimate(engine, batches):
    return engine._working_bytes(list(read_micro_batches(batches, engine._limits)))


def peak_bytes(engine, batches):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        engine.step(batches)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    ("family", "batches"),
    [("gemma2", [plain(1, 512)]), ("gpt_oss", [plain(1, 512)]), ("llama", [packed((1024, 1024))] * 2)],
)
def test_the_estimate_counts_scores_and_masks(family, batches):
    config = {} if family != "llama" else {"num_hidden_layers": 1}
    engine = tiny_engine(family, config=config)
    assert 0.7 < estimate(engine, batches) / peak_bytes(engine, batches) < 1.6


def test_room_for_inputs_is_given_back_when_working_tensors_need_it():
    config = {"num_hidden_layers": 12}
    many, wide = [plain(1, 16)] * 20, [plain(12, 16)]
    probe = tiny_engine(config=config)
    cap = probe._memory.slot_bytes + estimate(probe, wide) + 13 * (12 * 16 * 32 * 4)
    engine = tiny_engine(config=config, device_memory=cap)
    for batches in (many, wide):
        engine.step(batches)
        assert engine._pipeline.device_bytes + estimate(engine, batches) <= 1.01 * cap
