import json

import pytest
from safetensors.torch import load_file
from transformers import GptOssConfig, LlamaConfig, MixtralConfig

H200 = ("--device", "cuda", "--device-memory", "141GB", "--host-memory", "1.5TiB", "--tflops", 400)


@pytest.fixture
def plan(command):
    def run(model, *flags):
        result = command("plan", "--json", "--model", model, *flags)
        figures = json.loads(result.out)
        assert result.code == (0 if figures["fits"] else 1)
        return figures

    return run


def test_it_counts_the_bytes_of_each_parameter(plan, model):
    sizes = {name: value.numel() for name, value in load_file(model / "model.safetensors").items()}
    total, frozen = sum(sizes.values()), sum(size for name, size in sizes.items() if ".mlp." in name)
    whole = plan(model, "--device", "cpu")
    assert (whole["parameters"], whole["state_bytes"], whole["gradient_bytes"]) == (
        total,
        12 * total,
        4 * total,
    )
    assert plan(model, "--dtype", "bf16")["gradient_bytes"] == 2 * total
    assert plan(model, "--freeze", "*.mlp.*")["state_bytes"] == 12 * total - 8 * frozen


def test_a_120b_model_fits_an_h200_from_its_config_alone(plan, command, tmp_path):
    GptOssConfig().save_pretrained(tmp_path)
    flags = (*H200, "--seq-len", 4096, "--batch-size", 128)
    figures = plan(tmp_path, *flags, "--update", "streaming")
    assert figures["fits"] and 115e9 < figures["parameters"] < 120e9
    assert figures["host_bytes"] + figures["staging_bytes"] < 1.5 * 2**40
    assert figures["device_bytes"] <= 141e9
    # A dense model would hide its uploads behind far fewer tokens.
    assert figures["tokens_to_hide_transfers"] > 20 * 400e12 / (20 * 2**30)

    refused = command("plan", "--model", tmp_path, *flags, "--host-memory", "1.4TiB")
    assert refused.code == 1
    assert "does not fit" in refused.out and "--update streaming --max-grad-norm 0" in refused.out


def test_a_cap_on_the_device_spills_layer_inputs_until_it_cannot(plan, make_model):
    model = make_model(num_hidden_layers=6)
    free = plan(model)
    capped = plan(model, "--device-memory", free["device_bytes"] - 1)
    assert capped["fits"] and capped["spilled_bytes"] == free["input_bytes"] // 7
    assert "of device memory" in plan(model, "--device-memory", "1KiB")["problem"]


def test_experts_need_more_tokens_to_hide_their_upload(plan, tmp_path):
    speeds = (*H200, "--dtype", "bf16", "--link-speed", "20GB/s")
    for chosen in (8, 2):
        MixtralConfig(num_hidden_layers=1, num_experts_per_tok=chosen).save_pretrained(tmp_path / str(chosen))
    # With every expert in use, a parameter costs two bytes on the link and two operations a token.
    dense = plan(tmp_path / "8", *speeds)["tokens_to_hide_transfers"]
    assert dense == pytest.approx(400e12 / 20e9, abs=1)
    assert 3.5 * dense < plan(tmp_path / "2", *speeds)["tokens_to_hide_transfers"] < 4 * dense


def test_huge_numbers_do_not_overflow(plan, command, model):
    most = 2**32 - 1
    figures = plan(model, *H200, "--dtype", "bf16", "--batch-size", most, "--seq-len", most)
    assert not figures["fits"] and figures["input_bytes"] == 3 * 2 * 32 * most**2
    result = command("plan", "--model", model, "--tflops", "1e308")
    assert result.code == 2 and "too large or too small" in result.err


def test_it_says_what_spare_memory_keeps(plan, command, make_model):
    model = make_model(num_hidden_layers=6)
    free = plan(model, *H200)
    assert (free["layers"], free["kept_layers"], free["resident_layers"]) == (6, 6, 6)
    flags = (*H200, "--device-memory", free["device_bytes"] + free["kept_activation_bytes"] // 3)
    capped = plan(model, *flags)
    assert (capped["kept_layers"], capped["resident_layers"]) == (2, 0)
    assert capped["step_seconds"] > free["step_seconds"]
    assert "activations of 2 of 6 layers" in command("plan", "--model", model, *flags).out


def test_an_8b_model_with_rows_of_64k_tokens_fits_24_gb(plan, tmp_path):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    LlamaConfig(**sizes, max_position_embeddings=131072).save_pretrained(tmp_path)
    figures = plan(tmp_path, *H200, "--device-memory", "24GB", "--seq-len", 65536, "--batch-size", 1)
    assert figures["fits"] and figures["sliced_layers"] == 32 and 8e9 < figures["parameters"] < 8.1e9
