import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from transformers import GptOssConfig, LlamaConfig, MistralConfig, MixtralConfig

from tidemill._cli.gpus import GPUS, parse_gpu
from tidemill._engine.sizes import measure

ROOT = Path(__file__).parents[3]
PUBLISHED = runpy.run_path(ROOT / "bench/engine/published.py")["MODELS"]
GIB = 1 << 30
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


def test_long_rows_pay_for_their_attention(plan, tmp_path):
    def seconds(window, batch_size, seq_len):
        MistralConfig(sliding_window=window).save_pretrained(tmp_path)
        flags = ("--batch-size", batch_size, "--seq-len", seq_len)
        figures = plan(tmp_path, "--gpu", "H200", "--host-memory", "2TiB", *flags)
        return figures["compute_seconds"], 4 - figures["kept_layers"] / 32

    def attention(keys, passes):
        """Two products for each of 32 layers, 4,096 wide, over 8,192 tokens at 400 TFLOPS."""
        return passes * 2 * 2 * 32 * 4096 * keys * 8192 / 400e12

    (short, passes), (long, same), (windowed, _) = (
        seconds(*each) for each in ((None, 2, 4096), (None, 1, 8192), (4096, 1, 8192))
    )
    assert passes == same
    assert long - short == pytest.approx(attention(4096 - 2048, passes))
    assert windowed - short == pytest.approx(attention(3072 - 2048, passes))


def test_a_tokenizer_that_cannot_be_read_is_only_a_warning(command, make_model):
    model = make_model()
    (model / "tokenizer.json").write_text("{")
    result = command("plan", "--model", model)
    assert result.code == 0 and "This plan is for a tokenizer without added tokens" in result.err


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Saves a published model's config under its name, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def save(name):
        PUBLISHED[name].config.save_pretrained(name)
        return name

    return save


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_configs_behind_the_docs_have_the_published_number_of_parameters(name):
    found = measure(PUBLISHED[name].config)
    total = sum(block.parameters for block in (found.outer, *found.layers))
    assert total == pytest.approx(PUBLISHED[name].parameters, rel=0.002)


@pytest.mark.parametrize(
    ("name", "machine"),
    [
        ("Llama-3.1-8B", "4090, 64 GiB"),
        ("Llama-3.1-8B", "4090, 128 GiB"),
        ("Qwen3-32B", "4090, 64 GiB"),
        ("Qwen3-32B", "4090, 128 GiB"),
        ("Llama-3.3-70B", "H100, 512 GiB"),
    ],
)
def test_ordinary_machines_fine_tune_in_full_as_the_docs_say(published, monkeypatch, name, machine):
    monkeypatch.syspath_prepend(ROOT)
    fits = runpy.run_path(ROOT / "bench/engine/fits.py")
    figures = fits["plan"](published(name), machine, "Full")
    assert figures["fits"] and figures["trainable"] == figures["parameters"]
    assert figures["host_bytes"] + figures["staging_bytes"] < 0.97 * figures["assumptions"]["host_memory"]
    page = (ROOT / "docs/planning.md").read_text()
    row = page.partition(f"| {name} | Full | ")[2].partition(" |\n")[0].split(" | ")
    assert row[list(fits["MACHINES"]).index(machine)] == fits["cell"](figures)
    assert not Path("offload").exists()


def test_lora_on_gpt_oss_120b_holds_the_base_as_published(plan, published):
    flags = ("--gpu", "H100", "--host-memory", "128GiB", "--lora-rank", 16, "--no-merge")
    figures = plan(published("gpt-oss-120b"), *flags)
    # Its files take 65.2 GB.
    assert figures["fits"] and figures["frozen_bytes"] == pytest.approx(65.2e9, rel=0.01)
    adapter = figures["adapter_parameters"]
    assert (figures["adapter_bytes"], figures["checkpoint_bytes"]) == (14 * adapter, 12 * adapter)
    assert figures["export_bytes"] == 4 * adapter and figures["expanded_bytes"] > 6e9
    parts = ("frozen", "adapter", "spilled", "disk_buffer", "runtime")
    assert figures["host_bytes"] == sum(figures[f"{part}_bytes"] for part in parts)


def test_the_disk_sets_the_pace_and_wears_until_the_batch_hides_it(plan, published):
    flags = ("--gpu", "4090", "--host-memory", "96GiB", "--offload-dir", "a", "--save-every", 100)
    model = published("Llama-3.1-8B")
    one, two = plan(model, *flags), plan(model, *flags, "--offload-dir", "b", "--disk-speed", "3GiB/s")
    traffic = one["step_read_bytes"] + one["step_written_bytes"]
    assert one["step_seconds"] > one["disk_seconds"] == traffic / (2 * GIB) > one["compute_seconds"]
    assert two["disk_seconds"] == traffic / (6 * GIB)
    saves = 86400 / (100 * one["step_seconds"])
    written = saves * (100 * one["step_written_bytes"] + one["state_bytes"] + one["stored_bytes"])
    assert one["daily_written_bytes"] == pytest.approx(written)
    assert one["disk_bytes"] == one["offloaded_bytes"] + 4 * one["stored_bytes"] + 4 * one["parameters"]

    below, busy = (
        plan(model, *flags, "--batch-size", two["busy_batch_size"] + more, "--disk-speed", "6GiB/s")
        for more in (-1, 0)
    )
    assert (
        below["compute_seconds"] / below["step_seconds"]
        < 0.9
        <= busy["compute_seconds"] / busy["step_seconds"]
    )


def test_the_largest_batch_that_fits_is_the_last_that_does(plan, model):
    flags = ("--gpu", "4090", "--host-memory", "8GiB", "--device-memory", "1GiB")
    largest = plan(model, *flags)["largest_batch_size"]
    assert [plan(model, *flags, "--batch-size", largest + more)["fits"] for more in (0, 1)] == [True, False]


def test_folders_on_this_machine_are_held_against_their_free_space(plan, published, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * GIB))
    model, flags = published("Llama-3.1-8B"), ("--offload-dir", "a/b", "--offload-dir", "c", "--out", "run")
    here = ("--device", "cpu", "--tflops", 1, *flags)
    roomy = plan(model, *here, "--host-memory", "100GiB")
    assert roomy["fits"] and "run has 100 GiB free" in roomy["warnings"][-1]
    # The two folders share a disk.
    assert "of disk in a/b and has 100 GiB" in plan(model, *here, "--host-memory", "32GiB")["problem"]
    elsewhere = plan(model, "--gpu", "4090", *flags, "--host-memory", "10GiB")
    assert elsewhere["fits"] and elsewhere["offloaded_bytes"] > 100 * GIB and not elsewhere["warnings"]
    assert [path.name for path in Path().iterdir()] == [model]


def test_an_offload_folder_in_memory_gets_a_warning(plan, published):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("needs a tmpfs")
    flags = ("--device", "cpu", "--tflops", 1, "--offload-dir", "/dev/shm/absent", "--host-memory", "100GiB")
    assert "in memory" in plan(published("Llama-3.1-8B"), *flags)["warnings"][0]


def test_it_takes_a_runs_command_line_or_config_file(plan, command, train_flags, model, tmp_path):
    assert command("plan", *train_flags(out=tmp_path / "run", schedule="cosine", wandb=True)[1:]).code == 0
    (tmp_path / "run.yaml").write_text("batch-size: 3\nlr: 1e-4\ndata: [not, read]\nlink-speed: 1GiB/s\n")
    assumed = plan(model, "--config", tmp_path / "run.yaml", "--gpu", "h100")["assumptions"]
    assert (assumed["batch_size"], assumed["link_speed"], assumed["tflops"]) == (3, GIB, 400)
    assert (assumed["gpu"], assumed["device"], assumed["dtype"]) == ("H100", "cuda", "bfloat16")
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]


def test_a_gpu_goes_by_the_names_that_people_and_drivers_use():
    names = {gpu.name: gpu.name for gpu in GPUS} | {
        "rtx-4090": "4090",
        "NVIDIA GeForce RTX 3090": "3090",
        "a100": "A100-80GB",
        "A100 40": "A100-40GB",
        "NVIDIA A100-SXM4-40GB": "A100-40GB",
        "NVIDIA A100 80GB PCIe": "A100-80GB",
        "NVIDIA H100 80GB HBM3": "H100",
        "h100_pcie": "H100-PCIe",
        "NVIDIA RTX 6000 Ada Generation": "6000-Ada",
    }
    assert {typed: parse_gpu(typed).name for typed in names} == names


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--gpu", "4091"), "4090, 3090, 5090"),
        (("--gpu", "4090", "--device", "cpu"), "not both"),
        (("--gpu", "4090", "--device-memory", "80GB"), "more than the 24 GiB"),
        (("--offload-dir", "s3://bucket/state"), "is a URL"),
        (("--update", "streaming", "--max-grad-norm", 1), "cannot clip"),
    ],
)
def test_flags_that_make_no_plan_are_refused(command, model, flags, cause):
    result = command("plan", "--model", model, *flags)
    assert result.code == 2 and cause in result.err
