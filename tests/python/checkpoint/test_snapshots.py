"""A state that holds the result of state_dict() in place of the object."""

import copy
import gc
from argparse import Namespace

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ConstantLR, SequentialLR

import tidemill
from checkpoint.training import fingerprint, make_state, train
from tidemill import Checkpointer
from tidemill._state import drift, owners

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OBJECTS = ("model", "optimizer", "scheduler", "scaler", "rng")


@pytest.fixture(scope="module", autouse=True)
def without_other_tests_objects():
    gc.collect()


def bare(state, keys=OBJECTS):
    return {key: state[key].state_dict() for key in keys}


def trained(optimizer="plain", batches=4, seed=0):
    state = make_state(optimizer, seed=seed)
    train(state, batches)
    return state


def stored(folder, state):
    with Checkpointer(folder) as ckpt:
        ckpt.save(1, state)
    return ckpt.load()


@pytest.fixture
def searches(monkeypatch):
    """Gets an item for each search of the heap."""
    made, search = [], owners.search
    monkeypatch.setattr(owners, "search", lambda: made.append(search()))
    return made


class Counting(torch.optim.Optimizer):
    """Its step is no tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            entry = self.state[parameter]
            entry["step"] = entry.get("step", 0) + 1
            entry.setdefault("sum", torch.zeros(3)).add_(1)


class Tracking(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("mean", torch.zeros(2))
        self.seen = 0

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_new_snapshots_save_quietly_and_search_for_their_objects_once(tmp_path, searches):
    state, twin, module = make_state(), trained(), Tracking()
    with Checkpointer(tmp_path) as ckpt:
        for step in range(4):
            extra = {"copy": copy.deepcopy(bare(twin, OBJECTS[:3])), "module": module.state_dict()}
            ckpt.save(step, bare(state) | extra | {"stats": {"n": 3, "state": {}, "step": 1}})
            expected = fingerprint(bare(state))
            train(state)
    assert fingerprint(ckpt.load(only=OBJECTS)) == expected
    assert len(searches) == 1


def test_a_copied_or_loaded_state_is_a_plain_value(tmp_path, searches):
    state = make_state()
    state["best"] = copy.deepcopy(bare(state))
    train(state, 4)
    with Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state)
        loaded = ckpt.load()
        train(state, 4)
        tidemill.save(loaded, tmp_path / "again")
        ckpt.restore(state)
    assert fingerprint(tidemill.load(tmp_path / "again")) == fingerprint(state)
    assert not searches


def test_an_old_snapshot_beside_a_copy_warns_at_each_save_and_searches_once(tmp_path, searches):
    state = make_state() | {"scaler": torch.amp.GradScaler("cpu", init_scale=3.0)}
    kept = bare(state, ["model", "scaler"]) | {"best": copy.deepcopy(state["model"].state_dict())}
    train(state, 4)
    with Checkpointer(tmp_path) as ckpt:
        for step in range(3):
            with pytest.warns(UserWarning, match="'scaler' is an out-of-date"):
                ckpt.save(step, kept)
    assert len(searches) == 1


def test_schedulers_that_share_a_list_are_not_taken_for_each_other(tmp_path):
    def stepped(steps):
        optimizer = torch.optim.SGD([torch.ones(1)])
        scheduler = SequentialLR(optimizer, [ConstantLR(optimizer), ConstantLR(optimizer)], milestones)
        for _ in range(steps):
            optimizer.step(), scheduler.step()
        return scheduler

    milestones = [9]
    first, second = stepped(1), stepped(3)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, [first.state_dict(), second.state_dict()])
        later = stepped(5)
        ckpt.save(2, [later.state_dict()])


def test_a_modules_new_snapshots_are_walked_only_by_the_first_save(tmp_path, monkeypatch):
    walks = []
    monkeypatch.setattr(drift, "_module_change", lambda value: walks.append(1) or "")
    module = nn.Linear(2, 2)
    with Checkpointer(tmp_path) as ckpt:
        for step in range(3):
            ckpt.save(step, {"model": module.state_dict()})
    assert len(walks) == 1


def test_a_stepped_optimizers_old_snapshot_saves_its_present_state(tmp_path):
    state = trained(batches=2)
    kept = state["optimizer"].state_dict()
    train(state, 8)
    state["model"].unused.grad = torch.ones(5)
    state["optimizer"].step()
    saves = [stored(tmp_path, kept), stored(tmp_path, [Namespace(a={"b": kept})])[0].a["b"]]
    assert fingerprint(saves) == fingerprint([state["optimizer"]] * 2)
    assert kept["param_groups"][0]["lr"] == 1e-3


def test_a_plain_step_count_is_the_present_one_after_load_state_dict(tmp_path):
    optimizer = Counting([torch.ones(3)])
    optimizer.step()
    kept = optimizer.state_dict()
    optimizer.load_state_dict(kept)
    optimizer.step()
    assert stored(tmp_path, kept)["state"][0]["step"] == 2


def test_an_edited_snapshot_is_saved_as_edited(tmp_path):
    state = trained()
    edited = state["optimizer"].state_dict()
    edited["param_groups"][0]["lr"] = 0.5
    with pytest.warns(UserWarning, match="'optimizer' is an out-of-date .* its lr is not"):
        assert stored(tmp_path, {"optimizer": edited})["optimizer"]["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize("save", [stored, lambda folder, state: tidemill.save(state, folder / "f")])
def test_snapshots_from_before_the_first_step_are_each_named(tmp_path, save):
    state, _twin = make_state(), make_state()["optimizer"]
    kept = bare(state)
    train(state, 4)
    with pytest.warns(UserWarning, match="Put the object itself in the state") as warned:
        save(tmp_path, kept)
    assert [str(each.message).split("'")[1] for each in warned] == list(OBJECTS[1:])
    assert {each.filename for each in warned} == {__file__}


def test_an_optimizer_without_state_is_told_from_its_twin_by_the_model(tmp_path):
    models = [nn.Linear(2, 2) for _ in range(2)]
    optimizer, _twin = (torch.optim.SGD(each.parameters(), 0.1) for each in models)
    kept = {"model": models[0].state_dict(), "optimizer": optimizer.state_dict()}
    stored(tmp_path, kept)
    optimizer.param_groups[0]["lr"] = 0.01
    with pytest.warns(UserWarning, match="'optimizer' is an out-of-date .* its lr is not"):
        stored(tmp_path, kept)


@pytest.mark.parametrize(
    ("name", "value", "key"), [("mean", torch.ones(2), "mean"), ("seen", 1, "_extra_state")]
)
def test_a_replaced_buffer_and_changed_extra_state_are_named(tmp_path, name, value, key):
    model = nn.Sequential(Tracking())
    kept = {"model": model.state_dict()}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, kept)
        setattr(model[0], name, value)
        with pytest.warns(UserWarning, match=f"'model' is an out-of-date .* its 0.{key} is not"):
            ckpt.save(2, kept)


def test_a_stepped_optimizer_is_restored_through_its_snapshot(restored):
    saved, live = trained(batches=10), trained(batches=2, seed=1)
    restored(bare(live, OBJECTS[:2]), bare(saved, OBJECTS[:2]))
    assert fingerprint(bare(live, OBJECTS[:2])) == fingerprint(bare(saved, OBJECTS[:2]))


def test_other_snapshots_are_filled_and_named_and_can_then_be_loaded(restored):
    saved, live = trained(), make_state(seed=1)
    expected, filled = fingerprint(bare(saved)), bare(live)
    with pytest.warns(UserWarning, match="pass the dict to its load_state_dict") as warned:
        restored(filled, bare(saved))
    assert len(warned) == 1
    assert [key for key in OBJECTS if repr(key) in str(warned[0].message)] == list(OBJECTS[1:])
    for key in OBJECTS:
        live[key].load_state_dict(filled[key])
    assert fingerprint(bare(live)) == expected


def test_restoring_says_what_does_not_reach_a_module(restored):
    with pytest.warns(UserWarning, match="'model' .a module's, for its _extra_state"):
        restored({"model": Tracking().state_dict()}, {"model": Tracking()})
    model = nn.BatchNorm1d(2)
    kept = {"model": model.state_dict()}
    model.running_mean = model.running_mean + 1
    with pytest.warns(UserWarning, match="'model' .a module's, for its running_mean"):
        restored(kept, {"model": nn.BatchNorm1d(2)})


def test_restoring_into_copied_weights_warns_unless_the_model_is_there_too(restored):
    saved, model = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    copied = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="'model' .a module's, for its weight"):
        restored({"model": copied}, {"model": saved})
    for live in (model, model.state_dict(), model.state_dict(keep_vars=True)):
        restored({"model": live, "ema": copied}, {"model": saved, "ema": saved})


def test_a_dict_is_known_for_a_snapshot_if_an_object_was_saved_in_its_place(restored):
    class Sampler:
        def state_dict(self):
            return {"position": 7}

        def load_state_dict(self, state):
            pass

    live = {"sampler": {"position": 0}, "stats": {"n": 0}}
    with pytest.warns(UserWarning, match=r"for 'sampler' \(saved from a 'Sampler'\)\. Put"):
        restored(live, {"sampler": Sampler(), "stats": {"n": 3}})
    assert live == {"sampler": {"position": 7}, "stats": {"n": 3}}
