"""Adapters that PEFT wrote with the embeddings in them."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.tiny import VOCABULARY, plain, tiny_model
from source_models import edit_json
from tidemill import Engine, Error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GROWN = VOCABULARY + 5


def write_adapter(folder, model, rows, **settings):
    """Returns a batch with the last token in it, and PEFT's loss on it."""
    model.save_pretrained(folder / "base")
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder / "adapter", save_embedding_layers=True)
    batch = plain()
    batch["input_ids"][0, 3] = batch["labels"][0, 3] = rows - 1
    return batch, pytest.approx(model(**batch).loss.item(), rel=1e-5)


def load(folder):
    return Engine.from_pretrained(folder / "base", lora=folder / "adapter", device="cpu", lr=0.01)


@pytest.mark.parametrize("rows", [VOCABULARY, GROWN])
@pytest.mark.parametrize(
    ("family", "whole", "tied"),
    [
        ("llama", ["embed_tokens", "lm_head"], False),
        ("llama", ["model.embed_tokens", "lm_head"], False),
        ("qwen2", ["embed_tokens", "lm_head"], True),
        ("qwen2", ["embed_tokens"], True),
        ("gpt2", ["wte", "lm_head"], True),
    ],
)
def test_embeddings_that_are_trained_whole_load_and_go_back(family, whole, tied, rows, tmp_path):
    settings = {"modules_to_save": list(whole), "ensure_weight_tying": tied}
    batch, expected = write_adapter(tmp_path, tiny_model(family), rows, **settings)
    engine = load(tmp_path)
    assert engine.step([batch]).loss == expected
    engine.save_adapter(tmp_path / "ours")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(rows)
    theirs = peft.PeftModel.from_pretrained(model, tmp_path / "ours")(**batch).loss.item()
    assert engine.evaluate([batch]).loss == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_advice_for_resized_embeddings_that_are_frozen_works(family, tmp_path):
    batch, expected = write_adapter(tmp_path, tiny_model(family), GROWN)
    with pytest.raises(Error, match=f"embeddings of {GROWN} rows") as refusal:
        load(tmp_path)
    advised = re.search(", put (.*) in its", str(refusal.value))[1]
    edit_json(tmp_path / "adapter" / "adapter_config.json", **json.loads(f"{{{advised}}}"))
    assert load(tmp_path).evaluate([batch]).loss == expected


def test_embeddings_that_were_trained_apart_are_never_tied_again(tmp_path):
    model = tiny_model("qwen2")
    batch, expected = write_adapter(tmp_path, model, VOCABULARY, modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(Error, match="would untie"):
        load(tmp_path)
    edit_json(tmp_path / "adapter" / "adapter_config.json", ensure_weight_tying=True)
    with pytest.raises(Error, match=r"they differ.*tie_word_embeddings=False"):
        load(tmp_path)
    untied = AutoModelForCausalLM.from_pretrained(tmp_path / "base", tie_word_embeddings=False)
    untied.lm_head.weight.data.copy_(untied.get_input_embeddings().weight)
    untied.save_pretrained(tmp_path / "base")
    assert load(tmp_path).evaluate([batch]).loss == expected
