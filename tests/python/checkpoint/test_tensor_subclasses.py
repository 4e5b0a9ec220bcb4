"""Tensor subclasses with `__tensor_flatten__`: torchao's low-bit moments and quantised weights."""

import pytest
import torch
import torchao.optim
from torch import nn
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tidemill
from checkpoint.low_bit import bits, make, resume_sharded, train
from forked import drain, start
from tidemill._cli.main import main


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_moments_resume_to_the_bit(tmp_path, name, dtype):
    state = make(name, dtype=dtype)
    train(state, 1)
    assert type(state["optimizer"].state[state["model"].weight]["exp_avg"]) is not torch.Tensor
    expected = bits(state)
    with tidemill.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        train(state, 2)
    assert bits(ckpt.load()) == expected

    fresh, stepped = make(name, dtype=dtype), make(name, dtype=dtype)
    train(stepped, 9)
    codes = stepped["optimizer"].state[stepped["model"].weight]["exp_avg"].codes
    for resumed in (fresh, stepped):
        assert ckpt.restore(resumed) == 1
        train(resumed, 2)
        assert bits(resumed) == bits(state)
    assert stepped["optimizer"].state[stepped["model"].weight]["exp_avg"].codes.data_ptr() == codes.data_ptr()


def test_low_bit_moments_under_fsdp2_resume_only_with_the_same_sharding(tmp_path):
    ranks = [start(resume_sharded, tmp_path, rank) for rank in (0, 1)]
    assert [drain(channel) for _, channel in ranks] == [["passed"]] * 2


def quantised():
    model = nn.Linear(64, 8)
    quantize_(model, Int8WeightOnlyConfig())
    return model


def test_quantised_weights_are_restored_in_place_and_loaded(tmp_path):
    saved, live, inputs = quantised(), quantised(), torch.randn(2, 64)
    with tidemill.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": saved, "bare": saved.weight})
    weight = live.weight
    ckpt.restore({"model": live, "bare": weight})
    assert live.weight is weight
    assert torch.equal(live(inputs), saved(inputs))
    loaded = ckpt.load()
    assert bits(loaded["model"]) == bits(saved)
    assert isinstance(loaded["bare"], nn.Parameter)


def test_another_quantisation_is_a_mismatch_and_export_refuses(tmp_path, capsys):
    with tidemill.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, quantised())
        ckpt.save(2, nn.Linear(64, 8))
        ckpt.save(3, [OptimState8bit.zeros(512)])
    for step, live, cause in [
        (3, [OptimState8bit.zeros(512, signed=False)], r"0: its context is \[False.* here, \[True"),
        (
            3,
            [OptimState8bit.zeros(512, block_size=64)],
            r"0: its scale is float32\[8\] here, float32\[2\] in",
        ),
        (1, nn.Linear(64, 8), "weight: a plain tensor here, a .*Tensor in the checkpoint"),
        (2, quantised(), r"weight: a .*Tensor here, float32\[8, 64\] in the checkpoint"),
    ]:
        with pytest.raises(tidemill.Error, match=cause):
            ckpt.restore(live, step)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "w.safetensors"), "--step", "1"]) != 0
    assert "holds no tensor subclasses" in capsys.readouterr().err


@pytest.mark.parametrize("impostor", [None, nn.Parameter, dict], ids=["absent", "no unflatten", "no tensor"])
def test_the_class_must_be_an_imported_tensor_subclass_that_unflattens(tmp_path, monkeypatch, impostor):
    state = make("AdamW8bit")
    train(state, 1)
    with tidemill.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
    monkeypatch.setattr(torchao.optim.subclass_8bit, "OptimState8bit", impostor)
    with pytest.raises(tidemill.Error, match=r"exp_avg: it is a .*OptimState8bit; import that class"):
        ckpt.restore(make("AdamW8bit"))
    with pytest.warns(UserWarning, match="a dict of its inner tensors stands in"):
        assert list(ckpt.load()["optimizer"]["state"][0]["exp_avg"]) == ["codes", "scale", "qmap"]


def test_a_subclass_that_cannot_be_flattened_is_refused(tmp_path):
    with pytest.raises(tidemill.Error, match=r"cannot save w: only pickle could store a .*Opaque"):
        tidemill.save({"w": torch.ones(1).as_subclass(type("Opaque", (torch.Tensor,), {}))}, tmp_path / "f")
