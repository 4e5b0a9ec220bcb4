"""GPUs and drivers other than the best: the kernels run, or raw bytes cross with one warning."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file
from transformers import LlamaConfig

import gpu_sim
from simulated import programs
from simulated.machines import run_on, total

pytestmark = pytest.mark.gpu
WAITS_FOR_THE_DEVICE = ("cuModuleLoadData", "cuModuleGetFunction")


def pageable_bytes(counts):
    return counts["bytes.driver.to_host.pageable"] + counts["bytes.driver.to_device.pageable"]


@pytest.mark.parametrize(
    "settings", [{}, {"gpu": "t4", "driver_version": 12000}], ids=["H100", "T4, driver 525"]
)
def test_the_kernels_run(settings, tmp_path):
    outcome = run_on(settings, programs.save_and_resume, tmp_path)
    assert outcome.warnings == []
    counts = outcome.value
    assert min(counts[f"launches.{name}_kernel"] for name in ("encode", "pack", "decode")) > 0
    assert pageable_bytes(counts) == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpu": "v100"}, "compute capability 7.5 or later, and it has 7.0"),
        ({"driver_version": 11080}, "driver 525 (CUDA 12.0) or later, and this one is for CUDA 11.8"),
        ({"corrupt_kernel": "encode_kernel"}, "self-check (it encodes other bytes"),
        ({"corrupt_kernel": "gather_kernel"}, "self-check (it encodes other bytes"),
        ({"corrupt_kernel": "decode_kernel"}, "self-check (it decodes other bytes"),
        ({"failing_kernel": "all"}, "cannot launch"),
        ({"memory_bytes": 38 << 20}, "too little free memory"),
    ],
    ids=lambda value: next(iter(map(str, value.items()))) if isinstance(value, dict) else "",
)
def test_without_kernels_raw_bytes_cross_pinned_with_one_warning(settings, cause, tmp_path):
    outcome = run_on(settings, programs.save_and_resume, tmp_path)
    (warning,) = outcome.warnings
    assert cause in warning
    assert total(outcome.value, "launches.") == pageable_bytes(outcome.value) == 0
    assert outcome.value["bytes.driver.to_host.pinned"] > 20 * 20_000 * 4


def test_a_refusal_to_pin_costs_a_warning(tmp_path):
    outcome = run_on({"driver_pin_limit": 0}, programs.save_and_resume, tmp_path)
    (warning,) = outcome.warnings
    assert "cannot pin" in warning
    assert outcome.value["launches.encode_kernel"] > 0


def test_the_engine_trains_the_same_when_nothing_can_be_pinned():
    pinned = run_on({}, programs.train_an_engine)
    assert (pinned.warnings, pageable_bytes(pinned.counts)) == ([], 0)
    # PyTorch cannot work without a few bytes, for `item()`.
    refused = run_on({"driver_pin_limit": 0, "runtime_pin_limit": 32}, programs.train_an_engine)
    (warning,) = refused.warnings
    assert "cannot pin" in warning
    assert refused.counts["refused.cudaHostAlloc"] > 0
    assert refused.value == pinned.value


def test_the_engine_needs_no_kernels():
    outcome = run_on({"gpu": "v100", "driver_version": 11080}, programs.train_an_engine)
    assert (outcome.warnings, outcome.counts["cuModuleLoadData"]) == ([], 0)


def test_another_makers_gpu_is_saved_through_pytorch(tmp_path):
    outcome = run_on({}, programs.save_and_resume_on_rocm, tmp_path)
    (warning,) = outcome.warnings
    assert "AMD" in warning
    assert total(outcome.value, "bytes.driver.") == total(outcome.value, "launches.") == 0


def test_train_refuses_another_makers_gpu_before_it_reads_weights_or_data(tmp_path):
    LlamaConfig().save_pretrained(tmp_path / "model")
    save_file({}, tmp_path / "model/model.safetensors")
    (tmp_path / "model/data.txt").write_text("the tide turns")
    code, printed = run_on({}, programs.train_on_rocm, tmp_path / "model", tmp_path / "run").value
    assert code == 1
    assert "cannot train on cuda:0: it is an AMD GPU" in printed


@pytest.mark.parametrize("gpu", ["h100", "v100"])
def test_views_are_saved_without_a_copy_on_the_gpu(gpu, tmp_path):
    outcome = run_on({"gpu": gpu}, programs.save_views, tmp_path)
    assert outcome.value == 0
    assert (outcome.counts["launches.gather_kernel"] > 0) == (gpu == "h100")


@pytest.mark.parametrize("gpu", ["h100", "v100"])
def test_saves_and_restores_come_after_the_callers_stream(gpu, tmp_path):
    assert run_on({"gpu": gpu}, programs.save_what_is_still_on_its_way, tmp_path).value


def test_without_kernels_a_narrow_view_moves_only_its_own_bytes(tmp_path):
    outcome = run_on({"gpu": "v100"}, programs.save_columns, tmp_path)
    assert pageable_bytes(outcome.counts) == outcome.value


def test_a_batch_too_small_to_be_fast_is_not_used_and_batches_grow_with_free_memory(tmp_path):
    outcome = run_on({}, programs.save_as_memory_comes_free, tmp_path)
    assert outcome.value == [0, 6, 20]
    (warning,) = outcome.warnings
    assert "Leave 86 MiB of it free" in warning


def test_a_large_state_crosses_raw_in_few_copies_and_waits(tmp_path):
    tiles = 140
    _, counts, _ = run_on({"gpu": "v100"}, programs.save_in_batches, tmp_path, tiles).value
    assert counts["cuMemcpyDtoHAsync"] <= tiles / 4 + 2
    assert counts["cuEventSynchronize"] <= 4


def test_zstd_runs_on_the_gpu_where_nvcomp_is(tmp_path):
    outcome = run_on({}, programs.save_with_nvcomp, tmp_path)
    assert outcome.warnings == []
    encoded, decoded = outcome.value
    assert encoded == decoded == 3
    assert outcome.counts["bytes.driver.to_host.pinned"] < 1 << 20


def test_an_nvcomp_too_new_for_the_driver_costs_a_warning_and_not_the_kernels(tmp_path):
    outcome = run_on({"driver_version": 12020}, programs.save_with_nvcomp, tmp_path)
    (warning,) = outcome.warnings
    assert "nvCOMP does not work on cuda:0" in warning
    assert outcome.counts["launches.pack_kernel"] > 0


def test_one_process_saves_from_two_gpus_and_leaves_the_others_alone(tmp_path):
    outcome = run_on({"devices": 4}, programs.save_from_two_gpus, tmp_path)
    assert (outcome.value, outcome.warnings) == (0, [])
    assert outcome.counts["context.3"] == 0
    assert outcome.counts["cuModuleLoadData"] == 2
    # The saving threads never load kernels, and neither do a restore's.
    assert [name for name in WAITS_FOR_THE_DEVICE if outcome.counts[f"off_main_thread.{name}"]] == []


def test_the_gpu_tests_fail_without_the_kernels():
    """The second gets no warning, since the first had it."""
    tests = Path(__file__).parents[1] / "checkpoint/test_capture.py"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", tests]
    with gpu_sim.configured(gpu="v100"):
        result = subprocess.run([*command, "-k", "nothing_from_after"], capture_output=True, text=True)
    assert "2 failed" in result.stdout
    assert "the GPU's kernels are not in use" in result.stdout
