"""DeepSpeedCheckpoints, on DeepSpeed's CPU accelerator and two gloo ranks."""

import pytest
from frameworks import deepspeed_cpu
from frameworks import deepspeed_folder_jobs as folder_jobs
from frameworks import deepspeed_jobs as jobs

import forked
import forked_ranks

forked.preload(*deepspeed_cpu.PRELOADED)

CASES = {
    "0": {"stage": 0},
    "0-fp16": {"stage": 0, "precision": "fp16"},
    "0-bf16": {"stage": 0, "precision": "bf16"},
    "1": {"stage": 1},
    "1-bf16-optimizer": {"stage": 1, "precision": "bf16", "data_types": {"grad_accum_dtype": "fp32"}},
    "2-bf16": {"stage": 2, "precision": "bf16"},
    "2-fp16": {"stage": 2, "precision": "fp16"},
    "3": {"stage": 3},
    "3-fp16": {"stage": 3, "precision": "fp16"},
    "3-offloaded-parameters": {"stage": 3, "precision": "bf16", "offload": ["param"]},
}
WITH_CPU_ADAM = {
    "2": {"stage": 2, "precision": "bf16", "offload": ["optimizer"]},
    "3": {"stage": 3, "precision": "bf16", "offload": ["optimizer", "param"]},
}


def test_lazy_saves_hold_what_deepspeeds_files_do_and_resume_to_the_bit(tmp_path):
    forked_ranks.run(2, jobs.same_as_deepspeed, tmp_path, CASES)


def test_the_same_with_the_optimizer_offloaded_to_cpu_adam(tmp_path):
    forked_ranks.run(2, jobs.same_as_deepspeed, tmp_path, WITH_CPU_ADAM)


def test_the_state_is_read_late_and_the_fence_precedes_every_write(tmp_path):
    forked_ranks.run(2, jobs.only_the_step_is_lazy, tmp_path)


def test_muon_is_copied_at_once(tmp_path):
    forked_ranks.run(2, jobs.muon_is_copied, tmp_path)


@pytest.mark.parametrize("stage", [2, 3], ids=["one tag saved again", "a tag for each step"])
def test_a_kill_in_mid_save_resumes_from_the_last_commit(tmp_path, stage, command):
    forked_ranks.run_until_killed(2, 3, jobs.train_and_save, tmp_path, stage, 3)
    assert list(tmp_path.glob("*/*.partial"))
    assert forked_ranks.run(2, jobs.resume_beside_a_plain_run, tmp_path, stage, 4) == [2, 2]
    tagged = tmp_path / (tmp_path / "latest").read_text()
    assert "ZeRO partitions" in command("convert", tagged, tmp_path / "a.pt", "--rank", 0).err


def test_tags_and_latest_beside_deepspeeds_own_checkpoints(tmp_path):
    forked_ranks.run(2, folder_jobs.tags, tmp_path)


def test_failures_reach_every_rank_and_leave_latest_alone(tmp_path):
    forked_ranks.run(2, folder_jobs.failures, tmp_path)


def test_the_options_of_loading_and_another_number_of_ranks(tmp_path):
    forked_ranks.run(2, folder_jobs.options, tmp_path)
    forked_ranks.run(1, folder_jobs.on_one_rank, tmp_path)


def test_what_is_not_supported_is_refused_before_training(tmp_path):
    forked_ranks.run(2, folder_jobs.refusals, tmp_path)


def test_the_example_and_the_manual(tmp_path):
    forked_ranks.run(2, folder_jobs.manual, tmp_path)
