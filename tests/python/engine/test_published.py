"""Quantised releases, and frozen weights that stay in the form they were published in."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import quantised_models
import tidemill
from engine.tiny import (
    HYPER,
    MIXED,
    Reference,
    assert_same_bits,
    assert_steps_match,
    keeping,
    padded,
    plain,
    tiny_engine,
    tiny_model,
    values,
)
from source_models import edit_json
from tidemill import Engine, Error
from tidemill._engine import base, published, sizes
from tidemill._engine.hf import source

FROZEN = ["*.mlp.*", "*embed*"]


def load(folder, device="cpu", dtype="float32", **options):
    return keeping(Engine.from_pretrained(folder, device=device, dtype=dtype, **HYPER, **options), MIXED)


def quantised(folder, kind, dtype=torch.float32):
    """Writes a model, and returns transformers' own dequantisation of it."""
    if kind == "gpt_oss":
        quantised_models.mxfp4(folder)
        settings = Mxfp4Config(dequantize=True)
    else:
        quantised_models.fp8(folder, kind, block=(4, 8))
        settings = FineGrainedFP8Config(weight_block_size=(4, 8), dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, dtype=dtype).to(dtype)


@pytest.mark.parametrize("freeze", [[], FROZEN], ids=["whole", "frozen"])
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3"])
def test_a_quantised_release_trains_and_exports_as_its_dequantised_model(kind, freeze, device, tmp_path):
    model = quantised(tmp_path / "in", kind)
    engine = load(tmp_path / "in", device, freeze=freeze)
    for name, expected in model.state_dict().items():
        assert torch.equal(engine._state.values(name), expected), name
    assert_steps_match(engine, Reference(model, device, **HYPER, freeze=freeze), [[padded(), plain()]] * 2)

    engine.save_pretrained(tmp_path / "out")
    assert "quant" not in (tmp_path / "out" / "config.json").read_text()
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert all(torch.equal(each, engine._state.values(name)) for name, each in loaded.state_dict().items())


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_the_device_expands_to_transformers_bfloat16_values(kind, device, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "ELEMENTS_AT_ONCE", {"cpu": 700, "cuda": 700})
    model = quantised(tmp_path, kind, torch.bfloat16)
    engine = load(tmp_path, device, "bfloat16", freeze="*.layers.*")
    engine.evaluate([plain()])
    for name, expected in model.model.layers[-1].named_parameters():
        assert torch.equal(engine._templates.layers[-1].get_parameter(name).cpu(), expected), name


def test_fp8_blocks_that_are_cut_short_keep_the_configs_size(tmp_path):
    """DeepSeek-V3 has 576 rows in blocks of 128. Its layer for multi-token prediction is quantised too."""
    extra = {"model.layers.4.eh_proj.weight": torch.randn(32, 64)}
    exact = quantised_models.fp8(tmp_path / "in", "deepseek_v3", block=(12, 20), extra=extra)
    with pytest.warns(UserWarning, match="1 tensors that this model does not use"):
        engine = load(tmp_path / "in", freeze=FROZEN)
    assert engine._state._weights["model.layers.1.mlp.experts.gate_up_proj"].form.scheme == "fp8"
    engine.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), exact, rtol=0, atol=0)


def test_one_scale_for_a_tensor_works_and_scales_for_activations_are_reported(tmp_path):
    exact = quantised_models.fp8(tmp_path, "mistral", block=(64, 64))
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        tensors[name] = tensors[name].reshape(())
        tensors[name.replace("weight_scale_inv", "activation_scale")] = torch.ones(())
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": None}
    )
    with pytest.warns(UserWarning, match="28 scales for quantising activations"):
        engine = load(tmp_path)
    torch.testing.assert_close(values(engine)["model"], exact, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("up_proj.weight_scale_inv", None, "lacks .*up_proj.weight_scale_inv"),
        ("up_proj.weight_scale_inv", torch.ones(5, 3), r"scales of shape \[5, 3\] do not fit"),
    ],
)
def test_codes_without_their_scales_are_refused(name, value, message, tmp_path):
    quantised_models.fp8(tmp_path, "qwen3")
    tensors = load_file(tmp_path / "model.safetensors") | {f"model.layers.0.mlp.{name}": value}
    save_file(
        {key: each for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors"
    )
    with pytest.raises(Error, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("given", "message"), [(None, "if it is MXFP4, put"), ("mxfp4", "must be an object")]
)
def test_a_config_that_does_not_name_its_scheme_is_refused(given, message, tmp_path):
    edit_json(quantised_models.mxfp4(tmp_path) / "config.json", quantization_config=given)
    with pytest.raises(Error, match=message):
        load(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert load(tmp_path).step([plain()]).grad_norm > 0


def test_codes_that_were_left_beside_dequantised_weights_are_only_reported(tmp_path):
    codes = load_file(quantised_models.mxfp4(tmp_path / "base") / "model.safetensors")
    load(tmp_path / "base").save_pretrained(tmp_path / "both")
    file = tmp_path / "both" / "model.safetensors"
    save_file(codes | {name: each.clone() for name, each in load_file(file).items()}, file)
    with pytest.warns(UserWarning, match="_blocks"):
        engine = load(tmp_path / "both")
    assert engine.evaluate([plain()]).loss == load(tmp_path / "base").evaluate([plain()]).loss


def test_the_advice_for_another_scheme_works(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(Error, match=r"\(gptq\).*unquantised release.*delete quantization_config"):
        load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load(tmp_path).step([plain()]).loss > 0


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "bfloat16", "float16"])
def test_frozen_weights_cross_the_link_at_their_size_in_the_files(kind, tmp_path):
    if kind.endswith("float16"):
        tiny_model().to(getattr(torch, kind)).save_pretrained(tmp_path)
    else:
        quantised(tmp_path, kind)
    engine = load(tmp_path, freeze="*.layers.*")
    layer = [each for name, each in load_file(tmp_path / "model.safetensors").items() if ".layers.3." in name]
    stored = sum(each.nbytes for each in layer)
    assert (
        stored <= torch.from_dlpack(engine._pipeline.weights(4)).nbytes < stored + 256 * min(len(layer), 20)
    )
    found = source.resolve(tmp_path)
    for files in (found.weight_files, ()):
        assert sizes.measure(found.config, ["*.layers.*"], files=files).layers[3].published_bytes == stored


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_frozen_weights_train_and_are_saved_as_float32_ones_are(dtype, device, tmp_path):
    model = tiny_model().to(dtype)
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    narrow, wide = (load(tmp_path / name, device, freeze=FROZEN) for name in ("narrow", "wide"))
    assert narrow.step([padded()]).loss == wide.step([padded()]).loss
    tidemill.save(narrow, tmp_path / "narrow.tide")
    assert tidemill.load(tmp_path / "narrow.tide")["version"] == 1
    assert_same_bits(tidemill.load(tmp_path / "narrow.tide"), wide)

    # Another model's checkpoint, whose frozen weights need all 32 bits.
    other = tiny_engine(device=device, freeze=FROZEN)
    with tidemill.Checkpointer(tmp_path / "other") as ckpt:
        ckpt.save(1, {"engine": other})
        ckpt.wait()
        ckpt.restore({"engine": narrow})
    assert narrow.step([padded()]).loss == other.step([padded()]).loss
    assert_same_bits(narrow, other)


def test_a_checkpoint_refers_to_quantised_frozen_weights(tmp_path, command):
    quantised_models.mxfp4(tmp_path / "in")
    engine, resumed = (load(tmp_path / "in", freeze=FROZEN) for _ in range(2))
    engine.step([plain()])
    with tidemill.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, {"engine": engine})
        ckpt.wait()
        assert not any("mlp" in name for name in ckpt.load()["engine"]["model"])
        ckpt.restore({"engine": resumed})
    assert resumed.evaluate([plain()]) == engine.evaluate([plain()])
    engine.save_pretrained(tmp_path / "direct")
    assert command("export", tmp_path / "run", tmp_path / "later").code == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("direct", "later")}) == 1


def test_digests_stay_as_the_layout_specifies_them():
    """Every later release must compute these, or it would refuse the bases of stored checkpoints."""
    two = published.plain(torch.tensor([[1.0, -2.0]], dtype=torch.bfloat16))
    assert base.digest(two) == "c8e5e93ed47a175663ff39ae11593216"
    codes = torch.ones(3, 2).to(torch.float8_e4m3fn)
    cut_short = published.fp8("", codes, torch.tensor([[2.0], [4.0]]), (2, 2))
    assert base.digest(cut_short) == "fb45ff219151f79c2cbf59792a1becda"
