"""All that runs inside an optimizer's step is behind the fence, and a half-done step is never saved."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tidemill
from checkpoint.children import step_in_one_graph
from checkpoint.training import fingerprint, held, trusting
from forked import drain, start
from tidemill import Checkpointer

TORN = r"step\(\) is running or was cut short"


class Halves(torch.optim.SGD):
    """Calls `midway` with one parameter updated and the other not."""

    midway = staticmethod(lambda: None)

    def step(self, closure=None):
        if closure:
            closure()
        first, second = self.param_groups[0]["params"]
        first.detach().add_(torch.ones(()))  # Dynamo passes over a function that does not name torch.
        self.midway()
        second.detach().add_(1)


def make(kind=Halves):
    model = nn.Linear(64, 64)
    model(torch.ones(64)).sum().backward()
    return {"model": model, "optimizer": kind(model.parameters())}


@contextmanager
def on_signal(action):
    before = signal.signal(signal.SIGUSR1, lambda *_: action())
    try:
        yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("closure", [None, lambda: 0], ids=["plain", "with a closure"])
@pytest.mark.parametrize("where", ["global", "before", "after"])
def test_a_hook_that_writes_is_behind_the_fence(tmp_path, where, closure):
    state = make(torch.optim.SGD)
    register = {
        "global": register_optimizer_step_pre_hook,
        "before": state["optimizer"].register_step_pre_hook,
        "after": state["optimizer"].register_step_post_hook,
    }[where]
    expected = fingerprint(state)
    hook = register(lambda *_: (state["model"].weight.data[1, 1].add_(1), None)[1])
    with hook, trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt):
        assert ckpt.save(1, state).stats.lazy
        state["optimizer"].step(closure)
    assert fingerprint(ckpt.load()) == expected


@pytest.mark.parametrize("closure", [None, lambda: 0], ids=["plain", "with a closure"])
@pytest.mark.parametrize("part", [lambda state: state, lambda state: state["model"].state_dict()])
def test_a_handler_in_mid_step_cannot_save(tmp_path, part, closure):
    state = make()

    def handler():
        with pytest.raises(tidemill.Error, match=TORN):
            ckpt.save(1, part(state))
        with pytest.raises(tidemill.Error, match=TORN):
            tidemill.save(part(state), tmp_path / "file")
        ckpt.save(2, {"unrelated": torch.ones(3)})

    with Checkpointer(tmp_path) as ckpt, on_signal(handler) as state["optimizer"].midway:
        state["optimizer"].step(closure)
        ckpt.save(3, state)
    assert ckpt.steps() == [2, 3]


def test_nor_can_another_thread(tmp_path):
    state = make()
    with Checkpointer(tmp_path) as ckpt, ThreadPoolExecutor() as pool:
        state["optimizer"].midway = lambda: pool.submit(ckpt.save, 1, state).result()
        with pytest.raises(tidemill.Error, match=TORN):
            state["optimizer"].step()
    assert ckpt.steps() == []


def test_a_step_waits_for_a_save_that_another_thread_has_begun(tmp_path):
    state, walking, stepped = make(), threading.Event(), threading.Event()
    expected = fingerprint(state["model"])

    def dawdle(*_):
        walking.set()
        stepped.wait(0.3)

    state["model"].register_state_dict_pre_hook(dawdle)
    with Checkpointer(tmp_path) as ckpt, ThreadPoolExecutor() as pool:
        pool.submit(ckpt.save, 1, state)
        walking.wait()
        state["optimizer"].step()
        stepped.set()
    assert fingerprint(ckpt.load()["model"]) == expected


@pytest.mark.parametrize("cure", ["step", "restore"])
def test_a_step_that_was_cut_short_cannot_be_saved(tmp_path, cure):
    state = make()
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        state["optimizer"].midway = lambda: signal.default_int_handler(signal.SIGINT, None)
        with pytest.raises(KeyboardInterrupt):
            state["optimizer"].step()
        with pytest.raises(tidemill.Error, match=TORN):
            ckpt.save(2, state)
        del state["optimizer"].midway
        state["optimizer"].step() if cure == "step" else ckpt.restore(state)
        ckpt.save(3, state)
    assert ckpt.steps() == [1, 3]


def test_the_end_of_a_parents_step_is_not_the_end_of_its_childs(tmp_path):
    class Child(Halves):
        def step(self):
            super().step()
            ckpt.save(1, state)

    make()  # Makes the parent's step run the hooks too.
    state = make(Child)
    with Checkpointer(tmp_path) as ckpt, pytest.raises(tidemill.Error, match=TORN):
        state["optimizer"].step()


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("kind", [Halves, torch.optim.SGD])
def test_a_compiled_step_counts_too(tmp_path, compiler, kind):
    state = make(kind)

    def backend(graph, _):
        return lambda *inputs: (ckpt.save(1, state), graph(*inputs))[1]

    with Checkpointer(tmp_path) as ckpt, pytest.raises(tidemill.Error, match=TORN):
        torch.compile(state["optimizer"].step, backend=backend)()


def test_a_compiled_step_ends_probation_and_is_fenced(tmp_path, compiler):
    state = make()
    step = torch.compile(state["optimizer"].step, backend="eager")
    with Checkpointer(tmp_path) as ckpt:
        step()
        ckpt.save(1, state)
        ckpt.wait()
        step()
        expected = fingerprint(state)
        with held(ckpt):
            assert ckpt.save(2, state).stats.lazy
            step()
    assert fingerprint(ckpt.load()) == expected


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2], ids=["to save", "to stop"])
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_what_a_signal_starts_in_compiled_code_is_not_compiled(tmp_path, compiler, number):
    state = make()

    def forward(x):
        signal.raise_signal(number)
        return x + 1

    with (
        Checkpointer(tmp_path, stop_signals=[signal.SIGUSR2]) as ckpt,
        on_signal(lambda: ckpt.save(1, state)),
    ):
        torch.compile(forward, backend="eager")(torch.ones(1))
        assert ckpt.should_stop() == (number == signal.SIGUSR2)
    assert ckpt.steps() == ([1] if number == signal.SIGUSR1 else [])
    compiled = {each().co_filename for each in torch._dynamo.convert_frame.input_codes.seen if each()}
    assert __file__ in compiled and not any(name.startswith(tidemill.__path__[0]) for name in compiled)


def test_another_optimizer_still_compiles_to_one_graph():
    # In a new process, since Dynamo remembers for good that it gave up on PyTorch's wrapper of a step.
    assert drain(start(step_in_one_graph)[1]) == [True]


@pytest.mark.parametrize("kind", [Halves, torch.optim.SGD])
def test_forward_and_backward_in_a_closure_may_be_saved(tmp_path, kind):
    state = make(kind)
    expected = fingerprint(state)
    with trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt), on_signal(lambda: ckpt.save(1, state)) as send:
        state["optimizer"].step(send)
    assert fingerprint(ckpt.load()) == expected


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda each: each.data], ids=["detach", "data"])
def test_but_not_once_the_weights_are_perturbed(tmp_path, alias):
    class Sharp(torch.optim.SGD):
        def step(self, closure):
            alias(self.param_groups[0]["params"][0]).add_(1)
            closure()

    state = make(Sharp)

    def closure():
        with pytest.raises(tidemill.Error, match=TORN):
            ckpt.save(1, state)

    with Checkpointer(tmp_path) as ckpt:
        for _ in range(2):
            state["optimizer"].step(closure)
        ckpt.save(2, state)
    assert ckpt.steps() == [2]


def test_a_wrapper_without_hooks_counts_too(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self):
            self.optimizer.step()
            send()

    state = make()

    def handler():
        with ThreadPoolExecutor() as pool, pytest.raises(tidemill.Error, match=TORN):
            pool.submit(ckpt.save, 1, state).result()
        ckpt.save(1, state)

    with Checkpointer(tmp_path) as ckpt, on_signal(handler) as send:
        with pytest.raises(tidemill.Error, match=TORN):
            Wrapper(state["optimizer"]).step()
        ckpt.save(2, state)
    assert ckpt.steps() == [2]


def test_optimizers_that_step_during_backward_end_with_it(tmp_path):
    model, refused = nn.Linear(64, 64), []
    optimizers = {each: torch.optim.SGD([each]) for each in model.parameters()}

    def hook(parameter):
        optimizers[parameter].step()
        with pytest.raises(tidemill.Error, match=TORN) as caught:
            ckpt.save(1, model)
        refused.append(caught.value)

    for each in optimizers:
        each.register_post_accumulate_grad_hook(hook)
    with Checkpointer(tmp_path) as ckpt:
        model(torch.ones(64)).sum().backward()
        ckpt.save(2, model)
    assert (len(refused), ckpt.steps()) == (2, [2])


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_may_save_but_not_a_handler_that_interrupts_it(tmp_path, when):
    state, expected = make(), []

    def hook(*_):
        with pytest.raises(tidemill.Error, match=TORN):
            send()
        expected.append(fingerprint(state))
        ckpt.save(2, state)
        state["model"].weight.data[1, 1] += 1

    getattr(state["optimizer"], f"register_step_{when}_hook")(hook)
    with trusting(Checkpointer(tmp_path)) as ckpt, held(ckpt), on_signal(lambda: ckpt.save(1, state)) as send:
        state["optimizer"].step()
    assert (ckpt.steps(), [fingerprint(ckpt.load())]) == ([2], expected)


def test_a_handler_in_mid_restore_cannot_save(tmp_path):
    state = make()
    with Checkpointer(tmp_path) as ckpt, on_signal(lambda: ckpt.save(2, state)) as send:
        ckpt.save(1, state)
        state["model"].register_load_state_dict_post_hook(send)
        with pytest.raises(tidemill.Error, match="a restore has been interrupted"):
            ckpt.restore(state)
    assert ckpt.steps() == [1]


def test_nor_can_the_code_that_catches_a_ctrl_c_in_it(tmp_path):
    state = make()
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        interrupt = state["model"].register_load_state_dict_post_hook(
            lambda *_: signal.default_int_handler(signal.SIGINT, None)
        )
        with interrupt, pytest.raises(KeyboardInterrupt):
            ckpt.restore(state)
        with pytest.raises(tidemill.Error, match="restore again first"):
            ckpt.save(2, state)
        ckpt.restore(state)
        ckpt.save(3, state)
    assert ckpt.steps() == [1, 3]
