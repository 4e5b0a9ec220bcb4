import pytest
import torch

import gpu_sim
from tidemill import _core

# The Engine and the commands keep their state on the host, so they have no use for the codec's kernels.
NEED_KERNELS = ("codec", "checkpoint", "integrations")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            # Each way of falling back from a GPU's fast path warns.
            item.add_marker(pytest.mark.filterwarnings(r"error:.*cuda.\d:RuntimeWarning"))


def pytest_runtest_setup(item):
    if item.path.parent.name == "simulated" and not gpu_sim.is_active():
        pytest.skip("needs the simulated GPU: make gpu-sim")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or make gpu-sim")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A warning comes once in a process, so each test must also show that the kernels did its work."""
    if not item.get_closest_marker("gpu") or item.path.parent.name not in NEED_KERNELS:
        return (yield)
    _, encoded_before, _ = _core.kernel_record(0)
    result = yield
    in_use, encoded, _ = _core.kernel_record(0)
    assert in_use, "the GPU's kernels are not in use"
    assert encoded > encoded_before or item.get_closest_marker("encodes_nothing"), "no kernel encoded a tile"
    return result


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
