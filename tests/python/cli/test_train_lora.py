"""`tidemill train --lora-rank`, and `--offload-dir`."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantised_models
import tidemill
from cli_support import weights
from engine.tiny import tiny_config
from source_models import edit_json
from tiny_tokenizer import tiny_tokenizer

IDS = torch.tensor([[3, 5, 8, 13, 21]])


def assert_adapter_is_the_merged_model(base, out):
    merged = AutoModelForCausalLM.from_pretrained(out / "model")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).float()
    before = model(IDS).logits
    model.resize_token_embeddings(merged.config.vocab_size)
    after = peft.PeftModel.from_pretrained(model, out / "model" / "adapter")(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, after, rtol=0, atol=1e-4)
    assert (after[..., : before.shape[-1]] - before).abs().max() > 0.01


def test_lora_on_a_quantised_release_resumes_exactly_and_exports_both_ways(train, command, out, tmp_path):
    base = quantised_models.mxfp4(tmp_path / "base", vocab_size=320, num_hidden_layers=4)
    tiny_tokenizer().save_pretrained(base)
    flags = {"model": base, "lora_rank": 4, "schedule": "constant", "warmup": 0}
    assert f"Adapter: {out / 'model' / 'adapter'}\nModel: " in train(**flags, steps=3).out
    assert_adapter_is_the_merged_model(base, out)

    flags["out"] = other = tmp_path / "other"
    assert "Model: " not in train(**flags, steps=1, no_merge=True).out
    assert [path.name for path in (other / "model").iterdir()] == ["adapter"]
    assert AutoTokenizer.from_pretrained(other / "model" / "adapter").chat_template
    assert "--lora-rank was 4 and is now 2" in train(1, **flags | {"lora_rank": 2}, accept_changes=True).err
    assert "--accept-changes" in train(1, **flags, lora_alpha=1).err
    train(**flags, steps=3, no_merge=True)
    assert command("export", other / "checkpoints", tmp_path / "later").code == 0
    train(**flags, steps=3)
    assert weights(out / "model") == weights(other / "model") == weights(tmp_path / "later")


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_get_embeddings_that_are_trained(tied, train, command, make_model, out, tmp_path):
    base = make_model(tie_word_embeddings=tied)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<new{number}>" for number in range(330 - len(tokenizer))])
    tokenizer.save_pretrained(base)
    assert "trained whole beside the adapter" in train(model=base, lora_rank=2, steps=1).err
    train(model=base, lora_rank=2, steps=2)
    adapter = load_file(out / "model" / "adapter" / "adapter_model.safetensors")
    assert adapter["base_model.model.lm_head.weight"].shape == (330, 32)
    assert_adapter_is_the_merged_model(base, out)
    assert command("export", out / "checkpoints", tmp_path / "later").code == 0
    assert weights(tmp_path / "later") == weights(out / "model")

    planned = json.loads(command("plan", "--json", "--model", base, "--lora-rank", 2).out)
    state = tidemill.load(out / "checkpoints")["engine"]
    assert planned["trainable"] == sum(each.numel() for each in state["optimizer"]["exp_avg"].values())

    with pytest.warns(UserWarning, match="to the adapter's 330 rows"):
        engine = tidemill.Engine.from_pretrained(base, lora=out / "model" / "adapter", device="cpu")
    engine.save_pretrained(tmp_path / "again")
    assert weights(tmp_path / "again") == weights(out / "model")
    assert engine.step([{"input_ids": IDS + 308, "labels": IDS + 308}]).grad_norm > 0


def test_frozen_rows_for_added_tokens_are_a_warning(train, make_model):
    base = make_model()
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<new{number}>" for number in range(99)])
    tokenizer.save_pretrained(base)
    said = train(model=base, lora_rank=2, steps=1, freeze="*embed*").err
    assert "--freeze covers model.embed_tokens.weight, so" in said and "trained whole" not in said


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_the_adapters_folder_has_the_tokenizer_that_the_bases_config_chose(family, train, make_model, out):
    base = make_model(tiny_config(family, vocab_size=320))
    edit_json(base / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    train(model=base, lora_rank=2, steps=1, no_merge=True)
    theirs, ours = (AutoTokenizer.from_pretrained(each) for each in (base, out / "model" / "adapter"))
    assert type(ours) is type(theirs) and "Llama" not in type(ours).__name__
    assert ours.encode("a cafe\u0301 here") == theirs.encode("a cafe\u0301 here")


def test_targets_may_be_listed_with_commas(train, out):
    train(lora_rank=2, lora_target="v_proj, q_proj", steps=1, no_merge=True)
    assert peft.PeftConfig.from_pretrained(out / "model" / "adapter").target_modules == {"q_proj", "v_proj"}


def test_plan_refuses_a_file_as_the_offload_folder(command, model):
    assert "Not a directory" in command("plan", "--model", model, "--offload-dir", model / "config.json").err


def test_the_offload_folder_may_not_be_in_the_models(train, out):
    assert "where the model will be written" in train(1, offload_dir=out / "model" / "state").err
