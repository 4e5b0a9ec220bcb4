"""A checkpoint holds the state as it was at `save`, or is not made."""

import gc
import signal
import threading
import weakref

import pytest
import torch
from torch import nn

import tidemill
from checkpoint.training import fingerprint, held, make_state, train, trusting
from tidemill import Checkpointer
from tidemill._checkpoint import saver


def trained(device="cpu"):
    state = make_state(device=device)
    train(state)
    return state


@pytest.mark.parametrize("lazy", [True, False])
def test_nothing_from_after_the_save_is_stored(tmp_path, lazy, device):
    state = trained(device)
    state["average"] = torch.ones(5000, device=device)
    train(state, 1)
    expected = fingerprint(state)
    with trusting(Checkpointer(tmp_path, lazy=lazy)) as ckpt, held(ckpt):
        handle = ckpt.save(1, state)
        state["average"].mul_(2)
        train(state, 3)
        assert not handle.done()
    assert fingerprint(ckpt.load()) == expected
    assert handle.stats.ratio > 0
    assert 0 < handle.stats.stall_seconds < handle.stats.durable_seconds


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.copy_(torch.zeros_like(weight)),
        lambda weight: weight.detach()[1, 1].add_(1),
    ],
    ids=["seen by the sample", "seen by the version"],
)
def test_a_write_around_the_fence_discards_that_save_and_later_ones_are_eager(tmp_path, write):
    state = trained()
    weight = state["model"][0].weight
    with trusting(Checkpointer(tmp_path)) as ckpt:
        with held(ckpt):
            handle = ckpt.save(1, state)
            write(weight)
            train(state)
        with pytest.raises(tidemill.Error, match=r"step 1 was not saved: model/0\.weight was written to"):
            handle.wait()
        expected = fingerprint(state)
        with held(ckpt):
            with pytest.warns(UserWarning, match=r"model/0\.weight"):
                ckpt.save(2, state)
            write(weight)
    assert ckpt.steps() == [2]
    assert fingerprint(ckpt.load()) == expected


def test_close_raises_if_the_last_save_was_discarded(tmp_path):
    model = nn.Embedding(100, 64, max_norm=0.1)
    ckpt = trusting(Checkpointer(tmp_path))
    with held(ckpt):
        ckpt.save(1, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
        model(torch.tensor([3]))
    with pytest.warns(UserWarning), pytest.raises(tidemill.Error, match="model/weight"):
        ckpt.close()


def test_fence_makes_any_write_safe(tmp_path, device):
    state = trained(device)
    expected = fingerprint(state)
    with trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt):
        ckpt.save(1, state)
        ckpt.fence()
        state["model"][0].weight.data.untyped_storage().resize_(0)
    assert fingerprint(ckpt.load()) == expected


def test_parameters_whose_wrapper_frees_them_are_captured_at_once(tmp_path):
    state = trained()
    state["model"][0].weight._fsdp_flattened = True
    expected = fingerprint(state)
    with trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt):
        ckpt.save(1, state)
        state["model"][0].weight.data.untyped_storage().resize_(0)
    assert fingerprint(ckpt.load()) == expected


def test_with_a_closure_the_fence_comes_after_it(tmp_path, monkeypatch):
    state = trained()
    events = []
    fence = saver.Saver.fence
    monkeypatch.setattr(saver.Saver, "fence", lambda *given: (events.append("fence"), fence(*given)))

    def closure():
        events.append("closure")
        state["model"][0].weight.grad = torch.ones(48, 48)

    expected = fingerprint(state["model"])
    with trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt):
        ckpt.save(1, state["model"])
        state["optimizer"].step(closure)
        state["optimizer"].step(closure=closure)
    assert events == ["closure", "fence"] * 2
    assert fingerprint(ckpt.load()) == expected


def test_a_compiled_optimizer_step_is_fenced(tmp_path):
    state = trained()
    step = torch.compile(state["optimizer"].step, backend="eager")
    state["model"][0].weight.grad = torch.ones(48, 48)
    step()
    expected = fingerprint(state["model"])
    with trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt):
        ckpt.save(1, {"model": state["model"], "optimizer": state["optimizer"]})
        step()
    assert fingerprint(ckpt.load()["model"]) == expected != fingerprint(state["model"])


def test_tensors_live_until_they_are_read_and_no_longer(tmp_path, device):
    state = trained(device)
    expected = fingerprint(state)
    moment = weakref.ref(state["optimizer"].state[state["model"][0].weight]["exp_avg"])
    with trusting(Checkpointer(tmp_path)) as ckpt:
        with held(ckpt):
            handle = ckpt.save(1, state)
            del state
            gc.collect()
            assert moment() is not None or device == "cuda"
        handle.wait()
        assert moment() is None
    assert fingerprint(ckpt.load()) == expected


@pytest.mark.gpu
def test_a_save_is_ordered_after_the_callers_stream(tmp_path):
    weight = nn.Parameter(torch.zeros(4096, 4096, device="cuda"))
    torch.cuda.synchronize()
    with trusting(Checkpointer(tmp_path)) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        weight.data.add_(1)
        ckpt.save(1, {"weight": weight, "optimizer": torch.optim.SGD([weight])})
    assert ckpt.load()["weight"].min() == 1


@pytest.mark.parametrize("lazy", [True, False], ids=["at the fence", "inside save"])
def test_ctrl_c_while_training_stands_still_is_raised_and_loses_nothing(tmp_path, lazy):
    weight = nn.Parameter(torch.randn(2000, 1000))
    optimizer = torch.optim.SGD([weight])
    # The pool is too small and the writer is held, so the stall lasts until after the signal.
    with trusting(Checkpointer(tmp_path, staging_bytes=0, lazy=lazy)) as ckpt, held(ckpt) as release:
        main = threading.get_ident()
        threading.Timer(0.3, lambda: (signal.pthread_kill(main, signal.SIGINT), release())).start()
        with pytest.raises(KeyboardInterrupt):
            ckpt.save(1, {"weight": weight, "optimizer": optimizer})
            optimizer.step()
    assert torch.equal(ckpt.load()["weight"], weight)


def test_only_a_closure_is_wrapped():
    class TakesModel(torch.optim.SGD):
        def step(self, model):
            return model

    model = nn.Linear(1, 1)
    assert TakesModel(model.parameters()).step(model) is model
