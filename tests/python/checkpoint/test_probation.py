"""A loop that always writes between a save and the next step loses no checkpoint, and stores no wrong one."""

import gc
import weakref

import pytest
import torch
from torch import nn

from checkpoint.training import fingerprint, held
from tidemill import Checkpointer


def make(device="cpu", kind=torch.optim.AdamW):
    torch.manual_seed(0)
    model = nn.Linear(64, 64, device=device)
    model.transposed = nn.Parameter(torch.randn(70, 50, device=device).T)
    model.alias = model.weight.data
    return {"model": model, "optimizer": kind(model.parameters())}


def step(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    state["optimizer"].step()


def swap_and_put_back(model):
    kept = model.weight.data.clone()
    model.weight.data.zero_()
    model.weight.data.copy_(kept)


HABITS = {
    "one value through .data": lambda model: model.weight.data[1, 1].add_(1),
    "one value of a transposed tensor": lambda model: model.transposed.data[1, 2].add_(1),
    "a clamp that does not bite yet": lambda model: model.weight.detach().clamp_(-9, 9),
    "the same through .data": lambda model: model.weight.data.clamp_(-9, 9 + model.weight.data.std().item()),
    "one value through an older alias": lambda model: model.alias[1, 1].add_(1),
    "a swap that is undone": swap_and_put_back,
}


def run(ckpt, state, between, saves=3):
    """Checks each checkpoint, none of which is read before the step after it. Tells which were lazy."""
    lazy = []
    for number in range(saves):
        step(state)
        expected = fingerprint(state)
        with held(ckpt):
            handle = ckpt.save(number, state)
            between(state["model"])
            step(state)
        assert fingerprint(ckpt.load(number)) == expected
        lazy.append(handle.stats.lazy)
    return lazy


def test_a_clean_loop_turns_lazy_after_one_save(tmp_path, device, caplog):
    with Checkpointer(tmp_path) as ckpt:
        assert run(ckpt, make(device), lambda model: None) == [False, True, True]
    assert not caplog.text


@pytest.mark.parametrize("habit", HABITS)
def test_a_loop_that_writes_stays_eager_and_is_told_why(tmp_path, device, habit, caplog):
    with Checkpointer(tmp_path) as ckpt:
        assert run(ckpt, make(device), HABITS[habit], saves=2) == [False, False]
    assert caplog.text.count("was written to") == 1


def test_a_loop_that_fences_before_it_writes_turns_lazy(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        assert run(ckpt, make(), lambda model: (ckpt.fence(), model.weight.data.add_(1))) == [
            False,
            True,
            True,
        ]


def test_a_save_before_the_first_step_does_not_clear_the_moments(tmp_path):
    state = make()
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, state)
        assert run(ckpt, state, HABITS["one value through .data"]) == [False] * 3


def test_a_save_before_a_resumed_loop_clears_nothing(tmp_path):
    state = make(kind=torch.optim.SGD)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, state)
        assert run(ckpt, state, HABITS["one value through .data"]) == [False] * 3


def test_a_swap_shows_even_after_the_save_has_ended(tmp_path):
    state = make()
    step(state)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, state).wait()
        swap_and_put_back(state["model"])
        assert run(ckpt, state, swap_and_put_back, saves=2) == [False, False]


def test_reading_data_is_no_write_and_the_class_is_left_as_it_was(tmp_path):
    def read(model):
        model.weight.data.norm()
        model.weight.data = model.weight.data
        torch.compile(lambda: model.weight.data + 1, backend="eager", fullgraph=True)()

    with Checkpointer(tmp_path) as ckpt:
        assert run(ckpt, make(), read, saves=2) == [False, True]
        assert "data" not in vars(nn.Parameter)


def test_a_tensor_on_probation_may_be_moved_or_swapped(tmp_path):
    state = make()
    step(state)
    expected = fingerprint(state)
    with Checkpointer(tmp_path) as ckpt:
        with held(ckpt):
            ckpt.save(1, state)
            state["model"].share_memory()
            torch.utils.swap_tensors(state["model"].transposed, nn.Parameter(torch.ones(50, 70)))
            step(state)
        assert fingerprint(ckpt.load()) == expected


def test_a_restore_is_not_the_loops_fence(tmp_path):
    state = make()
    step(state)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, state)
        ckpt.restore(state)
        assert run(ckpt, state, lambda model: None) == [False, True, True]


def test_an_optimizer_with_modes_is_never_lazy(tmp_path):
    class ScheduleFree(torch.optim.SGD):
        def eval(self):
            """Changes nothing until the averages have drifted apart."""

    state = make(kind=ScheduleFree)
    writes = iter([lambda model: None, HABITS["one value through .data"], swap_and_put_back])
    with Checkpointer(tmp_path) as ckpt:
        run(ckpt, state, lambda model: next(writes)(model))


def test_probation_keeps_no_tensor_alive(tmp_path):
    state = make()
    step(state)
    weight = weakref.ref(state["model"].weight.untyped_storage())
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state).wait()
        state["model"].weight.data.norm()
        del state
        gc.collect()
        assert weight() is None
        assert run(ckpt, make(), lambda model: None, saves=2) == [False, True]
