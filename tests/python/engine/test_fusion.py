"""Layers and the loss through torch.compile."""

import pytest
import torch

import gpu_sim
from engine.tiny import (
    ALL,
    NOTHING,
    assert_same_bits,
    assert_steps_match,
    packed,
    padded,
    plain,
    tiny_config,
    tiny_engine,
    twins,
)
from tidemill._engine import fusion
from tidemill._engine.hf import families

pytestmark = pytest.mark.filterwarnings("error:tidemill runs:RuntimeWarning")


def trace_only(graph, inputs):
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Inductor needs a minute for each model on two cores, so only a real GPU's tests run it."""
    made, inductor = [], fusion._lower

    def lower(graph, inputs):
        made.append(graph)
        on_gpu = any(getattr(each, "is_cuda", False) for each in inputs) and not gpu_sim.is_active()
        return (inductor if on_gpu else trace_only)(graph, inputs)

    monkeypatch.setattr(fusion, "_lower", lower)
    monkeypatch.setattr(fusion, "_disagreed", set())
    torch.compiler.reset()
    return made


def test_layers_share_graphs_that_serve_any_lengths(graphs, device, tmp_path):
    engine, reference = twins(tmp_path, "mistral", device=device, compile=True)
    assert_steps_match(engine, reference, [[plain()]])
    # Attention cuts a layer into four graphs, and the loss has one.
    assert 2 <= len(graphs) <= 5
    assert_steps_match(engine, reference, [[padded()]])
    graphs.clear()
    assert_steps_match(engine, reference, [[packed(), plain(3, 9)]])
    assert not graphs and engine._templates.fused


def test_dropout_and_the_router_loss_match_pytorch(device, tmp_path):
    config = {"attention_dropout": 0.2, "router_jitter_noise": 0.1, "num_hidden_layers": 2}
    engine, reference = twins(tmp_path, "mixtral", config=config, device=device, compile=True)
    assert_steps_match(engine, reference, [[plain()], [plain(seed=1)]])
    assert engine._templates.fused


def test_an_engine_with_a_router_loss_does_not_take_the_graphs_of_one_without():
    options = {"config": {"num_hidden_layers": 1}}
    tiny_engine("mixtral", compile=True, router_loss=False, **options).step([plain()])
    fused, eager = (tiny_engine("mixtral", compile=on, **options) for on in (True, False))
    assert fused.step([plain()]).loss == pytest.approx(eager.step([plain()]).loss, rel=1e-5)
    assert fused._templates.fused


def test_a_compiled_layer_skips_its_last_product_and_keeping_changes_no_bit(monkeypatch):
    engines = [tiny_engine(compile=True, dtype="bfloat16", most=most) for most in (ALL, NOTHING)]
    real, products = torch.nn.functional.linear, []
    for engine in engines * 2:  # Until the comparisons are over.
        engine.step([plain()])
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: (products.append(1), real(*args))[1])
    for engine in engines:
        engine.step([plain()])
    assert_same_bits(*engines)
    once = 4 * 7 + 1
    assert len(products) == once + (once + 4 * 6)


def wrong_gradients(graph, inputs):
    compiled = trace_only(graph, inputs)

    def steeper(output):
        return output.detach() + 1.1 * (output - output.detach()) if torch.is_tensor(output) else output

    return lambda *args: [steeper(output) for output in compiled(*args)]


def no_compiler(_graph, _inputs):
    raise OSError("there is no C compiler")


@pytest.mark.parametrize(
    ("lower", "cause"), [(wrong_gradients, "results differ"), (no_compiler, "no C compiler")]
)
def test_a_compiler_that_fails_costs_only_a_warning(lower, cause, monkeypatch):
    monkeypatch.setattr(fusion, "_lower", lower)
    config = {"num_hidden_layers": 2, "attention_dropout": 0.2}
    eager = tiny_engine(config=config)
    eager.step([plain()])
    fused = tiny_engine(config=config, compile=True)
    with pytest.warns(RuntimeWarning, match=f"without torch.compile.*{cause}") as caught:
        fused.step([plain()])
    assert sum("tidemill runs" in str(each.message) for each in caught) == 2
    assert_same_bits(fused, eager)


def test_each_new_compilation_is_compared_too(monkeypatch):
    engine = tiny_engine(config={"num_hidden_layers": 1}, compile=True)
    engine.step([plain()])
    monkeypatch.setattr(fusion, "_lower", wrong_gradients)
    with pytest.warns(RuntimeWarning, match="results differ"):
        engine.step([plain(3, 9)])
    assert not engine._templates.fused
    # Its first shape is sound, but the wrong graph is still in PyTorch's cache.
    later = tiny_engine(config={"num_hidden_layers": 1}, compile=True)
    with pytest.warns(RuntimeWarning, match="results differ"):
        later.step([plain()])
    assert not later._templates.fused


def test_running_out_of_memory_in_the_compiler_does_not_end_fusion(monkeypatch):
    failures = [torch.OutOfMemoryError("no memory")]

    def lower(graph, inputs):
        if failures:
            raise failures.pop()
        return trace_only(graph, inputs)

    monkeypatch.setattr(fusion, "_lower", lower)
    engine = tiny_engine(config={"num_hidden_layers": 1}, compile=True)
    with pytest.warns(UserWarning, match="starts the step again"):
        engine.step([plain()])
    assert engine._templates.fused


@pytest.mark.parametrize(
    ("family", "width", "device_type", "options", "expected"),
    [
        ("llama", 1024, "cuda", {}, True),
        ("gpt2", 1024, "cuda", {}, True),
        ("llama", 1024, "cuda", {"fuse": False}, False),
        ("llama", 512, "cuda", {}, False),
        ("llama", 1024, "cpu", {}, False),
        ("granite", 1024, "cuda", {}, False),
        ("granite", 32, "cpu", {"fuse": False, "compile": True}, True),
    ],
)
def test_wide_tested_models_are_fused_on_a_gpu(family, width, device_type, options, expected):
    config = tiny_config(family, hidden_size=width)
    assert families.compiles(config, device_type, **{"fuse": True, "compile": False, **options}) == expected
