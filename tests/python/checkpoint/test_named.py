"""A folder for each save, as Accelerate, Lightning and DeepSpeed name them."""

import os

import pytest
import torch

import tidemill
from integration_support import assert_same, slow_checkpoints
from tidemill._checkpoint.named import NamedFolders, is_finished, is_unfinished


def training():
    model = torch.nn.Linear(256, 256)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def step(state):
    state["model"](torch.randn(2, 256)).sum().backward()
    state["optimizer"].step()


def test_probation_carries_over_and_an_old_folder_goes_once_the_new_one_is_durable(tmp_path):
    state, folders = training(), NamedFolders()
    with slow_checkpoints() as disk:
        step(state)
        assert not folders.save(tmp_path / "a", state).stats.lazy
        folders.wait()
        (tmp_path / "a" / "tokenizer.json").touch()
        step(state)
        expected = state["model"].weight.detach().clone()
        with disk.held():
            save = folders.save(tmp_path / "b", state, 2)
            folders.remove_after(save, tmp_path / "a")
            step(state)
            assert save.stats.lazy and is_finished(folders.locate(tmp_path / "a"))
            assert not is_finished(folders.locate(tmp_path / "b"))
        assert folders.restore(tmp_path / "b", state).step == 2
    assert_same(state["model"].weight.detach(), expected)
    assert os.listdir(tmp_path) == ["b"]
    with pytest.raises(tidemill.Error, match="holds the checkpoint that was to replace it"):
        folders.remove_after(save, tmp_path)
    folders.close()


def test_a_folder_is_replaced_only_by_a_durable_save(tmp_path):
    folders = NamedFolders()
    with slow_checkpoints() as disk:
        for value in (1, 2, 3):
            folders.save(tmp_path / "a", {"value": value})
        folders.wait()
        assert sorted(os.listdir(tmp_path / "a")) == [".lock", "000003-step-0"]
        disk.failing = True
        folders.remove_after(folders.save(tmp_path / "b", {"value": 4}), tmp_path / "a")
        folders.saver.join()
        with pytest.raises(tidemill.Error, match="b was not saved"):
            folders.save(tmp_path / "a", {"value": 5})
        with pytest.raises(tidemill.Error, match="a was not saved"):
            folders.wait()
        assert tidemill.load(tmp_path / "a") == {"value": 3}
        disk.failing = False
        folders.save(tmp_path / "a", {"value": 6}).wait()
    assert is_unfinished(folders.locate(tmp_path / "b")) and not is_unfinished(folders.locate(tmp_path / "a"))
    for name, why in [("b", "never finished"), ("c", "no such folder"), (".", "no tidemill checkpoint")]:
        with pytest.raises(tidemill.Error, match=why):
            folders.restore(tmp_path / name, {"value": 0})
    folders.close()
