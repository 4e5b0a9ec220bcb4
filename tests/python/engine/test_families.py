"""Every listed family against plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from engine.multimodal_models import MULTIMODAL, TEXT
from engine.tiny import (
    FAMILIES,
    HYPER,
    Reference,
    assert_steps_match,
    packed,
    padded,
    plain,
    tiny_config,
    tiny_engine,
    twins,
    values,
)
from tidemill import Error
from tidemill._engine.hf import families

DROPOUT = {
    "gpt2": {"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2},
    "gpt_neox": {"attention_dropout": 0.2, "hidden_dropout": 0.2},
    "phi3": {"attention_dropout": 0.2, "resid_pdrop": 0.2},
    "mixtral": {"attention_dropout": 0.2, "router_jitter_noise": 0.1},
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def test_the_listed_families_are_those_tested_here():
    assert {*FAMILIES, *TEXT} == families.TESTED
    assert set(MULTIMODAL) == {
        (name, text) for name, texts in families.TESTED_MULTIMODAL.items() for text in texts
    }


@every_family
def test_training_and_export_match_pytorch(family, device, tmp_path):
    engine, reference = twins(tmp_path / "in", family, device=device)
    uneven = [plain(1, 5), padded(), padded((4, 9), left=True)]
    assert_steps_match(engine, reference, [uneven, [packed()] if engine.supports_packing else [plain()]])

    engine.save_pretrained(tmp_path / "out")
    stored = [load_file(tmp_path / folder / "model.safetensors") for folder in ("in", "out")]
    assert {k: v.shape for k, v in stored[0].items()} == {k: v.shape for k, v in stored[1].items()}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in values(engine)["model"].items())


@every_family
def test_dropout_and_the_other_tying_match_pytorch(family, device, tmp_path):
    config = DROPOUT.get(family, {"attention_dropout": 0.2})
    config = {**config, "tie_word_embeddings": not tiny_config(family).tie_word_embeddings}
    engine, reference = twins(tmp_path, family, config=config, device=device)
    assert_steps_match(engine, reference, [[padded()], [plain()]])


@every_family
def test_bfloat16_matches_pytorch_in_bfloat16(family, device, tmp_path):
    engine, reference = twins(tmp_path, family, device=device, dtype="bfloat16")
    attention = reference.model.config._attn_implementation
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16", attn_implementation=attention)
    for _ in range(3):
        # Each step starts from the Engine's masters: PyTorch has none, and rounding flips a router's choices.
        model.load_state_dict(values(engine)["model"], strict=False)
        loss, norm = Reference(model, device, **HYPER).step([plain(), padded()])
        result = engine.step([plain(), padded()])
        assert result.loss == pytest.approx(loss, rel=2e-3)
        assert result.grad_norm == pytest.approx(norm, rel=0.02)


@every_family
def test_packed_examples_do_not_see_each_other(family, device):
    engine = tiny_engine(family, device=device)
    batch = packed((7, 3, 6))
    if not engine.supports_packing:
        with pytest.raises(Error, match="packed"):
            engine.step([batch])
        return
    batch["labels"][0, :10] = -100
    before = engine.evaluate([batch]).loss
    batch["input_ids"][0, :10] = 5
    assert engine.evaluate([batch]).loss == pytest.approx(before, rel=1e-6)
    alone = {key: batch[key][:, 10:] for key in ("input_ids", "labels")}
    assert engine.evaluate([alone]).loss == pytest.approx(before, rel=1e-5)
