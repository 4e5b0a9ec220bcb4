"""keep_best, keep_weights and differences, as a user meets them. tests/cpp/rewrite has the power cuts."""

import math
import os
import shutil
import signal

import numpy as np
import pytest
import torch

import tidemill
from checkpoint.drifting import state_at, stored_bytes
from integration_support import assert_same
from tidemill._checkpoint.restoring import opened
from tidemill._state import thinning
from tidemill._state.flatten import Flattened
from tidemill._storage.location import locate


def save_all(folder, steps, **options):
    with tidemill.Checkpointer(folder, **options) as ckpt:
        return [ckpt.save(step, state_at(step)).wait() for step in steps]


@pytest.mark.parametrize(("best", "steps", "winner"), [("min", [2, 4, 7], 2), ("max", [1, 5, 7], 5)])
def test_the_best_stay_beside_the_newest_even_after_a_restart(tmp_path, best, steps, winner):
    metrics = [3, torch.tensor([0.5], requires_grad=True), math.nan, np.float32(0.5), 4.0, None, 1]
    for step, metric in enumerate(metrics, 1):
        with tidemill.Checkpointer(tmp_path, keep=1, keep_best=2, best=best) as ckpt:
            assert (ckpt.best_step() is None) == (step == 1)
            ckpt.save(step, {"step": step}, metric=metric)
    assert (ckpt.steps(), ckpt.best_step()) == (steps, winner)


def test_a_best_that_is_replaced_or_damaged_gives_way(tmp_path):
    with tidemill.Checkpointer(tmp_path, keep=3, keep_best=1) as ckpt:
        paths = [ckpt.save(step, {}, metric=step).wait() for step in (1, 2, 3)]
        ckpt.save(1, {}, metric=9)
        assert ckpt.best_step() == 2
        os.truncate(f"{paths[1]}/rank-0.tide", 20)
        assert ckpt.best_step() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_best": -1}, "keep_best must be a whole number"),
        ({"best": "highest"}, 'best must be "min" or "max"'),
        ({"keep_weights": 3}, "give keep too"),
        ({"keep": 1, "keep_weights": True}, "keep_weights must be a whole number"),
        ({"differences": "no"}, "differences must be True or False"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(tidemill.Error, match=message):
        tidemill.Checkpointer(tmp_path, **options)


@pytest.mark.parametrize("metric", ["0.5", torch.ones(2), 1j, [1], True])
def test_a_metric_must_be_one_number(tmp_path, metric):
    with tidemill.Checkpointer(tmp_path) as ckpt, pytest.raises(tidemill.Error, match="one real number"):
        ckpt.save(1, {}, metric=metric)


def trained(device="cpu"):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return {"model": model, "optimizer": optimizer, "rng": tidemill.RngState(), "epoch": 0}


def take_a_step(state):
    state["model"](torch.randn(4, 64).to(state["model"].weight.device)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


@pytest.mark.parametrize("differences", [False, True])
def test_thinned_checkpoints_give_their_weights_and_say_why_there_is_no_more(tmp_path, differences, device):
    state, weights = trained(device), {}
    with tidemill.Checkpointer(tmp_path, keep=2, keep_weights=3, differences=differences) as ckpt:
        for step in range(1, 8):
            take_a_step(state)
            weights[step] = state["model"].weight.detach().clone()
            ckpt.save(step, state)
    assert ckpt.steps() == [3, 4, 5, 6, 7]
    oldest, newest = (stored_bytes(next(tmp_path.glob(f"*-step-{step}"))) for step in (3, 7))
    assert oldest < newest * (0.4 if differences else 0.6)

    with pytest.raises(tidemill.Error, match="keep_weights has thinned") as refusal:
        ckpt.restore(state, 4)
    assert "overwritten" not in str(refusal.value)
    assert torch.equal(state["model"].weight, weights[7])
    with pytest.raises(tidemill.Error, match="keep_weights has thinned"):
        ckpt.load(4, only=["model", "optimizer"])
    with pytest.warns(UserWarning, match="optimizer was not loaded: keep_weights has thinned"):
        assert ckpt.load(4).keys() == {"model", "rng", "epoch"}
    for step in ckpt.steps():
        ckpt.restore({"model": state["model"]}, step, partial=True)
        assert torch.equal(state["model"].weight, weights[step])
    assert ckpt.restore(state, 6) == 6


W, SHARED = {"w": torch.zeros(1)}, torch.zeros(1)
ENGINE = {"version": 1, "config": "", "generation_config": None, "model": W}


def one():
    return torch.zeros(1)


@pytest.mark.parametrize(
    ("state", "dropped"),
    [
        ({"model": W, "opt": {"m": one()}, "grads": {"fc.weight": one()}}, ["grads/fc.weight", "opt/m"]),
        ({"model": W, "optimizers": [{"m": one(), "tied": SHARED}], "x": SHARED}, ["optimizers/0/m"]),
        ({"model": ENGINE | {"optimizer": {"exp_avg": {"w": one()}}}}, ["model/optimizer/exp_avg/w"]),
        ({"a": {"state": {0: one()}, "param_groups": [], "net": W}}, ["a/state/0"]),
        ({"opt": {"fc.weight": one()}, "model": W, "o": {"state": one(), "param_groups": []}}, ["o/state"]),
        ({"opt": {"fc.weight": one()}, "step": one()}, []),
        ({"opt": torch.nn.Linear(1, 1), "model": W}, []),
        ({"ema": {"grad": one(), "encoder.momentum": one()}, "x": {"fc.grad.weight": one()}}, []),
        ({"optimizer": {"params": [one()], "m": [one()]}}, ["optimizer/m/0"]),
    ],
)
def test_thinning_drops_only_what_is_surely_not_the_model(state, dropped):
    assert thinning.droppable(Flattened(state).text) == dropped


def test_the_step_last_saved_or_restored_keeps_its_metric_when_it_is_saved_without_one(tmp_path):
    with tidemill.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {}, metric=5)
        ckpt.save(2, {}, metric=0)
        ckpt.save(2, {})
        assert ckpt.best_step() == 2
    with tidemill.Checkpointer(tmp_path) as ckpt:
        ckpt.save(ckpt.restore({}), {})
        assert ckpt.best_step() == 2
        ckpt.save(3, {})
        ckpt.save(2, {})
        assert ckpt.best_step() == 1


def test_thinning_says_so_if_it_finds_nothing_to_drop(tmp_path):
    ckpt = tidemill.Checkpointer(tmp_path, keep=1, keep_weights=1)
    with pytest.warns(UserWarning, match="finds no optimizer state"), ckpt:
        ckpt.save(1, {"x": torch.ones(3)})
        ckpt.save(2, {"x": torch.ones(3)})
    assert ckpt.load(1)["x"].tolist() == [1, 1, 1]


def test_differences_take_less_room_and_give_every_bit_back(tmp_path):
    save_all(tmp_path / "plain", range(6))
    paths = save_all(tmp_path / "run", range(5))  # Turning them on takes in what is there already.
    paths += save_all(tmp_path / "run", [5], differences=True)
    assert stored_bytes(tmp_path / "run") < 0.8 * stored_bytes(tmp_path / "plain")
    for step, path in enumerate(paths):
        assert_same(tidemill.load(path), state_at(step))
    (tmp_path / "link").symlink_to(paths[0])
    assert tidemill.load(tmp_path / "link")["step"] == 0
    for step in (4, 5):
        assert_same(tidemill.load(shutil.copytree(paths[step], tmp_path / f"out/{step}/a")), state_at(step))
    with pytest.raises(tidemill.Error, match=r"needs the checkpoint 000003-step-2.*tidemill convert"):
        tidemill.load(shutil.copytree(paths[1], tmp_path / "out/alone"))
    with pytest.raises(tidemill.Error, match="give its checkpoint's folder"):
        tidemill.load(next((tmp_path / "out/alone").glob("rank-*")))


def test_a_run_without_differences_makes_whole_what_would_lose_its_base(tmp_path):
    first, *_ = save_all(tmp_path, range(4), differences=True)
    save_all(tmp_path, [4], keep=1, keep_every=100)
    assert tidemill.Checkpointer(tmp_path).steps() == [0, 4]
    assert_same(tidemill.load(shutil.copytree(first, tmp_path / "out/alone")), state_at(0))


def test_all_three_work_on_an_object_store(s3, url):
    options = {"keep": 2, "keep_best": 1, "keep_weights": 2, "differences": True}
    with tidemill.Checkpointer(url, storage_options=s3.options, **options) as ckpt:
        for step in range(6):
            ckpt.save(step, state_at(step), metric=abs(step - 1))
    assert (ckpt.steps(), ckpt.best_step()) == ([1, 2, 3, 4, 5], 1)
    assert_same(ckpt.load(1), state_at(1))
    assert_same(ckpt.load(2, only=["model"])["model"], state_at(2)["model"])
    with opened(locate(ckpt._folder.checkpoints()[1].path, s3.options)) as reader:
        assert (reader.thinned, reader.base_name) == (True, "000004-step-3")


def test_a_stop_signal_does_not_wait_for_the_rewriting_and_the_next_run_takes_it_up(tmp_path):
    ckpt = tidemill.Checkpointer(tmp_path, differences=True, stop_signals=[signal.SIGUSR1])
    with ckpt._upkeep.paused(), ckpt:
        for step in range(3):
            ckpt.save(step, state_at(step))
        signal.raise_signal(signal.SIGUSR1)
    first = tmp_path / "000001-step-0"
    assert sorted(os.listdir(first)) == ["manifest.tide", "rank-0.tide"]
    before = stored_bytes(first)
    save_all(tmp_path, [3], differences=True)
    assert stored_bytes(first) < 0.8 * before


def test_a_checkpointer_that_is_dropped_gives_up_the_folder(tmp_path):
    for step in range(5):
        tidemill.Checkpointer(tmp_path, differences=True).save(step, state_at(step)).wait()
    assert_same(tidemill.Checkpointer(tmp_path).load(0), state_at(0))
