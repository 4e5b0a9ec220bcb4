import math

import pytest

from tidemill._cli.estimates import Job, SavePath, daly_interval


def save_path(codec=100, staging_bytes=0):
    return SavePath(ratio=2, storage=5, codec=codec, copy=90, staging_bytes=staging_bytes)


def test_the_slower_of_codec_and_storage_sets_the_pace():
    assert (save_path().speed, save_path(codec=4).speed) == (10, 4)


@pytest.mark.parametrize(
    ("window", "staging_bytes", "stall"), [(100, 0, 0), (20, 0, 80), (20, 500, 30), (20, 1000, 8)]
)
def test_the_fence_copies_what_fits_and_waits_for_the_rest(window, staging_bytes, stall):
    assert save_path(staging_bytes=staging_bytes).stall_seconds(1000, window) == stall


@pytest.mark.parametrize("stall", [1, 60, 2000])
def test_dalys_interval_minimises_the_expected_run_time(stall):
    mtbf = 20000

    def slowdown(work):
        """Wall time for a unit of work under exponentially distributed failures."""
        return mtbf * math.expm1((work + stall) / mtbf) / work

    best = daly_interval(stall, mtbf)
    assert slowdown(best) < min(slowdown(best * 0.98), slowdown(best * 1.02))


def test_dalys_interval_is_at_most_the_time_between_failures():
    assert daly_interval(60000, 20000) == 20000


def test_saving_faster_than_storage_never_idles_more_than_the_month():
    job = Job(1000, gpus=1, interval=25, step_time=0, keep=0, gpu_price=0, storage_price=0, mtbf=1e6)
    costs = job.monthly_costs(save_path(staging_bytes=1000))
    assert costs["blocking"]["idle_gpu_hours"] == 720
    assert costs["lazy"]["stall_seconds"] == 85
    assert costs["lazy"]["written_bytes"] == 5 * 720 * 3600
    assert costs["lazy"]["advised_interval_seconds"] >= costs["lazy"]["write_seconds"]
