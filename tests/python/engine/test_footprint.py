"""The memory model's arithmetic, on a model of round numbers."""

from types import SimpleNamespace

import pytest

from tidemill import Error
from tidemill._engine.budget import host_budget, process_budget, with_offload
from tidemill._engine.memory import Budget, Footprint, Load, MemoryModel, Most, Placement
from tidemill._engine.sizes import BlockSize


def block(parameters, trainable):
    return BlockSize(parameters, trainable, masters=parameters - trainable, published_bytes=0, expanded=0)


LAYER = block(100, 100)
GIB = 1 << 30
# With its moments and gradients, 70 GiB.
LARGE = (block(GIB // 4, GIB // 4),) * 20
TOKENS = 8
INPUT_BYTES = 64
ACTIVATION_BYTES = 500
WEIGHT_BYTES = 200


def memory_model(element_bytes=2, layers=(LAYER,) * 10, working=0, device_type="cuda", lora=False):
    """The estimates are round numbers too, and slices halve the working tensors."""
    outer = block(50, 0 if lora else 50)
    sizes = SimpleNamespace(outer=outer, layers=layers, hidden_size=4, load_bytes=0, export_bytes=0)
    sizes.adapter, sizes.saves_frozen = lora * sum(layer.trainable for layer in layers), not lora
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
    assert footprint(layers=[block(100, 0), *[LAYER] * 9]).state_bytes == 12 * 950 + 4 * 100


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
    layers = [LAYER, block(100, 0), block(100, 50), LAYER]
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


def test_a_published_weight_costs_its_own_bytes_and_layers_share_one_buffer_to_expand_it():
    quantised = BlockSize(parameters=1010, trainable=10, masters=0, published_bytes=500, expanded=1000)
    plan = footprint(layers=[quantised] * 10, lora=True, device=10**6)
    assert plan.state_bytes == 4 * 50 + 10 * (500 + 12 * 10)
    assert plan.staging_bytes == plan.checkpoint_bytes == 10 * 12 * 10
    assert plan.kept_weight_bytes == 10 * (500 + 2 * 10)
    assert plan.slot_bytes == 2 * 50 + 2 * (500 + 2 * 10) + (2 * 2 + 4) * 10 + 2 * 1000


@pytest.mark.parametrize("update", ["deferred", "streaming"])
@pytest.mark.parametrize(("device_type", "staging"), [("cuda", None), ("cuda", 5 * GIB), ("cpu", None)])
def test_state_goes_to_disk_until_a_margin_is_left(update, device_type, staging):
    model, load = memory_model(layers=LARGE, device_type=device_type), Load(TOKENS, TOKENS, TOKENS, False)
    budget = with_offload(model, load, Budget(32 * GIB, None, staging, runtime=GIB), update)
    plan = Footprint(model, load, budget, update)
    assert plan.fits_host and plan.staging_bytes == 0 and plan.placement == Placement()
    assert 28 * GIB < plan.host_bytes < 30.5 * GIB
    # A smaller step leaves the state where it is.
    assert Footprint(model, Load(1, 1, 1, False), budget, update).offload == plan.offload


def test_staging_that_has_no_room_sends_state_to_disk_instead():
    model, load = memory_model(layers=LARGE), Load(TOKENS, TOKENS, TOKENS, False)
    for staging, on_disk in ((None, False), (GIB, False), (20 * GIB, True)):
        budget = with_offload(model, load, Budget(80 * GIB, None, staging, runtime=0), "deferred")
        assert Footprint(model, load, budget, "deferred").fits_host
        assert bool(budget.offload.disk_bytes) == on_disk


def test_an_engines_host_memory_is_for_the_whole_process():
    def budget(host_memory, *, on_disk):
        return host_budget(
            memory_model(layers=LARGE), host_memory=host_memory, on_disk=on_disk, update="deferred"
        )

    held = process_budget(None).runtime
    assert budget(None, on_disk=False).offload is budget(held + 71 * GIB, on_disk=False).offload is None
    with pytest.raises(Error, match="pass offload_dir"):
        budget(70 * GIB + held // 2, on_disk=False)
    assert budget(100 * GIB, on_disk=True).offload.disk_bytes == 0
    assert 0 < budget(held + 8 * GIB, on_disk=True).offload.memory_bytes < 8 * GIB
    with pytest.warns(UserWarning, match="with all its state on disk"):
        assert budget(1, on_disk=True).offload.state_bytes == 0
