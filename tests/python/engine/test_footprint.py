"""The memory model's arithmetic, on a model of round numbers."""

from types import SimpleNamespace

import pytest

from tidemill import Error
from tidemill._engine.memory import Budget, Footprint, Load, MemoryModel, Most, Placement
from tidemill._engine.sizes import BlockSize

LAYER = BlockSize(100, 100)
TOKENS = 8
INPUT_BYTES = 64
ACTIVATION_BYTES = 500
WEIGHT_BYTES = 200


def memory_model(element_bytes=2, layers=(LAYER,) * 10, working=0, device_type="cuda"):
    """The estimates are round numbers too, and slices halve the working tensors."""
    sizes = SimpleNamespace(outer=BlockSize(50, 50), layers=layers, hidden_size=4, largest_tensor=0)
    model = MemoryModel(sizes, element_bytes, device_type)
    model.working_bytes = lambda _load, by_slice=False: -(-working // (1 + by_slice))
    model.activation_bytes = lambda _load: ACTIVATION_BYTES
    return model


def footprint(*, update="deferred", host=10**6, device=None, staging=None, most=None, **model):
    load, budget = Load(TOKENS, TOKENS, TOKENS, masked=False), Budget(host, device, staging, runtime=0)
    return Footprint(memory_model(**model), load, budget, update, most or Most())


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


def test_spare_memory_goes_to_activations_and_then_to_weights_frozen_ones_first():
    layers = [LAYER, BlockSize(100, 0), BlockSize(100, 50), LAYER]
    least = footprint(layers=layers).device_bytes

    def placed(spare, **more):
        plan = footprint(layers=layers, device=least + spare, **more)
        assert plan.device_bytes == least <= plan.spent_bytes <= least + spare
        return plan.placement

    assert placed(WEIGHT_BYTES - 1) == Placement()
    assert placed(3 * ACTIVATION_BYTES + WEIGHT_BYTES) == Placement(kept=3, resident=(1,))
    assert placed(10**5) == Placement(kept=4, resident=(1, 2, 3, 0))
    assert placed(10**5, most=Most(1, 2)) == Placement(kept=1, resident=(1, 2))


def test_the_host_as_the_device_gives_half_of_what_staging_leaves():
    needed = footprint(device_type="cpu").host_bytes
    plan = footprint(device_type="cpu", host=needed + 8 * ACTIVATION_BYTES)
    assert (plan.staging_bytes, plan.placement) == (4 * ACTIVATION_BYTES, Placement(kept=2))


def test_slices_are_the_last_resort():
    least = memory_model().slot_bytes + 3 * INPUT_BYTES
    assert footprint(working=100, device=least + 100).placement == Placement(spilled=8)
    sliced = footprint(working=100, device=least + 99)
    assert sliced.fits_device and sliced.placement == Placement(spilled=8, by_slice=True)
