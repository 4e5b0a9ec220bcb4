"""Which masks and kernels attention gets."""

import math

import pytest
import torch
from torch.nn import functional

import gpu_sim
from engine.tiny import assert_steps_match, packed, padded, plain, tiny_config, tiny_engine, twins
from tidemill._engine import attention
from tidemill._engine.batches import read_micro_batches
from tidemill._engine.hf import families


@pytest.fixture
def attention_calls(monkeypatch):
    """For each call of SDPA, whether its query needs a gradient and whether it has a mask."""
    calls = []
    real = functional.scaled_dot_product_attention

    def record(query, *args, attn_mask=None, **kwargs):
        calls.append({"gradient": query.requires_grad, "mask": attn_mask is not None})
        return real(query, *args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", record)
    return calls


@pytest.mark.parametrize("name", [None, "sdpa", "eager", "flash_attention_2", "flex_attention"])
def test_packing_needs_an_attention_that_keeps_examples_apart(name):
    config = tiny_config(attn_implementation=name)
    assert families.supports_packing(config) == (name in (None, "sdpa", "eager"))


def test_with_dropout_both_passes_ask_for_the_same_kernel(attention_calls, device):
    tiny_engine(config={"attention_dropout": 0.2}, device=device).step([plain()])
    assert [call["gradient"] for call in attention_calls] == [True] * 7


def test_padding_on_the_right_needs_no_mask(attention_calls):
    tiny_engine().step([padded()])
    assert [call["mask"] for call in attention_calls] == [False] * 7


@pytest.mark.parametrize("case", ["target after padding", "jump in positions", "not causal"])
def test_a_mask_on_the_right_is_kept_where_it_matters(case, tmp_path):
    batch = padded()
    if case == "target after padding":
        batch["labels"][2, 8] = 5
    if case == "jump in positions":
        batch["position_ids"] = 2 * torch.arange(11)[None]
    engine, reference = twins(tmp_path, config={"is_causal": False} if case == "not causal" else {})
    assert_steps_match(engine, reference, [[batch]])


def test_the_router_loss_does_not_call_bincount_which_waits_for_a_gpu(monkeypatch):
    engine = tiny_engine("mixtral")
    monkeypatch.setattr(torch, "bincount", lambda *_, **__: pytest.fail("bincount was called"))
    assert not engine.step([plain()]).skipped


def examples_of(lengths, device="cpu"):
    return attention.Examples(lengths, torch.tensor([0, *lengths], device=device).cumsum(0).int())


def under_a_mask(query, key, value, starts, window, scale):
    """Attention as its definition has it, in float32."""
    index = torch.arange(len(query), device=query.device)
    example, back = (index[:, None] >= starts).sum(1), index[:, None] - index
    seen = (example[:, None] == example) & (back >= 0) & (back < (window or len(query)))
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -math.inf).softmax(-1), value.float())


@pytest.fixture
def varlen_calls(monkeypatch):
    """Counts the calls of `varlen_attn`. The simulator has no such kernel, so there it is the definition."""
    calls, real = [], attention._varlen_attn()

    def counted(query, key, value, starts, key_starts, longest, _longest_key, *, scale, window_size):
        calls.append(len(query))
        if not gpu_sim.is_active():
            layout = starts, key_starts, longest, longest
            return real(query, key, value, *layout, scale=scale, window_size=window_size)
        assert starts.dtype == torch.int32 and longest == starts.diff().max() and window_size[1] == 0
        return under_a_mask(query, key, value, starts, window_size[0] + 1, scale).to(query.dtype)

    monkeypatch.setattr(attention, "_varlen_attn", lambda: counted)
    if gpu_sim.is_active():
        monkeypatch.setattr(attention, "_has_flash", lambda query: query.dtype == torch.bfloat16)
    attention._checked_varlen.cache_clear()
    yield calls
    attention._checked_varlen.cache_clear()


def assert_attends(lengths, window, value_size, dtype, device):
    torch.manual_seed(0)
    shapes = [(4, 16), (2, 16), (2, value_size), (4, value_size)]
    *inputs, gradient = (torch.randn(sum(lengths), *shape).to(device, dtype) for shape in shapes)
    inputs, examples = [each.requires_grad_() for each in inputs], examples_of(lengths, device)
    ours = attention.attend(*inputs, examples, window=window, scale=0.3, dropout=0)
    expected = under_a_mask(*inputs, examples.starts, window, 0.3).to(dtype)
    results = [(each, *torch.autograd.grad(each, inputs, gradient)) for each in (ours, expected)]
    for got, wanted in zip(*results, strict=True):
        bound = 1e-5 if dtype == torch.float32 else 0.02
        assert (got - wanted).float().norm() <= bound * (wanted.float().norm() + 1)


LAYOUTS = pytest.mark.parametrize(
    ("lengths", "window", "value_size"),
    [([9, 9, 1, 30], None, 16), ([30, 4, 4], 5, 8), ([20, 20], 11, 16), ([3, 17], 1, 16), ([5, 6], 6, 16)],
)


@LAYOUTS
def test_examples_attend_as_under_a_mask(lengths, window, value_size, device, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 8)
    assert_attends(lengths, window, value_size, torch.float32, device)


@pytest.mark.gpu
@LAYOUTS
def test_varlen_attention_attends_as_under_a_mask(lengths, window, value_size, varlen_calls):
    assert_attends(lengths, window, value_size, torch.bfloat16, "cuda")
    assert varlen_calls[-1] == sum(lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt2", "deepseek_v3"])
def test_packed_rows_train_through_varlen_attention(family, varlen_calls, tmp_path):
    engine, reference = twins(tmp_path, family, device="cuda", dtype="bfloat16")
    batches = [{key: value.repeat(2, 1) for key, value in packed().items()}]
    result = engine.step(batches)
    assert (result.loss, result.grad_norm) == pytest.approx(reference.step(batches), rel=0.02)
    assert varlen_calls.count(32) == 7


@pytest.mark.gpu
def test_a_varlen_attention_that_disagrees_is_not_used(varlen_calls, monkeypatch):
    right = attention._varlen_attn()

    def one_too_far(*args, scale, window_size):
        return right(*args, scale=scale, window_size=(window_size[0] + (window_size[0] > 0), 0))

    monkeypatch.setattr(attention, "_varlen_attn", lambda: one_too_far)
    with pytest.warns(RuntimeWarning, match="an example at a time.*differ from SDPA"):
        assert_attends([30, 4], 5, 16, torch.bfloat16, "cuda")
    assert 34 not in varlen_calls


def test_the_call_of_varlen_attention_suits_this_pytorch():
    if torch.__version__ < (2, 11):
        assert attention._varlen_attn() is None
        return
    query, key = (torch.empty(9, heads, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    for window in (None, 3):
        assert (
            attention._at_once(query, key, key, examples_of([4, 5], "meta"), window, 0.3).shape == query.shape
        )


def test_packed_rows_need_no_mask(attention_calls):
    tiny_engine().step([packed()])
    assert [call["mask"] for call in attention_calls] == [False] * 3 * 7


@pytest.mark.parametrize(("family", "lengths"), [("llama", [7, 8]), ("mixtral", [7, 3, 1, 1, 1, 1, 1])])
def test_padding_at_position_zero_joins_the_last_example_unless_a_router_counts_it(family, lengths, tmp_path):
    engine, reference = twins(tmp_path, family)
    batch = packed((7, 3, 1, 1, 1, 1, 1))
    assert_steps_match(engine, reference, [[batch]])
    [read] = read_micro_batches(batch, engine._limits)
    assert read.lengths == lengths


def test_cudnn_gets_only_a_few_round_shapes(monkeypatch):
    engine, planned = tiny_engine(config={"num_hidden_layers": 1}), set()
    real = functional.scaled_dot_product_attention

    def record(query, *args, **kwargs):
        if torch.backends.cuda.cudnn_sdp_enabled():
            planned.add((query.shape[0], query.shape[2]))
        return real(query, *args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", record)
    engine.step([plain(1, 100), packed((128, 256)), *(plain(rows, 128) for rows in range(1, 11))])
    assert planned == {(rows, 128) for rows in range(1, 9)}
    assert torch.backends.cuda.cudnn_sdp_enabled()
