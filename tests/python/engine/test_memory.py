"""The estimate of a step's memory, and the cap that rests on it."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from engine.tiny import NOTHING, keeping, packed, padded, plain, tiny_engine
from tidemill._engine import slices
from tidemill._engine.batches import read_micro_batches
from tidemill._engine.memory import Most


@pytest.fixture(autouse=True)
def one_thread():
    """The CPU's attention takes a megabyte of scratch for each thread, which would swamp a tiny model."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def estimate(engine, batches):
    return engine._memory.working_bytes(
        engine._runner.load(list(read_micro_batches(batches, engine._limits)))
    )


def peak_bytes(engine, batches):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        engine.step(batches)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    ("family", "batches"),
    [
        ("gemma2", [plain(1, 512)]),
        ("gpt_oss", [plain(1, 512)]),
        ("llama", [padded((2048, 9), left=True)] * 2),
    ],
)
def test_the_estimate_counts_scores_and_masks(family, batches):
    config = {} if family != "llama" else {"num_hidden_layers": 1}
    engine = tiny_engine(family, config=config, most=NOTHING)
    assert 0.7 < estimate(engine, batches) / peak_bytes(engine, batches) < 1.6


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "gpt2", "deepseek_v3", "qwen3_next"])
def test_kept_activations_take_about_as_much_as_planned_and_no_more(family):
    engine, batches = tiny_engine(family, dtype="bfloat16"), [plain(2, 64)] * 2
    one, three = (peak_bytes(keeping(engine, Most(kept, 0)), batches) for kept in (1, 3))
    assert 1 < (engine._runner.latest.kept_activation_bytes / 3) / ((three - one) / 2) < 1.5


def test_an_adapter_with_dropout_keeps_about_as_much_as_planned_and_no_more():
    engine, batches = tiny_engine(lora={"r": 4, "lora_dropout": 0.1}), [plain(1, 64)]
    one, three = (peak_bytes(keeping(engine, Most(kept, 0)), batches) for kept in (1, 3))
    assert 1 < (engine._runner.latest.kept_activation_bytes / 3) / ((three - one) / 2) < 1.6


def test_the_estimate_counts_the_whole_gradients_of_adapted_experts():
    config = {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 32}
    engine, batches = tiny_engine("gpt_oss", config=config, most=NOTHING, lora={"r": 4}), [plain(1, 32)]
    assert 0.9 < estimate(engine, batches) / peak_bytes(engine, batches) < 1.2


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_memory_grows_with_a_row_and_not_with_its_square(family):
    engine = tiny_engine(family, config={"num_hidden_layers": 1}, most=NOTHING)
    short, long = (peak_bytes(engine, [packed((length, length // 2, 7))]) for length in (1024, 4096))
    assert long < 4.1 * short


def test_the_plan_for_slices_follows_the_length_of_a_row(monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_TOKENS", 128)
    monkeypatch.setattr("tidemill._engine.memory.loss_chunk_tokens", lambda *_: 128)
    monkeypatch.setattr("tidemill._engine.passes.loss_chunk_tokens", lambda *_: 128)
    config = {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16, "intermediate_size": 224}
    roomy = tiny_engine(config=config, most=NOTHING)
    for length in (1024, 4096):
        cap = roomy._memory.slot_bytes + 3 * roomy._memory.input_bytes(length)
        engine = tiny_engine(config=config, device_memory=cap)
        peak = peak_bytes(engine, [plain(1, length)])
        assert 0.9 < engine._runner.latest.working_bytes / peak < 1.6
        assert peak < 0.7 * peak_bytes(roomy, [plain(1, length)])


def test_room_for_inputs_is_given_back_when_working_tensors_need_it():
    config = {"num_hidden_layers": 12}
    many, wide = [plain(1, 16)] * 20, [plain(12, 16)]
    probe = tiny_engine(config=config)
    cap = probe._memory.slot_bytes + estimate(probe, wide) + 13 * (12 * 16 * 32 * 4)
    engine = tiny_engine(config=config, device_memory=cap)
    for batches in (many, wide):
        engine.step(batches)
        assert engine._pipeline.device_bytes + estimate(engine, batches) <= 1.01 * cap
