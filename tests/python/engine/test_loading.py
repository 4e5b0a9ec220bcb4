"""Models and options as users bring them."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from engine.tiny import (
    DENSE,
    assert_steps_match,
    packed,
    padded,
    plain,
    tiny_config,
    tiny_engine,
    tiny_model,
    twins,
    values,
)
from tidemill import Engine, Error
from tidemill._engine import sizes
from tidemill._engine.hf import check


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, encoding="utf-8", **changes):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}), encoding=encoding)


def edit_weights(folder, changes):
    file = folder / "model.safetensors"
    merged = {**load_file(file), **changes}
    save_file({name: value.clone() for name, value in merged.items() if value is not None}, file)


def test_sharded_half_precision_weights_and_the_generation_config_come_through(tmp_path):
    model = tiny_model().half()
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    edit_config(tmp_path / "in", encoding="utf-8-sig")
    Engine.from_pretrained(tmp_path / "in", device="cpu", dtype="bf16").save_pretrained(tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.float().state_dict(), rtol=0, atol=0)
    assert loaded.generation_config.eos_token_id == [2, 9]


def test_weights_saved_without_the_models_prefix_load(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.save_pretrained(tmp_path)
    loaded = values(Engine.from_pretrained(tmp_path, device="cpu"))["model"]
    assert torch.equal(loaded["transformer.wte.weight"], model.lm_head.weight)


def test_unused_tensors_get_a_warning(folder):
    edit_weights(folder, {"value_head.weight": torch.ones(3)})
    with pytest.warns(UserWarning, match="value_head"):
        Engine.from_pretrained(folder, device="cpu")


def pickle_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def truncate_weights(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])


def index_only(folder, shard):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: folder.rename(folder.with_suffix(".gone")), "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (pickle_weights, "pickled"),
        (truncate_weights, "download complete"),
        (lambda folder: index_only(folder, "part.safetensors"), "lacks part.safetensors"),
        (lambda folder: index_only(folder, "../part.safetensors"), "files beside it"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), r"quantised \(awq"),
        (lambda folder: edit_config(folder, model_type="homemade"), "does not know"),
        (lambda folder: edit_config(folder, model_type="t5"), "not a decoder-only"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "invalid config"),
        (lambda folder: edit_config(folder, intermediate_size=64), "but the config says"),
        (lambda folder: edit_config(folder, tie_word_embeddings=True), "their weights differ"),
        (lambda folder: edit_weights(folder, {"lm_head.weight": None}), "lack 1 .* lm_head"),
        (lambda folder: edit_weights(folder, {"model.norm.weight": torch.ones(32).char()}), "quantised"),
    ],
)
def test_a_model_that_cannot_be_trained_gets_one_line(folder, spoil, message):
    spoil(folder)
    with pytest.raises(Error, match=message) as caught:
        Engine.from_pretrained(folder, device="cpu")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"dtype": torch.float16}, "dtype must be"),
        ({"lr": math.nan}, "lr must be"),
        ({"betas": (0.9, 1.0)}, "below 1"),
        ({"eps": 0}, "eps must be"),
        ({"max_grad_norm": 0}, "pass None"),
        ({"update": "streaming"}, "max_grad_norm=None"),
        ({"freeze": ["encoder.*"]}, "matches no parameter"),
        ({"freeze": "*"}, "nothing to train"),
        ({"router_loss": True}, "no router loss"),
        ({"device_memory": 1000}, "raise device_memory"),
        ({"learning_rate": 1}, "no option 'learning_rate'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Error, match=message):
        tiny_engine(**options)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.ones(2, 3), "expected a dict"),
        ({"input_ids": [[3, 4]]}, "labels is missing"),
        ({**plain(), "weights": [1]}, "unknown key"),
        ({**plain(), "labels": plain(1)["labels"]}, "has shape"),
        ({"input_ids": [[3, 96]], "labels": [[3, 4]]}, "input_ids must be from 0 to 95, found 96"),
        ({"input_ids": [[3, 4]], "labels": [[3, -1]]}, "labels must be from"),
        ({"input_ids": [[3.0, 4.0]], "labels": [[3, 4]]}, "must hold integers"),
        ({"input_ids": [[3, 4], [5]], "labels": [[3, 4], [5]]}, "not a matrix"),
        ({"input_ids": [], "labels": []}, "not empty"),
        (plain(1, 65), "positions of this gpt2"),
        ({**packed(), "attention_mask": [[0] + [1] * 15]}, "only on the right"),
    ],
)
def test_a_bad_micro_batch_is_named(batch, message):
    with pytest.raises(Error, match=f"micro-batch 1: .*{message}"):
        tiny_engine("gpt2").step([plain(), batch])


def test_fresh_weights_follow_the_seed_and_the_familys_initialisation():
    config = {"hidden_size": 128}
    ours = values(tiny_engine("gpt2", config=config))["model"]
    torch.testing.assert_close(ours, values(tiny_engine("gpt2", config=config, dtype="bf16"))["model"])
    for name, theirs in AutoModelForCausalLM.from_config(tiny_config("gpt2", **config)).named_parameters():
        assert ours[name].norm() == pytest.approx(theirs.norm().item(), rel=0.05)


def test_sizes_come_from_the_config_alone():
    measured = sizes.measure(AutoConfig.for_model("llama"))
    assert measured.outer.parameters + sum(layer.parameters for layer in measured.layers) == 6_738_415_616


@pytest.mark.parametrize(("family", "config"), [("granite", DENSE), ("gptj", {"rotary_dim": 4})])
def test_an_unlisted_family_runs_with_a_notice_and_without_packing(family, config, device, tmp_path):
    with pytest.warns(UserWarning, match="Its only check"):
        engine, reference = twins(tmp_path, family, config=config, device=device)
    assert_steps_match(engine, reference, [[plain(), padded()], [plain()]])
    with pytest.raises(Error, match="packed"):
        engine.step([packed()])


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("opt", {"layerdrop": 1e-9}, "its loss is"),  # It draws random numbers between its layers.
        ("gemma3n_text", {}, "layer at a time"),
    ],
)
def test_a_family_that_would_train_wrongly_is_refused(family, config, reason):
    with pytest.raises(Error, match=reason):
        Engine.from_config(AutoConfig.for_model(family, **config), device="cpu")


@pytest.mark.parametrize(("family", "width"), [("qwen3_5", 512), ("deepseek_v32", 112)])
def test_the_check_shrinks_width_and_keeps_depth(family, width):
    config = AutoConfig.for_model(family)
    small = next(check._shrunken(config))
    assert small.get_text_config().hidden_size == width
    assert small.get_text_config().num_hidden_layers == config.get_text_config().num_hidden_layers
    assert check._parameter_count(small) < 40_000_000


def test_a_copy_that_was_shrunk_wrongly_gives_way_to_the_next(monkeypatch):
    broken, good = tiny_config("granite", **DENSE), tiny_config("granite", **DENSE)
    broken.num_key_value_heads = 3
    monkeypatch.setattr(check, "_shrunken", lambda _: [broken, good])
    assert check._first_that_runs(good, False).config is good
