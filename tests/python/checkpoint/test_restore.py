"""Restoring in place: exactly, or not at all."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tidemill
from checkpoint.training import OPTIMIZERS, fingerprint, flip, make_state, train
from tidemill import Checkpointer


def saved(folder, state, step=1):
    with Checkpointer(folder) as ckpt:
        ckpt.save(step, state)
    return ckpt


@pytest.mark.parametrize("batches", [0, 3, 4], ids=["fresh", "mid-accumulation", "after a step"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_continues_bit_identically(tmp_path, optimizer, batches, device):
    state = make_state(optimizer, device)
    train(state, batches)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(batches, state)
        train(state, 7)
    expected = fingerprint(state)

    # Once into a fresh state, and once back over a used one.
    for target in (make_state(optimizer, device, seed=1), state):
        assert Checkpointer(tmp_path).restore(target) == batches
        train(target, 7)
        assert fingerprint(target) == expected


def test_tensors_and_containers_are_the_callers_own_afterwards(tmp_path):
    state = make_state()
    state["extra"] = (torch.randn(40, 30).T, np.arange(6.0), np.arange(6)[::2])
    train(state)
    expected = fingerprint(state)
    ckpt = saved(tmp_path, state)
    train(state)
    for value in state["extra"]:
        value *= 0

    def addresses():
        moments = [entry["exp_avg"] for entry in state["optimizer"].state.values()]
        tensors = [*state["model"].state_dict().values(), *moments, state["extra"][0]]
        return [tensor.data_ptr() for tensor in tensors], id(state["progress"]), id(state["extra"][2])

    before = addresses()
    ckpt.restore(state)
    assert addresses() == before
    assert fingerprint(state) == expected


@pytest.mark.encodes_nothing
def test_every_random_generator_is_restored(tmp_path, device):
    def draw():
        return random.gauss(0, 1), np.random.normal(), torch.rand(1, device=device).item()

    draw()
    ckpt = saved(tmp_path, {"rng": tidemill.RngState()})
    expected = draw()
    ckpt.restore({"rng": tidemill.RngState()})
    assert draw() == expected


def test_fp32_moments_of_a_bf16_parameter_stay_fp32(tmp_path):
    def make():
        return torch.optim.AdamW([nn.Parameter(torch.ones(2000, dtype=torch.bfloat16))])

    optimizer, fresh = make(), make()
    entry = {
        "step": torch.tensor(1.0),
        "exp_avg": torch.randn(2000),
        "scale": torch.tensor(0.1),
        "kind": "text",
    }
    optimizer.state[optimizer.param_groups[0]["params"][0]] = entry
    saved(tmp_path, optimizer).restore(fresh)
    assert fingerprint(list(fresh.state.values())) == fingerprint([entry])


def test_sparse_gradients_are_restored(tmp_path):
    model, fresh = nn.Embedding(9, 4, sparse=True), nn.Embedding(9, 4, sparse=True)
    model(torch.tensor([1, 1, 5])).sum().backward()
    saved(tmp_path, tidemill.Gradients(model)).restore(tidemill.Gradients(fresh))
    assert fingerprint(fresh.weight.grad) == fingerprint(model.weight.grad)


def test_every_mismatch_is_reported_before_anything_is_written(tmp_path):
    state = make_state()
    train(state)
    ckpt = saved(tmp_path, state)
    other = make_state("sgd", seed=1)
    other["model"][3] = nn.Linear(48, 4, bias=False)
    other["model"][1].double()
    other["scheduler"] = torch.optim.lr_scheduler.StepLR(other["optimizer"], 3)
    other["new"] = 1
    before = fingerprint(other)
    with pytest.raises(tidemill.Error) as error:
        ckpt.restore(other)
    for line in [
        "model/3.weight: float32[4, 48] here, float32[3, 48] in the checkpoint",
        "model/1.weight: float64[48] here, float32[48] in the checkpoint",
        "model/3.bias: in the checkpoint, but not here",
        "optimizer: SGD here, AdamW in the checkpoint",
        "scheduler: StepLR here, MultiStepLR",
        "new: not in the checkpoint",
    ]:
        assert line in str(error.value)
    assert fingerprint(other) == before


def test_a_fresh_optimizer_over_other_parameters_is_refused(tmp_path):
    ckpt = saved(tmp_path, torch.optim.SGD([torch.ones(3), torch.ones(4)]))
    with pytest.raises(tidemill.Error, match=r"parameter 0 has shape \[4\] here, \[3\]"):
        ckpt.restore(torch.optim.SGD([torch.ones(4), torch.ones(3)]))
    with pytest.raises(tidemill.Error, match=r"groups of \[1\] parameters here, \[2\]"):
        ckpt.restore(torch.optim.SGD([torch.ones(3)]))


def test_tied_and_separate_tensors(tmp_path):
    one = torch.ones(3)
    separate = {"a": torch.zeros(3), "b": torch.zeros(3)}
    saved(tmp_path / "tied", {"a": one, "b": one}).restore(separate)
    assert separate["a"].sum() == separate["b"].sum() == 3
    with pytest.raises(tidemill.Error, match="b: tied to a here"):
        saved(tmp_path / "separate", separate).restore({"a": one, "b": one})


def test_a_model_with_tied_weights_takes_copies_only_if_they_are_equal(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    copies = {"0.weight": torch.zeros(3, 3), "1.weight": torch.zeros(3, 3)}
    saved(tmp_path / "equal", copies).restore(model)
    assert not model[1].weight.any()
    copies["1.weight"][2, 2] = -0.0
    with pytest.raises(tidemill.Error, match=r"1\.weight: tied to 0\.weight here"):
        saved(tmp_path / "unequal", copies).restore(model)


def test_optimizer_state_that_goes_by_names_is_read_in_place_and_checked_for_order(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    names = ["0.weight", "1.weight"]
    moments = {name: {"momentum_buffer": torch.rand(3, 3, dtype=torch.float64)} for name in names}
    groups = [optimizer.state_dict()["param_groups"][0] | {"params": names}]
    ckpt = saved(tmp_path, {"model": model, "optimizer": {"state": moments, "param_groups": groups}})
    optimizer.state[model[1].weight]["momentum_buffer"] = live = torch.zeros(3, 3, dtype=torch.float64)
    ckpt.restore({"model": model, "optimizer": optimizer})
    assert torch.equal(live, moments["1.weight"]["momentum_buffer"])
    assert torch.equal(
        optimizer.state[model[0].weight]["momentum_buffer"], moments[names[0]]["momentum_buffer"]
    )
    swapped = torch.optim.SGD([model[1].weight, model[0].weight], momentum=0.9)
    with pytest.raises(tidemill.Error, match=r"parameter 0 is 1\.weight here, 0\.weight in the checkpoint"):
        ckpt.restore({"model": model, "optimizer": swapped})
    first = {"state": {names[0]: moments[names[0]]}, "param_groups": [groups[0] | {"params": names[:1]}]}
    ckpt = saved(tmp_path / "first", {"model": nn.ModuleDict({"module": model}), "optimizer": first})
    with pytest.raises(tidemill.Error, match=r"parameter 0 is 1\.weight here, 0\.weight in the checkpoint"):
        ckpt.restore({"model": model, "optimizer": torch.optim.SGD(model[1].parameters(), momentum=0.9)})


def test_the_weights_alone_are_restored_without_reading_the_rest(tmp_path):
    model, fresh = nn.Linear(4, 4), nn.Linear(4, 4)
    ckpt = saved(tmp_path, {"other": torch.randn(100_000), "model": model})
    flip(next(tmp_path.glob("*/rank-0.tide")), 200_000)
    with pytest.warns(UserWarning, match="'other' in .* was not restored"):
        assert ckpt.restore({"model": fresh}) == 1
    assert fingerprint(fresh) == fingerprint(model)


def test_a_compiled_models_checkpoint_fits_the_plain_one(tmp_path):
    model, fresh = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    model(torch.randn(4, 3))
    saved(tmp_path, torch.compile(model, backend="eager")).restore(fresh)
    assert fingerprint(fresh) == fingerprint(model)


def test_an_objects_state_may_have_grown(tmp_path):
    class Sampler:
        def __init__(self, **state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    used = Sampler(order=torch.arange(5), seen={"a": [torch.ones(2)]}, average=torch.randn(30_000))
    fresh = Sampler(order=torch.arange(9), average=torch.zeros(30_000))
    saved(tmp_path, used).restore(fresh)
    assert fingerprint(fresh) == fingerprint(used)


def test_damage_falls_back_with_a_warning_and_raises_when_nothing_is_good(tmp_path):
    state = {"w": torch.zeros(5000), "n": 0}
    with Checkpointer(tmp_path) as ckpt:
        paths = [Path(ckpt.save(n, {"w": torch.full((5000,), float(n)), "n": n}).wait()) for n in (1, 2)]
    flip(paths[1] / "rank-0.tide", 30)
    with pytest.warns(UserWarning, match="damaged checkpoint of step 2"):
        assert ckpt.restore(state) == 1
    assert state["n"] == state["w"][0] == 1
    assert ckpt.steps() == [1]
    with pytest.warns(UserWarning), pytest.raises(tidemill.CorruptionError, match="of step 2"):
        ckpt.restore(state, step=2)
    (paths[0] / "manifest.tide").unlink()
    with pytest.warns(UserWarning), pytest.raises(tidemill.CorruptionError, match="no good checkpoint"):
        Checkpointer(tmp_path).restore(state)


def test_a_newer_format_raises_and_is_never_pruned(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"n": 1})
        manifest = Path(ckpt.save(2, {"n": 2}).wait()) / "manifest.tide"
    manifest.write_bytes(bytes.fromhex("544944454d494c4c0200020011d41ff1") + manifest.read_bytes()[16:])
    with pytest.raises(tidemill.Error, match="format version 2") as error:
        Checkpointer(tmp_path).restore({"n": 0})
    assert not isinstance(error.value, tidemill.CorruptionError)
    with Checkpointer(tmp_path, keep=1) as ckpt:
        ckpt.save(3, {"n": 3})
    assert ckpt.steps() == [2, 3]


def test_no_checkpoint_is_none_but_a_wrong_folder_or_step_is_an_error(tmp_path):
    assert Checkpointer(tmp_path / "new").restore({}) is None
    assert Checkpointer(tmp_path / "new").load() is None
    assert not (tmp_path / "new").exists()
    ckpt = saved(tmp_path, {"n": 1})
    with pytest.raises(tidemill.Error, match="no checkpoint of step 5"):
        ckpt.restore({"n": 0}, step=5)
    best = shutil.copytree(next(tmp_path.glob("*-step-1")), tmp_path / "best")
    assert tidemill.load(best) == {"n": 1}
    with pytest.raises(tidemill.Error, match="is one checkpoint"):
        Checkpointer(best).restore({"n": 0})


def test_nested_optimizer_state_and_a_tensor_rate_come_back_whole(tmp_path):
    def make(rate):
        return torch.optim.SGD([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))], torch.tensor(rate))

    optimizer, fresh = make(0.5), make(1.0)
    entry = {"factors": [torch.randn(3), torch.tensor([257, 1001])], "how": {"side": "left"}}
    optimizer.state[optimizer.param_groups[0]["params"][0]] = entry
    rate = fresh.param_groups[0]["lr"]
    saved(tmp_path, optimizer).restore(fresh)
    assert fingerprint(list(fresh.state.values())) == fingerprint([entry])
    assert fresh.param_groups[0]["lr"] is rate
    assert rate == 0.5


def test_parameters_of_one_shape_in_another_order_are_refused(tmp_path):
    model = nn.BatchNorm1d(3)
    named = list(model.named_parameters())
    ckpt = saved(tmp_path / "a", {"optimizer": torch.optim.SGD(model.parameters()), "model": model})
    with pytest.raises(tidemill.Error, match="parameter 0 is model/bias here, model/weight in"):
        ckpt.restore({"optimizer": torch.optim.SGD([model.bias, model.weight]), "model": model})
    with pytest.raises(tidemill.Error, match="another order"):
        saved(tmp_path / "b", torch.optim.SGD(named)).restore(torch.optim.SGD(named[::-1]))


def test_an_expanded_tensor_is_replaced_instead_of_written_to(tmp_path):
    state = {"t": torch.zeros(1).expand(4)}
    saved(tmp_path, {"t": torch.arange(4.0)}).restore(state)
    assert state["t"].tolist() == [0, 1, 2, 3]


def test_a_module_may_resize_its_own_buffers_and_extra_state(tmp_path):
    class Growing(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("seen", torch.randn(size))
            self.extra = torch.randn(size)

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

        def _load_from_state_dict(self, state, prefix, *rest):
            self.seen.resize_as_(state[prefix + "seen"])
            super()._load_from_state_dict(state, prefix, *rest)

    used, fresh = nn.Sequential(Growing(5)), nn.Sequential(Growing(1))
    saved(tmp_path, {"model": used}).restore({"model": fresh})
    assert fingerprint(fresh) == fingerprint(used)
