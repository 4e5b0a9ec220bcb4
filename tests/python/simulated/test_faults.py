"""Things that go wrong in the middle of a save, a restore or a `compress` on a GPU that was sound."""

import pytest
import torch

import gpu_sim
import tidemill
from checkpoint.training import flip, held, trusting
from simulated import programs
from simulated.machines import run_on
from tidemill import Checkpointer

pytestmark = pytest.mark.gpu
# Two tiles make a batch.
NARROW = {"multiprocessors": 1}


FAULTS = pytest.mark.parametrize(
    ("fault", "cause"),
    [({"corrupt_kernel": "encode_kernel"}, "does not decode"), ({"failing_kernel": "all"}, "cannot launch")],
    ids=["wrong bytes", "a failed launch"],
)


@FAULTS
def test_a_kernel_that_goes_wrong_later_loses_no_checkpoint(fault, cause, tmp_path):
    outcome = run_on(NARROW, programs.break_a_kernel_between_saves, tmp_path, fault)
    assert outcome.value == ([1, 2, 3], None)
    (warning,) = outcome.warnings
    assert cause in warning


@FAULTS
@pytest.mark.parametrize("first", ["compress", "decompress"])
def test_the_host_takes_over_a_blob_from_a_kernel_that_goes_wrong(fault, cause, first):
    outcome = run_on(NARROW, programs.code_with_a_broken_kernel, fault, first)
    (warning,) = outcome.warnings
    assert cause in warning


def test_damage_after_the_gpus_own_check_fails_that_call_alone(tmp_path):
    fault = {"corrupt_kernel": "pack_kernel"}
    steps, error = run_on(NARROW, programs.break_a_kernel_between_saves, tmp_path, fault).value
    assert steps == [1, 3]
    assert "damaged on its way" in error

    tensor = torch.randn(64, 1024, device="cuda")
    blob = tidemill.compress(tensor)
    with gpu_sim.configured(**fault), pytest.raises(tidemill.Error, match="damaged on its way"):
        tidemill.compress(tensor)
    assert tidemill.compress(tensor) == blob


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T], ids=["dense", "transposed"])
def test_a_write_of_one_value_around_the_fence_discards_that_save(view, tmp_path):
    state = programs.weights([view(torch.randn(64, 128, device="cuda"))])
    with trusting(Checkpointer(tmp_path, staging_bytes=0)) as ckpt:
        with held(ckpt):
            # This fills the pool, which holds up the lane before it reaches the next save.
            ckpt.save(1, programs.weights([torch.randn(1024, 1024, device="cuda")]))
            handle = ckpt.save(2, state)
            state["weights"][0].data[1, 2] += 1
        with pytest.raises(tidemill.Error, match="weights/0 was written to"):
            handle.wait()
        with pytest.warns(UserWarning, match="weights/0"):
            ckpt.save(3, state)
    assert ckpt.steps() == [1, 3]


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_restored(tmp_path):
    state = {"weight": torch.randn(64, 1024, device="cuda")}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        expected = state["weight"].clone()
        state["weight"] += 1
        newest = ckpt.save(2, state).wait()
        flip(tmp_path / newest / "rank-0.tide", 50_000)
        with pytest.warns(UserWarning, match="chunk 0 of weight is damaged"):
            assert ckpt.restore(state) == 1
    assert torch.equal(state["weight"], expected)


def test_a_full_disk_ends_a_save_that_waits_for_room_and_the_next_one_works(tmp_path):
    assert "step 1 was not saved" in run_on(NARROW, programs.save_to_a_full_disk, tmp_path).value
