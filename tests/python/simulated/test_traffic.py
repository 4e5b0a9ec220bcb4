"""What a save sends over the link, and how often it calls the driver. These are counts, not speeds."""

import json
from pathlib import Path

import pytest
import torch

import gpu_sim
import tidemill
from checkpoint.training import held, trusting
from simulated import programs
from simulated.machines import run_on
from tidemill import Checkpointer
from torchrun import torchrun

pytestmark = pytest.mark.gpu

LEFT_TO_THE_HOST = {
    "zstd without nvCOMP": (lambda x: x, "zstd"),
    "int32": (lambda x: torch.randint(2**31 - 1, x.shape, dtype=torch.int32), "auto"),
    "half pruned": (lambda x: x * (torch.rand_like(x) < 0.5), "auto"),
    "dead columns": (lambda x: x * (torch.rand(512) < 0.8).repeat_interleave(2), "auto"),
}


@pytest.fixture(autouse=True)
def checked_kernels():
    """The self-check, which a process runs once, has its own traffic."""
    tidemill.compress(torch.ones(1, device="cuda"))


@pytest.mark.parametrize("case", LEFT_TO_THE_HOST)
def test_tiles_that_the_gpu_does_not_encode_cross_raw_and_pinned_for_the_encoder_pool(case, tmp_path):
    make, codec = LEFT_TO_THE_HOST[case]
    torch.manual_seed(0)
    values = make(torch.randn(1024, 1024))
    state = programs.weights([values.cuda()])
    blank = programs.weights([torch.zeros_like(values).cuda()])
    gpu_sim.reset()
    with trusting(Checkpointer(tmp_path / "gpu", codec=codec)) as ckpt:
        # The encoder pool cannot start, so the fence has done without it.
        with held(ckpt):
            handle = ckpt.save(1, state)
            ckpt.fence()
            state["weights"][0].data.zero_()
        ckpt.wait()
        assert gpu_sim.counts()["bytes.driver.to_host.pinned"] == pytest.approx(values.nbytes, rel=0.001)
        ckpt.restore(blank)
    counts = gpu_sim.counts()
    assert counts["bytes.driver.to_host.pageable"] == counts["bytes.driver.to_device.pageable"] == 0
    assert torch.equal(blank["weights"][0].cpu(), values)
    with Checkpointer(tmp_path / "cpu", codec=codec) as ckpt:
        on_host = ckpt.save(1, programs.weights([values]))
    assert handle.stats.stored_bytes == on_host.stats.stored_bytes


def test_batches_fill_the_gpu_and_the_host_waits_once_for_each(tmp_path):
    tiles, resident = 20, 4
    outcome = run_on({"multiprocessors": resident // 2}, programs.save_in_batches, tmp_path, tiles)
    first, second, stored_bytes = outcome.value
    batches = tiles // resident
    # One more launch checksums every tile, on the caller's stream.
    assert (second["launches.encode_kernel"], second["blocks.encode_kernel"]) == (batches + 1, 2 * tiles)
    assert second["largest_grid.pack_kernel"] == resident
    # The others are for the samples, for the last download, and for each save's checksums, long done.
    assert second["cuEventSynchronize"] == batches + 4
    assert second["bytes.driver.to_host.pinned"] == pytest.approx(stored_bytes, rel=0.001)
    assert second["cuMemcpyDtoHAsync"] < tiles

    # Only the pool's own thread pins staging, in one slab, and only the caller's allocates.
    assert first["off_main_thread.cuMemHostRegister"] == 1
    assert first["off_main_thread.cuMemAlloc"] == first["off_main_thread.cuModuleLoadData"] == 0
    assert second["cuMemHostRegister"] == second["cuMemAlloc"] == 0


def test_copies_on_the_gpu_stay_within_their_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("tidemill._checkpoint.request._MOST_CLONED_BYTES", 1 << 20)
    views = [torch.randn(256, 512, device="cuda").T for _ in range(6)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"weights": views})
    assert torch.cuda.max_memory_allocated() - before == 1 << 20
    programs.assert_stored(ckpt, views)


def test_two_gpus_resume_under_ddp_and_fsdp2_and_download_only_what_they_store(tmp_path):
    with gpu_sim.configured(devices=3):
        torchrun(2, Path(__file__).with_name("two_gpus.py"), tmp_path)
    for rank in (0, 1):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found.pop("contexts") == [f"context.{rank + 1}"]
        assert list(found) == ["ddp", "fsdp2"]
        for figures in found.values():
            assert figures["encoded_tiles"] > 0
            assert figures["downloaded"] == pytest.approx(figures["stored"], rel=0.05)


# PTX instructions of all threads, divided by 32, for a MiB. They do not vary, so a costly change shows.
@pytest.mark.parametrize(
    ("dtype", "encode", "decode"),
    [(torch.bfloat16, 1.62e6, 1.32e6), (torch.float32, 1.08e6, 0.88e6)],
    ids=str,
)
def test_the_kernels_keep_to_their_instruction_counts(dtype, encode, decode):
    torch.manual_seed(0)
    columns = 2048 // dtype.itemsize
    tensor = (torch.randn(512, columns) * torch.randn(512, 1).exp() * torch.randn(1, columns).exp()).to(dtype)
    gpu_sim.reset()
    assert tidemill.compress(tensor.cuda()) == tidemill.compress(tensor)
    counts = gpu_sim.counts()
    assert 0 < counts["warp_instructions.encode_kernel"] + counts["warp_instructions.pack_kernel"] <= encode
    assert 0 < counts["warp_instructions.decode_kernel"] <= decode
