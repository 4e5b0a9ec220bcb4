"""FSDPStrategy itself insists on a GPU. tests/frameworks has the rest of its tests, on the CPU."""

import pytest

import forked_ranks


@pytest.mark.gpu
def test_full_and_sharded_checkpoints_resume_bit_for_bit(tmp_path):
    from frameworks import lightning_jobs

    forked_ranks.run(2, lightning_jobs.resume_on_a_gpu, tmp_path)
