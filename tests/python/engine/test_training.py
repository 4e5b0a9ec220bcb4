"""What a step computes, and what it does when something goes wrong."""

import json
import math
import signal
import threading

import pytest
import torch

from engine.tiny import (
    assert_same_bits,
    assert_steps_match,
    packed,
    padded,
    plain,
    tiny_engine,
    twins,
    values,
    without_waiting,
)
from tidemill import Error
from tidemill._engine import passes, sizes
from tidemill._engine.options import Simulation

STREAMING = {"update": "streaming", "max_grad_norm": None}


def on_backward(engine, layer, action):
    """Runs `action` on the gradient that enters one layer's MLP."""

    def hook(_module, _args, output):
        if output.requires_grad:
            output.register_hook(action)

    return engine._templates.layers[layer].mlp.register_forward_hook(hook)


def interrupt(_gradient):
    raise KeyboardInterrupt


def tightest_cap(engine, tokens):
    size = engine.dtype.itemsize
    return engine._memory.slot_bytes + 3 * tokens * engine.config.hidden_size * size


def test_streaming_updates_match_pytorch(device, tmp_path):
    engine, reference = twins(tmp_path, device=device, **STREAMING)
    assert_steps_match(engine, reference, [[plain(), padded()], [packed()], [plain()]])


@pytest.mark.parametrize("layers", [1, 2])
def test_the_shallowest_models_match_pytorch(layers, device, tmp_path):
    engine, reference = twins(tmp_path, config={"num_hidden_layers": layers}, device=device)
    assert_steps_match(engine, reference, [[plain()], [padded()]])


def test_micro_batches_are_weighted_by_token_however_they_are_cut(device):
    whole = padded((11, 6, 2))
    rows = [{key: value[row : row + 1] for key, value in whole.items()} for row in range(3)]
    together, apart = (tiny_engine(device=device).step(batches) for batches in ([whole], iter(rows)))
    assert (apart.loss, apart.grad_norm) == pytest.approx((together.loss, together.grad_norm), rel=1e-5)
    assert (apart.tokens, apart.label_tokens) == (19, 16)


def test_the_loss_in_chunks_matches_pytorch(device, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "loss_chunk_tokens", lambda *_: 7)
    engine, reference = twins(tmp_path, "gpt2", config={"embd_pdrop": 0.3}, device=device)
    seen = []
    engine._templates.model.lm_head.register_forward_hook(lambda _m, _a, logits: seen.append(len(logits)))
    assert_steps_match(engine, reference, [[padded()], [plain()]])
    assert max(seen) <= 7


def test_a_step_leaves_the_generator_where_pytorch_would(tmp_path):
    engine, reference = twins(tmp_path, "gpt2", config={"embd_pdrop": 0.3, "resid_pdrop": 0.3})
    states = []
    for trainer in (engine, reference):
        torch.manual_seed(1)
        trainer.step([plain()])
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_dropout_is_replayed_across_several_micro_batches(device):
    engine = tiny_engine("gpt2", config={"resid_pdrop": 0.5}, device=device)
    masks = []
    engine._templates.layers[1].mlp.register_forward_hook(lambda _m, _a, output: masks.append(output == 0))
    engine.step([plain(), padded()])
    assert masks[0].any() and torch.equal(masks[0], masks[2]) and torch.equal(masks[1], masks[3])


def test_a_layer_runs_forward_twice_a_step_and_the_second_skips_its_last_product(device):
    engine = tiny_engine(device=device)
    engine.step([plain()])
    outputs = []
    engine._templates.layers[0].mlp.register_forward_hook(lambda _m, _a, output: outputs.append(output))
    assert not engine.step([plain()]).skipped
    assert [bool(output.isnan().all()) for output in outputs] == [False, True]


def test_a_batch_with_every_label_masked_adds_nothing_and_alone_is_refused(device):
    masked = {**plain(), "labels": torch.full((2, 10), -100)}
    engine = tiny_engine(device=device)
    for run in (engine.step, engine.evaluate):
        with pytest.raises(Error, match="no token has a label"):
            run([masked])
    assert engine.step([masked, padded()]).loss == tiny_engine(device=device).step([padded()]).loss


def test_a_padding_mask_does_not_let_tokens_see_the_future(device):
    engine = tiny_engine(device=device)
    batch = padded((11, 8))
    batch["labels"][:, 5:] = -100
    before = engine.evaluate([batch]).loss
    batch["input_ids"][:, 4:8] = 7
    assert engine.evaluate([batch]).loss == pytest.approx(before, rel=1e-6)


def test_packing_holds_with_a_mask_and_with_labels_across_the_seam(device):
    engine = tiny_engine(device=device)
    clean = packed()
    careless = {**clean, "labels": clean["input_ids"], "attention_mask": torch.ones(1, 16)}
    assert engine.evaluate([careless]) == engine.evaluate([clean])


def test_the_router_loss_has_a_gradient(device):
    def router_gradient(router_loss):
        engine = tiny_engine("mixtral", device=device, router_loss=router_loss, max_grad_norm=None)
        engine.step([plain()])
        return values(engine)["optimizer"]["exp_avg"]["model.layers.3.mlp.gate.weight"]

    assert not torch.allclose(router_gradient(True), router_gradient(False), atol=1e-4)


def test_steps_too_small_for_bfloat16_add_up_in_the_master(device):
    engine = tiny_engine(device=device, dtype="bfloat16", lr=1e-5, weight_decay=0, eps=1e-8)
    for _ in range(10):
        engine.step([plain()])
    norm = values(engine)["model"]["model.norm.weight"]
    assert torch.equal(norm.bfloat16(), torch.ones(32, dtype=torch.bfloat16))
    assert (norm - 1).abs().median() == pytest.approx(1e-4, rel=0.05)


def test_the_rate_given_to_a_step_holds_for_that_step_only(device):
    engine = tiny_engine(device=device)
    losses = [engine.step([plain()], lr=lr).loss for lr in (0, None, None)]
    assert losses[0] == losses[1] > losses[2]


def test_evaluation_matches_pytorch_and_disturbs_nothing(device, tmp_path):
    engine, reference = twins(tmp_path, "gpt2", config={"resid_pdrop": 0.3}, device=device)
    assert_steps_match(engine, reference, [[plain()]])
    batches = [padded(), plain(160, 52), plain()]
    random = torch.get_rng_state()
    result = engine.evaluate(iter(batches))
    assert torch.equal(torch.get_rng_state(), random)
    reference.model.eval()
    with torch.no_grad():
        assert result.loss == pytest.approx(reference.loss(batches).item(), rel=1e-5)
    reference.model.train()
    assert_steps_match(engine, reference, [[padded()]])


@pytest.mark.parametrize(
    "freeze",
    [
        ["*.mlp.*", "*.layers.2.*"],
        ["*embed_tokens*", "*.layers.[01].*"],
        ["*embed_tokens*", "lm_head.*", "model.norm.*"],
        ["*.layers.*"],
        ["model.*"],
    ],
)
def test_frozen_parameters_match_pytorch_and_have_no_moments(freeze, device, tmp_path):
    engine, reference = twins(tmp_path, device=device, freeze=freeze)
    assert_steps_match(engine, reference, [[plain(), padded()], [plain()]])
    trainable = {name for name, parameter in reference.model.named_parameters() if parameter.requires_grad}
    assert set(engine.state_dict()["optimizer"]["exp_avg"]) == trainable
    measured = sizes.measure(engine.config, freeze)
    assert sum(block.trainable for block in (measured.outer, *measured.layers)) == sum(
        reference.model.get_parameter(name).numel() for name in trainable
    )


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16", **STREAMING}, {"freeze": ["*embed*", "*.0.*"]}]
)
def test_delays_poison_and_spilling_change_no_bit(options, device):
    options = {"config": {"num_hidden_layers": 5}, "device": device, **options}
    calm = tiny_engine(**options)
    cap = tightest_cap(calm, 64)
    stormy = tiny_engine(**options, device_memory=cap, _simulation=Simulation(0, 5e-4, poison=True))
    for batches in ([plain()], [plain(4, 16)], [plain(1), plain(2, 16)]):
        assert stormy.step(batches).grad_norm == pytest.approx(calm.step(batches).grad_norm, rel=1e-3)
    assert stormy._pipeline.device_bytes < calm._pipeline.device_bytes
    if device == "cpu":  # Some of PyTorch's CUDA kernels add in a different order each run.
        assert_same_bits(stormy, calm)


def test_device_memory_does_not_grow_with_depth_under_a_cap(device):
    cap = tightest_cap(tiny_engine(), 128)
    used = []
    for layers in (3, 9):
        engine = tiny_engine(config={"num_hidden_layers": layers}, device=device, device_memory=cap)
        engine.step([plain(4, 32)])
        used.append(engine._pipeline.device_bytes)
        with pytest.raises(Error, match="raise device_memory"):
            engine.step([plain(5, 32)])
    assert used[0] == used[1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_is_skipped_and_reported(bad, device):
    engine = tiny_engine(device=device)
    engine.step([plain()])
    before = values(engine)
    with on_backward(engine, 0, lambda gradient: gradient * bad):
        result = engine.step([plain()])
    assert result.skipped and "not finite" in result.skip_reason
    assert_same_bits(engine, before)
    assert not engine.step([plain()]).skipped and engine.steps == 2


def test_a_save_from_inside_a_step_is_refused():
    engine = tiny_engine(**STREAMING)
    with on_backward(engine, 1, lambda _: engine.state_dict()), pytest.raises(Error, match="its own step"):
        engine.step([plain()])


def test_an_interrupted_step_changes_nothing():
    engine, undisturbed = tiny_engine(), tiny_engine()
    with on_backward(engine, 1, interrupt), pytest.raises(KeyboardInterrupt):
        engine.step([padded()])
    for trainer in (engine, undisturbed):
        trainer.step([plain()])
    assert_same_bits(engine, undisturbed)


def test_an_interrupt_while_the_gradients_land_changes_nothing(monkeypatch):
    engine = tiny_engine(config={"num_hidden_layers": 1}, _simulation=Simulation(link_bytes_per_second=5e4))
    before = values(engine)
    last_call = passes.Passes.embed_backward
    # The last gradient then needs half a second to cross the link.
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGUSR1])
    monkeypatch.setattr(passes.Passes, "embed_backward", lambda self: (last_call(self), timer.start()))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.step([plain()])
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, previous)
    assert engine.steps == 0
    assert_same_bits(engine, before)


@pytest.mark.parametrize("fault", [interrupt, lambda gradient: gradient * math.nan])
def test_a_streaming_step_that_fails_half_way_stops_everything_until_restored(fault, tmp_path):
    engine = tiny_engine(**STREAMING)
    saved = values(engine)
    with on_backward(engine, 1, fault), pytest.raises((KeyboardInterrupt, Error)):
        engine.step([plain()])
    assert all(value.isfinite().all() for value in values(engine._restore_target())["model"].values())
    for refused in (
        lambda: engine.step([plain()]),
        engine.state_dict,
        lambda: engine.save_pretrained(tmp_path),
    ):
        with pytest.raises(Error, match="restore a checkpoint"):
            refused()
    engine.load_state_dict(saved)
    assert engine.step([plain()]).loss == tiny_engine().step([plain()]).loss


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_step(mode):
    expected = tiny_engine().step([plain()]).grad_norm
    with mode():
        assert tiny_engine().step([plain()]).grad_norm == expected


def test_timings_add_up_and_the_trace_shows_each_stream(device, tmp_path):
    engine = tiny_engine(device=device, trace=True)
    timings = engine.step([plain()]).timings
    parts = ("forward", "loss", "backward", "transfer_wait", "update_wait", "other")
    assert sum(timings[part] for part in parts) == pytest.approx(timings["total"])
    assert timings["backward"] > 0 and timings["upload"] > 0

    engine.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    last = {(tracks[e["tid"]], e["name"]): e for e in events if e["args"].get("layer") == 0}
    order = [
        ("upload", "weights"),
        ("compute", "backward"),
        ("download", "gradient"),
        ("optimizer", "update"),
    ]
    assert sorted(order, key=lambda key: last[key]["ts"]) == order


@pytest.mark.gpu
def test_the_layer_loop_never_waits_for_the_gpu(monkeypatch):
    engine = tiny_engine(device="cuda", dtype="bfloat16")
    engine.step([plain(), padded()])

    for name in ("forward", "loss", "backward"):
        monkeypatch.setattr(passes.Passes, name, without_waiting(getattr(passes.Passes, name)))
    assert not engine.step([plain(), padded()]).skipped


@pytest.mark.gpu
def test_the_host_gradient_is_pinned_at_its_exact_size():
    engine = tiny_engine(device="cuda")
    gradient = torch.from_dlpack(engine._state.optimizer.gradient(1))
    assert gradient.is_pinned() and len(gradient) == len(torch.from_dlpack(engine._pipeline.gradient(1)))


def test_the_number_of_threads_changes_no_bit():
    engines = [tiny_engine(threads=threads, config={"vocab_size": 40_000}) for threads in (1, 5)]
    for engine in engines:
        engine.step([plain()])
    assert_same_bits(*engines)
    with pytest.raises(Error, match="threads must be"):
        tiny_engine(threads=0)
