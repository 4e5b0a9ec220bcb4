"""LoRA against PEFT: training, adapters' files, merging and checkpoints."""

import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantised_models
import tidemill
from engine.tiny import (
    ALL,
    HYPER,
    MIXED,
    NOTHING,
    Reference,
    assert_same_bits,
    keeping,
    padded,
    plain,
    tiny_engine,
    tiny_model,
    values,
)
from source_models import edit_json
from tidemill import Engine, Error

# B starts as zeros otherwise, and then A has no gradient.
RANDOM = {"r": 4, "lora_alpha": 6, "init_lora_weights": False}


@pytest.fixture
def base(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def adapted(base, lora=RANDOM, device="cpu", most=MIXED, **options):
    torch.manual_seed(1)
    options = {"dtype": "float32", **HYPER, **options}
    return keeping(Engine.from_pretrained(base, lora=lora, device=device, **options), most)


def in_peft(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).float()
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


def assert_trains_as_peft(engine, base, folder, device="cpu"):
    """From the Engine's own adapter file. Returns PEFT's model after two steps."""
    engine.save_adapter(folder)
    model = in_peft(base, folder)
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
    reference = Reference(model, device, **HYPER, freeze=frozen)
    for seed, batches in enumerate([[padded()], [plain()]]):
        torch.manual_seed(seed)
        expected = reference.step(batches)
        torch.manual_seed(seed)
        result = engine.step(batches)
        torch.testing.assert_close((result.loss, result.grad_norm), expected, rtol=1e-4, atol=0)
    engine.save_adapter(folder)
    theirs = peft.get_peft_model_state_dict(reference.model.cpu(), save_embedding_layers=False)
    torch.testing.assert_close(load_file(folder / "adapter_model.safetensors"), theirs, rtol=0, atol=5e-5)
    return reference.model


@pytest.mark.filterwarnings("error:.*(adapter keys|fan_in_fan_out)")
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3", "qwen3_next", "mxfp4"])
def test_every_matrix_is_adapted_trained_and_merged_as_in_peft(family, device, tmp_path):
    base = tmp_path / "base"
    if family == "mxfp4":
        quantised_models.mxfp4(base)
    else:
        tiny_model(family).save_pretrained(base)
    engine = adapted(base, device=device)
    matrices = {
        name for name, each in engine._state._weights.items() if len(each.shape) > 1 and "bias" not in name
    }
    left = {name for name in matrices if "lora_" not in name} - {
        t.weight for t in engine._state.adapter.targets
    }
    assert {name.split(".")[-2] for name in left} <= {
        "embed_tokens",
        "lm_head",
        "wte",
        "wpe",
        "gate",
        "router",
        "conv1d",
    }
    model = assert_trains_as_peft(engine, base, tmp_path / "adapter", device)

    engine.save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"lora_dropout": 0.3, "use_rslora": True, "target_modules": ["v_proj", "down_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        (
            "llama",
            {"target_modules": r".*\.[qv]_proj", "rank_pattern": {"q_proj": 2}, "modules_to_save": ["norm"]},
        ),
        ("qwen2", {"target_modules": "all-linear", "bias": "all"}),
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"target_modules": ["gate", "gate_proj", "up_proj", "down_proj"]}),
        (
            "gpt_oss",
            {
                "target_modules": ["q_proj"],
                "layers_to_transform": [2],
                "target_parameters": ["3.mlp.experts.down_proj"],
            },
        ),
    ],
)
def test_pefts_settings_mean_what_they_do_there(family, settings, tmp_path):
    tiny_model(family).bfloat16().save_pretrained(tmp_path / "base")
    engine = adapted(tmp_path / "base", RANDOM | settings)
    model = assert_trains_as_peft(engine, tmp_path / "base", tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    again = adapted(tmp_path / "base", tmp_path / "theirs")
    torch.testing.assert_close(values(again)["model"], values(engine)["model"], rtol=0, atol=5e-5)
    assert again.evaluate([plain()]).loss == pytest.approx(engine.evaluate([plain()]).loss, rel=1e-4)


def test_a_new_adapter_changes_nothing_and_follows_the_seed(base):
    engine = adapted(base, peft.LoraConfig(r=4))
    alone = Engine.from_pretrained(base, device="cpu")
    assert engine.evaluate([plain()]).loss == alone.evaluate([plain()]).loss
    assert_same_bits(engine, adapted(base, {"r": 4}))
    first = values(engine)["model"]["model.layers.0.mlp.down_proj.lora_A.weight"]
    assert 0.9 < first.abs().max() * 48**0.5 <= 1
    with pytest.raises(Error, match="without lora="):
        alone.save_adapter(base / "adapter")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_the_device_keeps_does_not_change_the_result(dtype, device, tmp_path):
    quantised_models.mxfp4(tmp_path)
    engines = [adapted(tmp_path, device=device, most=most, dtype=dtype) for most in (NOTHING, ALL)]
    for _ in range(2):
        assert len({engine.step([padded(), plain()]).loss for engine in engines}) == 1
    assert_same_bits(*engines)


def change_one_value(base):
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.2.mlp.up_proj.weight"].view(torch.int16)[24, 17] ^= 1
    save_file(tensors, base / "model.safetensors")


def test_a_checkpoint_holds_the_adapter_alone_and_knows_its_base(base, tmp_path):
    engine = adapted(base)
    engine.step([plain()])
    with tidemill.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, {"engine": engine})
        ckpt.wait()
        saved = ckpt.load()["engine"]
        assert saved["version"] == 2 and all(".lora_" in name for name in saved["model"])

        moved = tmp_path / "moved"
        AutoModelForCausalLM.from_pretrained(base).save_pretrained(moved, max_shard_size="20KB")
        resumed, loaded = adapted(moved), adapted(moved)
        ckpt.restore({"engine": resumed})
        loaded.load_state_dict(saved)
        assert len({each.step([padded()]).loss for each in (engine, resumed, loaded)}) == 1
        assert_same_bits(engine, resumed)

        rescaled = adapted(base, RANDOM | {"lora_alpha": 8})
        with pytest.raises(Error, match=r"is 2 here, 1.5 in the checkpoint"):
            ckpt.restore({"engine": rescaled})
        assert ckpt.restore({"engine": rescaled}, accept_changes=["lora_alpha"]) == 1

        change_one_value(base)
        other = adapted(base)
        before = values(other)
        for attempt in (
            lambda: ckpt.restore({"engine": other}, accept_changes=True),
            lambda: ckpt.restore({"engine": other.state_dict()}),
            lambda: other.load_state_dict(saved, accept_changes=True),
        ):
            with pytest.raises(Error, match=r"trained on top of .*layers.2.mlp.up_proj.weight"):
                attempt()
        assert_same_bits(other, before)
        with pytest.raises(Error, match="adapter"):
            ckpt.restore({"engine": Engine.from_pretrained(moved, device="cpu")})


def test_a_checkpoint_exports_as_an_adapter_or_merged_with_the_right_base(base, tmp_path, command):
    engine = adapted(base)
    engine.step([plain()])
    tidemill.save(engine, saved := tmp_path / "engine.tide")
    engine.save_pretrained(tmp_path / "merged")
    engine.save_adapter(tmp_path / "adapter")
    moved = base.rename(tmp_path / "moved")

    def export(*flags):
        return command("export", saved, tmp_path / "out", "--force", *flags)

    def same(folder, name):
        return (tmp_path / folder / name).read_bytes() == (tmp_path / "out" / name).read_bytes()

    assert export("--adapter").code == 0
    assert same("adapter", "adapter_model.safetensors") and same("adapter", "adapter_config.json")
    assert "--model NAME|DIR says where that is now" in export().err
    assert export("--model", moved).code == 0 and same("merged", "model.safetensors")
    change_one_value(moved)
    assert "up_proj.weight in" in export("--model", moved).err and same("merged", "model.safetensors")


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (16, "lora must be PEFT's settings"),
        ({"rank": 4}, "does not know the LoRA setting 'rank'"),
        ({"use_dora": True}, "does not support the LoRA setting 'use_dora'"),
        ({"init_lora_weights": "pissa"}, "not 'pissa'"),
        ({"r": 0}, "r must be"),
        ({"use_rslora": "false"}, "use_rslora among"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be"),
        ({"lora_dropout": 1.5}, "lora_dropout must be"),
        ({"target_modules": ["q_porj"]}, "q_porj"),
        ({"target_modules": ["embed_tokens"]}, "modules_to_save"),
        ({"modules_to_save": ["lm_head"]}, "ensure_weight_tying"),
        ({"target_modules": ["lm_head"]}, "would untie"),
        ("no/such/folder", "is not a folder"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(lora, message, tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    with pytest.raises(Error, match=message):
        adapted(tmp_path, lora)


def test_an_old_peft_is_refused_with_the_cure(base, monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.13.2")
    with pytest.raises(Error, match=r"this is 0.13.2; pip install 'peft>=0.22'"):
        adapted(base)


@pytest.mark.parametrize("setting", ["target_modules", "target_parameters", "modules_to_save"])
def test_a_name_that_matches_nothing_is_reported(setting, base):
    lora = {"target_modules": ["q_proj"]}
    with pytest.warns(UserWarning, match="'k_porj' in the LoRA settings matches nothing"):
        adapted(base, lora | {setting: [*lora.get(setting, ()), "k_porj"]})


@pytest.mark.filterwarnings("error:.*matches nothing")
@pytest.mark.parametrize(
    ("settings", "layers", "kinds"),
    [
        ({"layers_to_transform": [2]}, "2", "q k v o gate_up down"),
        ({"exclude_modules": ["experts", "k_proj"], "modules_to_save": "lm_head"}, "0123", "q v o"),
        ({"_targets": ["q_proj", "down_proj"]}, "0123", "q down"),
        ({"_targets": ["experts"]}, "0123", "gate_up down"),
        ({"_targets": ["all-linear"]}, "0123", "q k v o gate_up down"),
    ],
)
def test_limits_and_the_flags_names_reach_fused_experts(settings, layers, kinds):
    engine = tiny_engine("gpt_oss", lora=settings)
    found = {
        re.search(r"(\d)\..*\.(\w+)_proj", each.weight).groups() for each in engine._state.adapter.targets
    }
    assert found == {(layer, kind) for layer in layers for kind in kinds.split()}
    assert ("lm_head.weight" in engine.state_dict()["model"]) == ("modules_to_save" in settings)


def test_the_base_is_never_replaced_and_no_folder_gets_the_adapter_twice(base, tmp_path, command):
    engine, before = adapted(base), (base / "model.safetensors").read_bytes()
    tidemill.save(engine, saved := tmp_path / "elsewhere" / "engine.tide")
    with pytest.raises(Error, match="would replace the base"):
        engine.save_pretrained(base)
    for flags in ([], ["--adapter"]):
        assert "would replace the base" in command("export", saved, base, "--force", *flags).err
    assert (base / "model.safetensors").read_bytes() == before

    engine.save_pretrained(tmp_path / "merged")
    with pytest.raises(Error, match="it holds a model"):
        engine.save_adapter(tmp_path / "merged")
    engine.save_adapter(tmp_path / "adapter")
    with pytest.raises(Error, match="holds an adapter"):
        engine.save_pretrained(tmp_path / "adapter")
    engine.save_adapter(base)
    with pytest.warns(UserWarning, match="also holds a LoRA adapter, which is not loaded"):
        Engine.from_pretrained(base, device="cpu")


def test_an_adapter_for_another_model_is_refused(base, tmp_path):
    adapted(base).save_adapter(folder := tmp_path / "adapter")
    for changes, message in (
        ({"num_hidden_layers": 5}, "lacks 14 of the tensors"),
        ({"num_hidden_layers": 3}, "holds .*layers.3"),
        ({"intermediate_size": 40}, r"this model needs \["),
    ):
        tiny_model(**changes).save_pretrained(tmp_path / "other")
        with pytest.raises(Error, match=message):
            adapted(tmp_path / "other", folder)
    edit_json(folder / "adapter_config.json", a_newer_method=True)
    with pytest.raises(Error, match="a_newer_method"):
        adapted(base, folder)
