import pytest

import gpu_sim
from driver_calls import Driver


@pytest.fixture
def driver():
    """The driver API with the context of device 0 current, on a machine with two devices."""
    driver = Driver()
    with gpu_sim.configured(gpu="h100", devices=2, eager=False), driver.context(0):
        gpu_sim.reset()
        yield driver
