"""The text of multimodal models, against transformers' own multimodal classes."""

import shutil
import warnings
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engine.multimodal_models import IMAGE_TOKEN, MULTIMODAL, TEXT, is_vision, multimodal_config, publish
from engine.tiny import (
    HYPER,
    MIXED,
    Reference,
    assert_steps_match,
    keeping,
    packed,
    padded,
    plain,
    twins,
    values,
)
from quantised_models import fp8_tensor
from source_models import edit_json, load_whole, tensors
from tidemill import Engine, Error
from tidemill._engine import sizes
from tidemill._engine.hf import models, versions

UNEVEN = [plain(1, 5), padded(), padded((4, 9), left=True)]
every_model = pytest.mark.parametrize(("family", "text"), MULTIMODAL)


def load(folder, device="cpu", **options):
    with warnings.catch_warnings(action="error", category=UserWarning):  # No check, and no unknown tensors.
        engine = Engine.from_pretrained(folder, device=device, **{"dtype": "float32", **HYPER, **options})
    return keeping(engine, MIXED)


def reference_for(model, device):
    if getattr(model.config.text_config, "output_router_logits", False):
        # Before transformers 5.27 these classes do not look for this in their config.
        model.forward = partial(type(model).forward, model, output_router_logits=True)
    return Reference(model, device, **HYPER)


def assert_match(engine, reference, steps):
    assert_steps_match(engine, reference, steps, rename=partial(models.published_name, engine.config))


def assert_same_layout_and_vision(source, out):
    before, after = tensors(source), tensors(out)
    assert {key: each.shape for key, each in after.items()} == {k: v.shape for k, v in before.items()}
    for key in before:
        if is_vision(key) or key.startswith("mtp."):
            torch.testing.assert_close(after[key], before[key], rtol=0, atol=0)


def assert_exports_whole(engine, source, out, dtype="float32"):
    engine.save_pretrained(out, dtype=dtype)
    assert_same_layout_and_vision(source, out)
    loaded = load_whole(models.published_class(engine.config), out).state_dict()
    for name, value in values(engine)["model"].items():
        assert is_vision(name) or loaded[models.published_name(engine.config, name)].equal(
            value.to(getattr(torch, dtype))
        )
    assert (out / "preprocessor_config.json").exists()


@every_model
def test_training_and_export_match_the_multimodal_class(family, text, device, tmp_path):
    model = publish(source := tmp_path / "in", multimodal_config(family, text))
    engine = load(source, device)
    assert models.published_class(engine.config) is type(model)
    assert engine.supports_packing == (family in ("gemma3", "mistral3", "qwen3_vl", "qwen3_vl_moe"))
    assert_match(
        engine, reference_for(model, device), [UNEVEN, [packed() if engine.supports_packing else plain()]]
    )
    assert_exports_whole(engine, source, tmp_path / "out")

    row = packed((7, 3, 6))
    if engine.supports_packing:
        row["labels"][0, :10] = -100
        alone = {key: row[key][:, 10:] for key in ("input_ids", "labels")}
        assert engine.evaluate([row]).loss == pytest.approx(engine.evaluate([alone]).loss, rel=1e-5)
    else:
        with pytest.raises(Error, match="packed"):
            engine.step([row])


@every_model
def test_dropout_tying_and_bfloat16_match_the_multimodal_class(family, text, device, tmp_path):
    model = publish(
        source := tmp_path / "in", multimodal_config(family, text, tied=True, attention_dropout=0.2)
    )
    assert_match(load(source, device), reference_for(model, device), [[padded()]])

    engine = load(source, device, dtype="bfloat16")
    reference = reference_for(AutoModelForImageTextToText.from_pretrained(source, dtype="bfloat16"), device)
    torch.manual_seed(0)
    loss, norm = reference.step([padded()])
    torch.manual_seed(0)
    result = engine.step([padded()])
    assert (result.loss, result.grad_norm) == (pytest.approx(loss, rel=2e-3), pytest.approx(norm, rel=0.02))
    assert_exports_whole(engine, source, tmp_path / "out", "bfloat16")


@pytest.mark.parametrize("family", TEXT)
def test_a_language_model_that_is_published_alone_matches_pytorch(family, device, tmp_path):
    engine, reference = twins(tmp_path / "in", family, config=TEXT[family], device=device)
    assert_steps_match(engine, reference, [[*UNEVEN, packed()] if engine.supports_packing else UNEVEN])
    engine.save_pretrained(tmp_path / "out")
    loaded = load_whole(AutoModelForCausalLM, tmp_path / "out").state_dict()
    assert all(loaded[name].equal(value) for name, value in values(engine)["model"].items())


@pytest.mark.parametrize(
    ("family", "embeddings", "holds_vision"),
    [
        ("gemma3", "model.language_model.embed_tokens.weight", True),
        ("llama4", "model.embed_tokens.weight", False),
        ("qwen3_5", "model.embed_tokens.weight", False),
        ("qwen3_vl_moe", "model.language_model.embed_tokens.weight", False),
        ("mistral3", "model.language_model.embed_tokens.weight", False),
    ],
)
def test_a_checkpoints_names_stay_and_a_newer_transformers_is_checked(
    family, embeddings, holds_vision, monkeypatch
):
    monkeypatch.setattr(versions.transformers, "__version__", f"{versions.FIRST_UNTESTED}.0")
    with pytest.warns(UserWarning, match="is newer .* matched autograd's"):
        state = Engine.from_config(multimodal_config(family), device="cpu").state_dict()
    assert embeddings in state["model"]
    assert any(map(is_vision, state["model"])) == holds_vision
    assert set(state["optimizer"]["exp_avg"]) == {name for name in state["model"] if not is_vision(name)}


@pytest.mark.parametrize(
    ("family", "kind", "warning"),
    [
        ("qwen3_5", AutoModelForCausalLM, "the language model alone"),
        ("mistral3", AutoModelForImageTextToText, "good only for text"),
    ],
)
def test_without_the_source_the_export_still_computes_the_same_on_text(family, kind, warning, tmp_path):
    publish(source := tmp_path / "in", multimodal_config(family, tied=True))
    engine = load(source)
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match=f"no longer holds .* {warning}"):
        engine.save_pretrained(out := tmp_path / "out")
    assert kind.from_pretrained(out)(**plain()).loss.item() == pytest.approx(
        engine.evaluate([plain()]).loss, rel=1e-5
    )


def test_a_micro_batch_with_an_image_is_refused_by_name():
    engine = Engine.from_config(multimodal_config("qwen3_vl"), device="cpu")
    batch, marked = plain(), plain()
    marked["input_ids"][1, 4] = IMAGE_TOKEN
    zeros = torch.zeros_like(batch["input_ids"])
    for given, named in [
        (
            batch | {"pixel_values": torch.ones(4, 3), "image_grid_thw": [[1, 2, 2]]},
            "pixel_values, image_grid_thw",
        ),
        (batch | {"pixel_values_videos": torch.ones(4, 3)}, "pixel_values_videos"),
        (batch | {"input_features": torch.ones(1, 4, 3)}, "input_features"),
        (batch | {"mm_token_type_ids": zeros + 1}, "mm_token_type_ids"),
    ]:
        with pytest.raises(Error, match=f"micro-batch 1: .*{named}.* only on text"):
            engine.step([batch, given])
    assert engine.steps == 0
    with pytest.warns(UserWarning, match="a row has token 1, the config's image_token_id"):
        engine.evaluate([marked])
    from_processor = batch | {"pixel_values": None, "token_type_ids": zeros, "mm_token_type_ids": zeros}
    assert engine.evaluate([from_processor]).loss == engine.evaluate([batch]).loss


def test_the_size_of_llama_4_scout_leaves_out_its_vision_tower():
    measured = sizes.measure(AutoConfig.for_model("llama4"))
    assert sum(block.parameters for block in (measured.outer, *measured.layers)) == 107_769_861_120


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize(
    ("family", "targets"),
    [("gemma3", ["q_proj"]), ("llama4", None), ("qwen3_5", None), ("qwen3_vl_moe", None)],
)
def test_an_adapter_is_trained_and_merged_as_by_peft_on_the_multimodal_class(family, targets, tmp_path):
    model = publish(source := tmp_path / "in", multimodal_config(family))
    engine = load(
        source, lora={"r": 4, "init_lora_weights": False, "target_modules": targets}, router_loss=False
    )
    engine.save_adapter(tmp_path / "adapter")
    model.config.text_config.output_router_logits = False
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
    assert not any(is_vision(name) for name, _ in model.named_parameters() if name not in frozen)
    reference = Reference(model, "cpu", **HYPER, freeze=frozen)
    result = engine.step([padded()])
    assert (result.loss, result.grad_norm) == pytest.approx(reference.step([padded()]), rel=1e-4)

    auto = peft.AutoPeftModelForCausalLM if family == "gemma3" else peft.AutoPeftModel
    assert type(auto.from_pretrained(tmp_path / "adapter").get_base_model()) is type(model.get_base_model())

    engine.save_pretrained(out := tmp_path / "out")
    merged = load_whole(AutoModelForImageTextToText, out).state_dict()
    torch.testing.assert_close(merged, reference.model.merge_and_unload().state_dict(), rtol=0, atol=1e-4)
    assert_same_layout_and_vision(source, out)


@pytest.mark.parametrize("inner", [8, 16], ids=["oblong", "square"])
def test_fp8_experts_that_are_published_transposed_stay_fp8(inner, tmp_path):
    publish(source := tmp_path / "in", multimodal_config("qwen3_vl_moe", moe_intermediate_size=inner))
    stored = load_file(source / "model.safetensors")
    exact = {}
    for name in [name for name in stored if ".experts." in name]:
        codes, scales, values = zip(*(fp8_tensor(each, (4, 8)) for each in stored[name]), strict=True)
        stored[name], stored[f"{name}_scale_inv"], exact[name] = map(torch.stack, (codes, scales, values))
    save_file(stored, source / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [4, 8]}
    edit_json(source / "config.json", quantization_config=settings)
    engine = load(source, freeze="*.experts.*")
    assert {engine._state._weights[name].form.scheme for name in exact} == {"fp8"}
    engine.save_pretrained(tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert all(torch.equal(exported[name], values) for name, values in exact.items())


def test_a_model_whose_layers_differ_in_head_size_can_be_measured():
    assert sizes.measure(AutoConfig.for_model("gemma4")).attention_size > 0
