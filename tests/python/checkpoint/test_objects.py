"""Objects whose state_dict has a layout of its own, or is not their whole state."""

import sys
from collections import defaultdict
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.optim import Optimizer

import tidemill
from checkpoint.training import fingerprint
from forked import drain, start
from ranks import containers
from tidemill._state import optimizers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def step(state, steps=1):
    for _ in range(steps):
        state["model"](torch.arange(6.0).view(2, 3)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "model last"])
def test_a_lazy_module_resumes_with_its_optimizer_and_gradients(restored, order):
    def make():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
        parts = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        return dict([*parts.items(), ("gradients", tidemill.Gradients(model))][::order])

    state, fresh = make(), make()
    step(state)
    state["model"](torch.randn(2, 3)).square().sum().backward()
    restored(fresh, state)
    step(state), step(fresh)
    assert fingerprint(fresh) == fingerprint(state)


def test_a_lazy_module_is_left_lazy_by_a_mismatch_and_cannot_be_saved(restored, loaded):
    saved, lazy = nn.Linear(3, 4), nn.LazyLinear(4)
    backwards = torch.optim.SGD([lazy.bias, lazy.weight])
    with pytest.raises(tidemill.Error, match="parameter 0 is model/bias here, model/weight in"):
        restored(
            {"model": lazy, "optimizer": backwards},
            {"model": saved, "optimizer": torch.optim.SGD(saved.parameters())},
        )
    with pytest.raises(tidemill.Error, match="a lazy float64 tensor here, float32"):
        restored(nn.LazyLinear(4, dtype=torch.float64), saved)
    assert lazy.has_uninitialized_params()
    for unready in (lazy, backwards):
        with pytest.raises(tidemill.Error, match=r"lazy module.*forward pass"):
            loaded(unready)


class Lookahead(Optimizer):
    """Shares its groups with the optimizer in it, and keeps slow weights beside."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.defaults = optimizer, optimizer.param_groups, {}
        self.state = defaultdict(dict)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        self.optimizer.step()
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.detach().copy_(slow.lerp_(parameter.detach(), 0.5))

    def state_dict(self):
        slow = [self.state.get(each) for each in self.param_groups[0]["params"]]
        return {"fast": self.optimizer.state_dict(), "slow": slow}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["fast"])
        self.state.update(zip(self.param_groups[0]["params"], state["slow"], strict=True))


class Forgetful(Lookahead):
    def state_dict(self):
        return self.optimizer.state_dict()


class ById(Lookahead):
    def state_dict(self):
        return {"fast": self.optimizer.state_dict(), "slow": {id(k): v for k, v in self.state.items()}}

    def load_state_dict(self, state):
        self.state.update(state["slow"])


class Sam(Optimizer):
    """As the usual one, whose state_dict() has nothing of the optimizer in it."""

    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, {})
        self.base_optimizer, self.param_groups = optimizer, optimizer.param_groups

    def step(self):
        self.base_optimizer.step()


class Several(Optimizer):
    """Has no groups at all."""

    def __init__(self, optimizer):
        self.optimizers = [optimizer]
        self.step, self.zero_grad = optimizer.step, optimizer.zero_grad

    def state_dict(self):
        return [each.state_dict() for each in self.optimizers]

    def load_state_dict(self, state):
        self.optimizers[0].load_state_dict(state[0])


def wrapped(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Linear(3, 4)
    inner = torch.optim.AdamW(model.parameters(), 0.1)
    state = {"model": model, "optimizer": kind(inner)}
    if kind is not Several:
        state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.5)
    return state | ({"base": inner} if kind is Sam else {})


@pytest.mark.parametrize("kind", [Lookahead, Sam, Several])
def test_a_wrapper_resumes_and_still_follows_its_scheduler(restored, kind):
    state, fresh = wrapped(kind), wrapped(kind, seed=1)
    step(state, 2)
    restored(fresh, state)
    step(state, 3), step(fresh, 3)
    assert fingerprint(fresh) == fingerprint(state)


@pytest.mark.parametrize(
    ("kind", "lost"), [(Forgetful, r"Forgetful\.state"), (Sam, r"add its \.base_optimizer to the state")]
)
def test_a_save_names_what_a_wrappers_state_dict_leaves_out(loaded, kind, lost):
    step(state := wrapped(kind))
    with pytest.warns(UserWarning, match=lost):
        loaded(state["optimizer"])


def test_a_restore_names_state_that_found_no_parameter(restored):
    step(state := wrapped(ById))
    with pytest.warns(UserWarning, match="ById.load_state_dict found no parameter"):
        restored(wrapped(ById), state)


def test_containers_and_zero_on_several_ranks_and_then_on_fewer(tmp_path):
    for size in (3, 2):
        ranks = [start(containers.run, tmp_path, size, rank) for rank in range(size)]
        assert [drain(channel) for _, channel in ranks] == [["passed"]] * size


class DeepSpeedEngine(nn.Module):
    """A stand-in, since tidemill knows DeepSpeed only by its names."""

    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)


class PipelineEngine(DeepSpeedEngine):
    pass


class DeepSpeedZeroOptimizer:
    state_dict = load_state_dict = dict


@pytest.mark.parametrize(
    "make", [DeepSpeedEngine, PipelineEngine, DeepSpeedZeroOptimizer, lambda: nn.Sequential(PipelineEngine())]
)
def test_deepspeed_is_refused_by_name(restored, loaded, make, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
    with pytest.raises(tidemill.Error, match=r"cannot save x: DeepSpeed's \w+ is not .*save_checkpoint"):
        loaded({"x": make()})
    with pytest.raises(tidemill.Error, match=r"x: DeepSpeed's \w+ is not .*load_checkpoint"):
        restored({"x": make()}, {"x": nn.Linear(2, 2)})


def test_deepspeeds_weights_are_taken_only_where_they_are_whole(restored, loaded, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
    engine, other = DeepSpeedEngine(), nn.Linear(2, 2)
    module, engine.optimizer = engine.module, DeepSpeedZeroOptimizer()
    module.weight.ds_shape = module.weight.shape
    assert fingerprint(loaded(module)) == fingerprint(module)
    for target in (module, module.state_dict()):
        with pytest.warns(UserWarning, match="DeepSpeed's next step will overwrite them"):
            restored(target, other)
    assert fingerprint(module) == fingerprint(other)
    restored(other, module)
    module.weight.data = torch.empty(0)
    with pytest.raises(tidemill.Error, match="stage 3 has partitioned weight"):
        loaded(module)
    with pytest.warns(UserWarning, match="weight in the state is empty") as warned:
        loaded(module.state_dict())
    assert warned[0].filename.endswith("conftest.py")


def test_a_wrapper_that_takes_only_step_hooks_can_step():
    state = wrapped(type("Hooked", (Lookahead,), {"step": Optimizer.profile_hook_step(Lookahead.step)}))
    optimizer = state["optimizer"]
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = {}, {}
    step(state)
    assert len(optimizer.state) == 2 and optimizer in optimizers.stepped


def test_keys_that_a_restore_removes_are_named_at_any_depth(restored):
    live = {"a": {"n": 0, "new": 1, "b": {"deep": 2}}, "c": [{"x": 0, "y": 0}], "w": torch.zeros(1)}
    saved = {"a": {"n": 3, "b": {}}, "c": [{"x": 1}, {}], "w": torch.ones(1)}
    with pytest.warns(UserWarning, match="removed 'a/new', 'a/b/deep', 'c/0/y' from the state") as warned:
        restored(live, saved)
    assert len(warned) == 1 and fingerprint(live) == fingerprint(saved)
    assert restored({"a": {}, "b": None}, {"a": {"n": 1}, "b": {"n": 2}}) == {"a": {"n": 1}, "b": {"n": 2}}
