"""The simulated driver forgives nothing that a real one might punish."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import driver_calls as cuda
import gpu_sim

pytestmark = pytest.mark.gpu


def test_the_host_cannot_read_device_memory():
    child = cuda.in_child("with driver.context(0): ctypes.string_at(driver.make('cuMemAlloc_v2', 64), 8)")
    assert child.returncode == -signal.SIGSEGV


def test_calls_fail_before_init():
    child = cuda.in_child("print(driver.status('cuStreamSynchronize', 0))")
    assert int(child.stdout) == cuda.NOT_INITIALIZED


def test_a_new_thread_has_no_context(driver):
    with ThreadPoolExecutor() as pool:
        for name in ("cuStreamSynchronize", "cuCtxPopCurrent_v2"):
            assert pool.submit(driver.status, name, 0).result() == cuda.INVALID_CONTEXT
    counts = gpu_sim.counts()
    assert (counts["misuses"], counts["off_main_thread.cuStreamSynchronize"]) == (2, 1)


def test_resources_are_refused_in_another_context(driver):
    stream, event = driver.make("cuStreamCreate", 1), driver.make("cuEventCreate", 0)
    memory = driver.make("cuMemAlloc_v2", 8)
    with driver.context(1):
        assert driver.status("cuStreamSynchronize", stream) == cuda.INVALID_HANDLE
        assert driver.status("cuEventRecord", event, 0) == cuda.INVALID_HANDLE
        assert driver.status("cuMemsetD8Async", memory, 0, 8, 0) == cuda.INVALID_VALUE


def test_a_missing_wait_reads_stale_bytes(driver):
    writer, reader = driver.make("cuStreamCreate", 1), driver.make("cuStreamCreate", 1)
    memory, written = driver.make("cuMemAlloc_v2", 4), driver.make("cuEventCreate", 0)
    driver.call("cuMemsetD8Async", memory, 7, 4, writer)
    driver.call("cuEventRecord", written, writer)
    assert driver.read(memory, 4, reader) == b"\xff" * 4
    driver.call("cuStreamWaitEvent", reader, written, 0)
    assert driver.read(memory, 4, reader) == b"\x07" * 4


@pytest.mark.parametrize(("eager", "uploaded"), [(False, b"old!new!"), (True, b"old!old!")])
def test_a_pinned_source_is_read_late_and_a_pageable_one_at_the_call(driver, eager, uploaded):
    memory, host = driver.make("cuMemAlloc_v2", 8), ctypes.create_string_buffer(b"old!")
    with gpu_sim.configured(eager=eager):
        driver.call("cuMemcpyHtoDAsync_v2", memory, host, 4, 0)
        with driver.pinned(host, 4):
            driver.call("cuMemcpyHtoDAsync_v2", memory + 4, host, 4, 0)
            host.value = b"new!"
    assert driver.read(memory, 8) == uploaded
    counts = gpu_sim.counts()
    assert counts["bytes.driver.to_device.pinned"] == counts["bytes.driver.to_device.pageable"] == 4


def test_a_copy_stays_within_one_allocation_and_one_pinned_range(driver):
    memory, host = driver.make("cuMemAlloc_v2", 16), ctypes.create_string_buffer(32)
    assert driver.status("cuMemcpyDtoHAsync_v2", host, memory, 17, 0) == cuda.INVALID_VALUE
    with driver.pinned(host, 8), driver.pinned(ctypes.addressof(host) + 8, 8):
        assert driver.status("cuMemcpyDtoHAsync_v2", host, memory, 9, 0) == cuda.INVALID_VALUE


def test_limits_refuse_memory(driver):
    with gpu_sim.configured(memory_bytes=1024, driver_pin_limit=0):
        assert driver.status("cuMemAlloc_v2", ctypes.create_string_buffer(8), 1025) == cuda.OUT_OF_MEMORY
        assert (
            driver.status("cuMemHostRegister_v2", ctypes.create_string_buffer(8), 8, 0) == cuda.OUT_OF_MEMORY
        )


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"driver_version": 11080}, cuda.UNSUPPORTED_PTX_VERSION),
        ({"gpu": "v100"}, cuda.INVALID_PTX),
        ({"gpu": "t4", "driver_version": 12000}, cuda.INVALID_IMAGE),
    ],
)
def test_a_module_must_suit_the_machine_and_have_been_translated(driver, settings, status):
    with gpu_sim.configured(**settings):
        ptx = cuda.module({}).encode()
        assert driver.status("cuModuleLoadData", ctypes.create_string_buffer(8), ptx) == status
