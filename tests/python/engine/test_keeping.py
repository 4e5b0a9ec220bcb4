"""What a step keeps in spare device memory, and what it gives up when there is none."""

import warnings
import weakref

import pytest
import torch

from engine.tiny import (
    ALL,
    NOTHING,
    assert_same_bits,
    assert_steps_match,
    packed,
    padded,
    plain,
    tiny_engine,
    twins,
    values,
)
from tidemill import Checkpointer, Error
from tidemill._engine import slices
from tidemill._engine.gradients import GradientSum
from tidemill._engine.options import Simulation


def layer_calls(engine, batches):
    calls = []
    hooks = [
        layer.mlp.register_forward_hook(lambda *_, index=index: calls.append(index))
        for index, layer in enumerate(engine._templates.layers)
    ]
    engine.step(batches)
    for hook in hooks:
        hook.remove()
    return calls


def uploaded_layers(engine):
    engine._trace.clear()
    engine.step([plain()])
    return [span.block - 1 for span in engine._trace if span.name == "weights" and span.block]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16", "freeze": ["*embed*", "*.0.*", "*.2.mlp.*"]}),
        ("gpt2", {"config": {"resid_pdrop": 0.2, "attn_pdrop": 0.2}}),
        ("mixtral", {"update": "streaming", "max_grad_norm": None}),
        ("gemma2", {}),
        ("qwen3_next", {}),
    ],
)
def test_keeping_changes_no_bit(family, options):
    states = []
    for most in (NOTHING, ALL):
        engine = tiny_engine(family, most=most, **options, _simulation=Simulation(0, 2e-4, poison=True))
        for batches in ([plain(), padded()], [plain(1)]):
            engine.step(batches)
        states.append(values(engine))
    layers = engine.config.num_hidden_layers
    assert (engine._runner.latest.placement.kept, len(engine._templates.resident)) == (layers, layers)
    assert_same_bits(*states)


def test_the_cap_decides_how_many_layers_are_recomputed(device):
    roomy = tiny_engine(device=device, most=ALL)
    assert layer_calls(roomy, [plain()]) == [0, 1, 2, 3]
    plan = roomy._runner.latest
    cap = plan.device_bytes + plan.kept_activation_bytes // 2
    assert layer_calls(tiny_engine(device=device, most=ALL, device_memory=cap), [plain()]) == [
        0,
        1,
        2,
        3,
        1,
        0,
    ]


def test_resident_weights_cross_once_a_step_and_frozen_ones_once(device):
    options = {"device": device, "freeze": ["*.1.*"], "trace": True}
    assert uploaded_layers(tiny_engine(most=NOTHING, **options)) == [0, 1, 2, 3, 1, 0]
    engine = tiny_engine(most=ALL, **options)
    assert [uploaded_layers(engine) for _ in range(2)] == [[0, 1, 2, 3], [0, 2, 3]]


@pytest.mark.parametrize("way", ["load_state_dict", "restore", "restore a part"])
def test_frozen_weights_on_the_device_follow_a_restore(way, device, tmp_path):
    options = {"device": device, "freeze": ["*embed*", "*.1.*", "*.2.mlp.*"], "most": ALL}
    engine, other = tiny_engine(**options), tiny_engine(**options)
    engine.step([plain()])
    state = values(other)
    state["model"] = {name: 1.5 * value for name, value in state["model"].items()}
    other.load_state_dict(state)
    if way == "load_state_dict":
        engine.load_state_dict(state)
    else:
        part = (lambda each: each) if way == "restore" else (lambda each: each.state_dict()["model"])
        with Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, {"it": part(other)}).wait()
            checkpointer.restore({"it": part(engine)})
    assert engine.evaluate([plain()]).loss == pytest.approx(other.evaluate([plain()]).loss, rel=1e-6)


def run_out(engine, where, while_):
    def hook(*_):
        if while_():
            raise torch.OutOfMemoryError("no memory")

    return where(engine._templates).register_forward_hook(hook)


def test_a_step_that_runs_out_of_memory_starts_again_with_less():
    options = {"config": {"resid_pdrop": 0.2}, "most": ALL}
    calm = tiny_engine("gpt2", **options)
    expected = [calm.step([plain()]).loss for _ in range(2)]
    engine = tiny_engine("gpt2", **options)
    run_out(engine, lambda templates: templates.model.lm_head, lambda: engine._templates.resident)
    with pytest.warns(UserWarning, match="starts the step again"):
        first = engine.step([plain()]).loss
    assert [first, engine.step([plain()]).loss] == expected
    assert_same_bits(engine, calm)


@pytest.mark.filterwarnings("ignore:.*starts the step again")
def test_a_step_that_cannot_fit_fails_and_costs_later_steps_nothing():
    engine = tiny_engine(most=ALL)
    with (
        run_out(engine, lambda t: t.model.lm_head, lambda: True),
        pytest.raises(Error, match="out of memory"),
    ):
        engine.step([plain()])
    assert engine.steps == 0 and layer_calls(engine, [plain()]) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*starts the step again")
def test_a_step_that_starts_again_frees_the_layer_inputs_that_it_gives_up():
    engine = tiny_engine(most=NOTHING)
    three = 3 * engine._memory.input_bytes(20)
    run_out(
        engine, lambda templates: templates.model.lm_head, lambda: engine._pipeline.input_capacity > three
    )
    assert not engine.step([plain()]).skipped
    assert engine._runner.latest.placement.spilled == 2


def test_resident_weights_take_the_place_of_a_large_evaluations_inputs():
    # Wide enough that the weights are not lost in the allowance for alignment.
    options = {"config": {"intermediate_size": 4096, "hidden_size": 256, "num_hidden_layers": 2}, "most": ALL}
    roomy = tiny_engine(**options)
    roomy.step([plain(1, 4)])
    engine = tiny_engine(**options, device_memory=roomy._runner.latest.spent_bytes)
    engine.evaluate([plain(1, 64)] * 64)
    with warnings.catch_warnings(action="error"):
        engine.step([plain(1, 4)])
    assert len(engine._templates.resident) == 2


def test_an_error_does_not_hold_the_kept_activations():
    engine, saved = tiny_engine(most=ALL), []
    engine._templates.layers[0].mlp.act_fn.register_forward_hook(
        lambda _module, _args, output: saved.append(weakref.ref(output))
    )
    engine._templates.model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        engine.step([plain()])
    assert caught.tb and [each() for each in saved] == [None]


def test_a_streaming_step_does_not_start_again_after_an_update():
    engine, calls = tiny_engine(update="streaming", max_grad_norm=None), iter([False, True])
    run_out(engine, lambda templates: templates.layers[0].mlp, lambda: next(calls))
    with pytest.raises(Error, match="out of memory"):
        engine.step([plain()])
    with pytest.raises(Error, match="restore a checkpoint"):
        engine.step([plain()])


def test_evaluation_gives_up_resident_weights_that_are_in_its_way():
    engine = tiny_engine(most=ALL)
    engine.step([plain()])
    expected = engine.evaluate([plain()])
    assert len(engine._templates.resident) == 4
    with run_out(engine, lambda templates: templates.model.lm_head, lambda: engine._templates.resident):
        assert engine.evaluate([plain()]) == expected


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_still_trains(tmp_path):
    engine, reference = twins(tmp_path, config={"num_hidden_layers": 12}, device="cuda", most=ALL)
    batches = [plain(16, 32, seed) for seed in range(8)]
    expected = reference.step(batches)
    del reference
    engine.evaluate(batches[:1])
    torch.cuda.empty_cache()
    # Half of what the kept activations take.
    allowed = torch.cuda.memory_reserved() + 50e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(UserWarning, match="starts the step again"):
            result = engine.step(batches)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (result.loss, result.grad_norm) == pytest.approx(expected, rel=1e-4)


def test_long_micro_batches_run_in_slices_with_the_same_bits_however_they_are_held(
    device, tmp_path, monkeypatch
):
    monkeypatch.setattr(slices, "_SLICE_TOKENS", 6)
    steps = [[plain(2, 16)], [plain(1, 10), packed()]]
    roomy, reference = twins(tmp_path, device=device, most=ALL)
    assert_steps_match(roomy, reference, steps)
    cap = roomy._memory.slot_bytes + 3 * roomy._memory.input_bytes(32)
    tight, reference = twins(tmp_path, device=device, device_memory=cap)
    widths = []
    tight._templates.layers[0].mlp.up_proj.register_forward_hook(
        lambda _m, _a, out: widths.append(out.shape[1])
    )
    assert_steps_match(tight, reference, steps)
    assert tight._runner.latest.placement.by_slice and set(widths) == {6, 2, 10, 4}
    if device == "cpu":
        assert_same_bits(tight, roomy)


@pytest.mark.gpu
def test_products_in_bfloat16_add_up_in_float32():
    total = GradientSum(torch.full((16, 16), torch.nan, device="cuda"))
    # Each product is 257, which bfloat16 would round.
    left = torch.ones(16, 257, dtype=torch.bfloat16, device="cuda")
    for _ in range(2):
        total.add_product(left, left.T)
    assert (total.values == 514).all()
