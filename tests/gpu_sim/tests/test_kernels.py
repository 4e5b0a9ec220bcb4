"""A simulated kernel is stopped by what a real one might get away with."""

import signal
import struct

import pytest

import driver_calls as cuda
import gpu_sim

pytestmark = pytest.mark.gpu

FAULTS = {
    "misaligned": ("ld.global.u32 %r, [%out+2]", "misaligned access"),
    "past_shared": ("ld.shared.u32 %r, [scratch+16]", "outside shared memory"),
    "wrong_space": ("cvta.shared.u64 %w, scratch; ld.global.u8 %r, [%w]", "outside this device's memory"),
    "half_a_warp": ("setp.lt.u32 %p, %t, 16; @%p bar.warp.sync -1", "divergence: lanes in the mask"),
    "half_a_block": ("setp.lt.u32 %p, %t, 16; @%p bar.sync 0", "divergence: only some threads"),
}
PTX = cuda.module(
    {name: body for name, (body, _) in FAULTS.items()}
    | {
        "zero": "st.global.u64 [%out], 0",
        "race": "setp.eq.u32 %p, %t, 0; @%p st.shared.u64 [scratch], 7; ld.shared.u64 %w, [scratch];"
        "st.global.u64 [%out], %w",
    }
)


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    return cuda.build(PTX, tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_ends_the_process_and_says_where(library, name):
    child = cuda.in_child(
        f"ctypes.CDLL({str(library)!r})\n"
        "with driver.context(0):\n"
        f"    driver.launch(driver.function({PTX!r}, {name!r}), driver.make('cuMemAlloc_v2', 512))\n"
        "    driver.call('cuStreamSynchronize', 0)"
    )
    assert child.returncode == -signal.SIGABRT
    assert FAULTS[name][1] in child.stderr
    assert f"in {name}, block 0" in child.stderr


def test_a_missing_barrier_shows_in_one_of_two_launches(driver):
    output, seen = driver.make("cuMemAlloc_v2", 256), []
    for _ in range(2):
        assert driver.launch(driver.function(PTX, "race"), output) == 0
        seen.append(struct.unpack("32Q", driver.read(output, 256))[31])
    assert seen.count(7) == 1


def test_launches_are_counted(driver):
    output = driver.make("cuMemAlloc_v2", 512)
    for blocks in (3, 2):
        assert driver.launch(driver.function(PTX, "zero"), output, blocks, threads=64) == 0
    assert driver.read(output, 512) == bytes(512)
    counts = gpu_sim.counts()
    assert (counts["launches.zero"], counts["blocks.zero"], counts["largest_grid.zero"]) == (2, 5, 3)
    # Five blocks of two warps, and five instructions with those that every kernel here has.
    assert counts["warp_instructions.zero"] == counts["issue_slots.zero"] == 5 * 2 * 5


def test_faults_can_be_injected(driver):
    output, zero = driver.make("cuMemAlloc_v2", 256), driver.function(PTX, "zero")
    with gpu_sim.configured(failing_kernel="zero"):
        assert driver.launch(zero, output) == cuda.LAUNCH_OUT_OF_RESOURCES
    with gpu_sim.configured(corrupt_kernel="zero"):
        assert driver.launch(zero, output) == 0
    assert int.from_bytes(driver.read(output, 256)).bit_count() == 1
