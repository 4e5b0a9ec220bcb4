"""The checks that run inside the ranks are in titan_jobs.py."""

import pytest
from titan_call import call

from forked_ranks import run, run_until_killed


def test_two_ranks_resume_bit_for_bit_in_each_layout_and_reshard(tmp_path):
    run_until_killed(2, 2, call, "to_be_killed", tmp_path / "fsdp")
    sharded, _ = run(2, call, "resumes_after_a_kill", tmp_path / "fsdp")
    stages = run(2, call, "resumes_in_each_layout", tmp_path)
    run(1, call, "loads_on_one_rank", tmp_path, stages, sharded)


@pytest.mark.parametrize(
    "job",
    [
        "saves_lazily",
        "follows_the_config",
        "refuses_before_training",
        "moves_between_managers",
        "starts_from_the_command_line",
    ],
)
def test_the_manager(tmp_path, job):
    run(1, call, job, tmp_path)
