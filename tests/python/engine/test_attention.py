"""Which masks and kernels attention gets."""

import pytest
import torch
from torch.nn import functional

from engine.tiny import assert_steps_match, padded, plain, tiny_config, tiny_engine, twins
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


@pytest.mark.parametrize("attention", [None, "sdpa", "eager", "flash_attention_2", "flex_attention"])
def test_packing_needs_an_attention_that_keeps_examples_apart(attention):
    config = tiny_config(attn_implementation=attention)
    assert families.supports_packing(config) == (attention in (None, "sdpa", "eager"))


def test_with_dropout_both_passes_ask_for_the_same_kernel(attention_calls, device):
    tiny_engine(config={"attention_dropout": 0.2}, device=device).step([plain()])
    assert [call["gradient"] for call in attention_calls] == [True] * 8


def test_padding_on_the_right_needs_no_mask(attention_calls):
    tiny_engine().step([padded()])
    assert [call["mask"] for call in attention_calls] == [False] * 8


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
