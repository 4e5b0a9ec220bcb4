"""The memory model's arithmetic, on a model of round numbers."""

from types import SimpleNamespace

import pytest

from tidemill import Error
from tidemill._engine.memory import Budget, Footprint, MemoryModel
from tidemill._engine.sizes import BlockSize

LAYER = BlockSize(100, 100)
TOKENS = 8
INPUT_BYTES = 64


def memory_model(element_bytes=2, layers=(LAYER,) * 10):
    sizes = SimpleNamespace(outer=BlockSize(50, 50), layers=layers, hidden_size=4, largest_tensor=0)
    return MemoryModel(sizes, element_bytes, "cuda")


def footprint(*, update="deferred", working=0, host=10**6, device=None, staging=None, **model):
    return Footprint(memory_model(**model), TOKENS, working, Budget(host, device, staging, runtime=0), update)


def test_host_bytes_a_parameter_follow_dtype_and_update():
    assert footprint().host_bytes == 14 * 1050
    assert footprint(element_bytes=4).host_bytes == 16 * 1050
    assert footprint(element_bytes=4, update="streaming").host_bytes == 12 * 1050 + 4 * 250
    assert footprint(layers=[BlockSize(100, 0), *[LAYER] * 9]).state_bytes == 12 * 950 + 4 * 100


def test_layer_inputs_spill_only_as_far_as_the_cap_demands():
    roomy = footprint()
    assert roomy.input_bytes == 11 * INPUT_BYTES
    capped = footprint(device=roomy.device_bytes - INPUT_BYTES - 1)
    assert capped.fits_device and capped.spilled_bytes == 2 * INPUT_BYTES
    assert capped.host_bytes == roomy.host_bytes + 2 * INPUT_BYTES
    tight = footprint(device=roomy.slot_bytes)
    assert not tight.fits_device and tight.input_bytes == 3 * INPUT_BYTES


def test_staging_takes_half_of_what_is_to_spare_unless_given():
    roomy = footprint()
    assert roomy.staging_bytes == roomy.state_bytes
    tight = footprint(host=roomy.host_bytes + 100)
    assert tight.fits_host and tight.staging_bytes == 50
    assert not footprint(host=roomy.host_bytes + 100, staging=101).fits_host


@pytest.mark.parametrize(("layers", "inputs"), [(1, 2), (2, 3), (10, 3)])
def test_the_engine_refuses_only_what_the_plan_refuses_without_working_memory(layers, inputs):
    model = memory_model(layers=[LAYER] * layers)
    least = model.slot_bytes + inputs * INPUT_BYTES
    model.require_room(TOKENS, least)
    assert footprint(device=least, layers=[LAYER] * layers).fits_device
    assert not footprint(device=least, working=1, layers=[LAYER] * layers).fits_device
    with pytest.raises(Error, match=f"needs {least:,} bytes"):
        model.require_room(TOKENS, least - 1)
