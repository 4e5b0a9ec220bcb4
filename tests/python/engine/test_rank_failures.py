"""A failure on one rank of an Engine is a failure on all, and no rank updates without the others."""

import os
import signal
import threading
import time
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import forked_ranks
from engine.on_ranks import everyones, job, world
from engine.tiny import ALL, NOTHING, assert_same_bits, plain, tiny_engine, values
from tidemill import Error
from tidemill._checkpoint.channel import Round
from tidemill._engine.nccl import Watchdog
from tidemill._engine.options import Simulation
from tidemill._storage import publish

LOST = "another rank has died, or did not take part"
TWO_LAYERS = {"config": {"num_hidden_layers": 2}}


def mean(log_probs, _batch):
    return -log_probs.mean()


@contextmanager
def on_rank(rank, module, action, *, backward=False):
    """Runs `action` whenever the module computes, on that rank only."""
    register = module.register_full_backward_hook if backward else module.register_forward_hook
    with register(lambda *_: action() if dist.get_rank() == rank else None):
        yield


def raising(error):
    def action(*_):
        raise error

    return action


def fails(culprit, own, others):
    """The culprit has its own exception, and the others an Error that names it."""
    if dist.get_rank() == culprit:
        return pytest.raises(own)
    return pytest.raises(Error, match=f"rank {culprit}: {others}")


@job
def fail_and_go_on(rank, size):
    options = {**world(), **TWO_LAYERS, "freeze": ["*.mlp.*"], "_simulation": Simulation(poison=True)}
    engine, calm = tiny_engine(**options), tiny_engine(**options)
    batch, templates = plain(seed=rank), engine._templates
    for each in (engine, calm):
        each.step(batch)

    for call in (engine.step, engine.evaluate, engine.log_probs):
        with fails(1, Error, "micro-batch 0: labels is missing"):
            call({"input_ids": batch["input_ids"]} if rank == 1 else batch)
    for call in (engine.step, engine.evaluate):
        with fails(2, ValueError, "ValueError: no"):
            call(batch, loss=raising(ValueError("no")) if rank == 2 else mean)
        with pytest.raises(Error, match="there are no micro-batches"):
            call([])
    for module, backward in (
        (templates.model.get_input_embeddings(), False),
        (templates.layers[1].self_attn.o_proj, True),
    ):
        with on_rank(0, module, raising(KeyError(3)), backward=backward), fails(0, KeyError, "KeyError: 3"):
            engine.step(batch)
    with (
        on_rank(1, templates.layers[0].mlp, lambda: signal.raise_signal(signal.SIGINT)),
        fails(1, KeyboardInterrupt, "KeyboardInterrupt"),
    ):
        engine.step(batch)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    result = engine.step(batch, loss=lambda *given: mean(*given) + (torch.inf if rank == 2 else 0))
    assert (result.skipped, result.skip_reason) == (True, "the loss is not finite")
    with pytest.raises(Error, match=r"lr is 0\.1 on rank 0 and 0\.2 on rank 2"):
        engine.step(batch, lr=0.2 if rank == 2 else 0.1)
    with pytest.raises(Error, match="the loss is cross-entropy on rank 0 and a function on rank 1"):
        engine.step(batch, loss=mean if rank else None)
    with pytest.raises(Error, match="rank 0 was asked to step and rank 1 to evaluate"):
        (engine.evaluate if rank else engine.step)(batch)

    if rank == 1:  # Its frozen weights on the device now count as stale, and the others' do not.
        engine.load_state_dict(engine.state_dict())
    assert engine.step(batch).loss == calm.step(batch).loss
    assert_same_bits(engine, calm)

    if rank == 1:
        engine._state.optimizer.end_overwrite(7)
    with pytest.raises(Error, match="rank 0 is at step 2 and rank 1 at step 7"):
        engine.step(batch)


def test_an_error_on_one_rank_reaches_all_and_changes_nothing():
    forked_ranks.run(3, fail_and_go_on)


@job
def run_out_of_memory(rank, size):
    engine, calm = (tiny_engine(**world(), **TWO_LAYERS, most=ALL) for _ in range(2))
    batch, templates = plain(seed=rank), engine._templates

    def while_resident():
        if templates.resident:
            raise torch.OutOfMemoryError("no memory")

    for each in (engine, calm):
        each.step(batch)
    with on_rank(1, templates.model.lm_head, while_resident):
        assert engine.evaluate(batch) == calm.evaluate(batch)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert engine.step(batch).loss == calm.step(batch).loss
    assert bool(caught) == (rank == 1) and not templates.resident
    with (
        on_rank(0, templates.model.lm_head, raising(torch.OutOfMemoryError())),
        warnings.catch_warnings(action="ignore"),
        pytest.raises(Error, match="out of memory"),
    ):
        engine.step(batch)
    assert engine.step(batch).loss == calm.step(batch).loss
    assert_same_bits(engine, calm)

    streaming = tiny_engine(**world(), update="streaming", max_grad_norm=None, most=NOTHING)
    before, layers = values(streaming), streaming._templates.layers
    with on_rank(1, layers[3].mlp, raising(KeyError()), backward=True), fails(1, KeyError, "KeyError"):
        streaming.step(batch)
    assert_same_bits(streaming, before)
    with on_rank(1, layers[1].mlp, raising(KeyError()), backward=True), fails(1, KeyError, "KeyError"):
        streaming.step(batch)
    with pytest.raises(Error, match="an update stopped half way"):
        streaming.state_dict()


def test_the_ranks_start_again_together_and_a_torn_streaming_step_tears_all():
    forked_ranks.run(2, run_out_of_memory)


@job
def lose_a_disk(rank, size, folder):
    engine = tiny_engine(**world(), offload_dir=folder, _tiers=4, most=NOTHING)
    engine.step(plain())
    engine._state.optimizer.wait()
    for file in folder.glob("rank-1/*") if rank == 1 else ():
        os.truncate(file, 0)
    with pytest.raises(Error, match="rank-1"):
        engine.step(plain())
    assert engine.steps == 1


def test_a_rank_that_cannot_read_its_weights_fails_the_step_on_all(tmp_path):
    forked_ranks.run(2, lose_a_disk, tmp_path)


@job
def disagree(rank, size):
    for own, message in (
        ({"lr": 0.5, "eps": 0.25}, r"lr is 0\.01 on rank 0 and 0\.5 on rank 1; eps is"),
        ({"config": {"rms_norm_eps": 0.5}}, "the config's rms_norm_eps is 1e-06 on rank 0 and 0.5"),
        ({"freeze": "*.norm.*"}, "freeze is"),
        ({"lora": {"r": 2}}, "lora's .* is absent on rank 0"),
        ({"update": "later"}, "update must be deferred or streaming"),
        ({"timeout": -1}, "timeout must be a finite number"),
        ({"device_memory": 100}, "raise device_memory"),
    ):
        with pytest.raises(Error, match=message):
            tiny_engine(**world() | (own if rank else {}))
    if rank == 0:
        with pytest.raises(Error, match=r"rank 1 did not begin to within 0\.1 s"):
            tiny_engine(**world() | {"timeout": 0.1})
    dist.barrier()
    with pytest.raises(Error, match="group= takes a process group"):
        tiny_engine(group="world")
    assert not tiny_engine(**world(), threads=rank + 1, trace=bool(rank)).step(plain()).skipped


def test_ranks_that_disagree_are_refused_at_the_start():
    forked_ranks.run(2, disagree)


def hang_in_a_step(engine, batch, group=None):
    """Rank 1 hangs until the others have given up on it."""
    transport, met = engine._ranks.transport, []

    def meet():
        if not met:
            met.append(dist.barrier(group))

    # Only this connection has a short timeout, which the rest of a test on a busy machine could not keep to.
    transport.close()
    with (
        mock.patch.object(transport, "timeout", 1),
        on_rank(1, engine._templates.model.lm_head, meet),
        pytest.raises(Error, match=LOST),
    ):
        engine.step(batch)
    meet()


def come_late(engine, batch):
    channel = engine._ranks._saves
    channel.gloo = channel.last = None
    if dist.get_rank() == 1:
        dist.barrier()
    with mock.patch.object(channel, "timeout", 0.2), pytest.raises(Error, match=LOST):
        engine.step(batch)
    if dist.get_rank() != 1:
        dist.barrier()


@job
def hang_and_die(rank, size):
    engine, calm = (tiny_engine(**world(), **TWO_LAYERS) for _ in range(2))
    batch, head = plain(seed=rank), engine._templates.model.lm_head
    hang_in_a_step(engine, batch)
    come_late(engine, batch)
    assert engine.step(batch).loss == calm.step(batch).loss
    assert_same_bits(engine, calm)

    def unheard(round, mine, real=Round.any):
        real(round, mine)
        raise Error(LOST)

    if rank == 2:  # The others commit, and this one cannot know.
        with mock.patch.object(Round, "any", unheard), pytest.raises(Error, match=LOST):
            calm.step(batch)
        with pytest.raises(Error, match="restore a checkpoint first"):
            calm.state_dict()
    else:
        calm.step(batch)
    assert everyones(calm.steps) == [2, 2, 1]

    before = values(engine)
    with on_rank(2, head, lambda: os._exit(0)), pytest.raises(Error, match=LOST):
        engine.step(batch)
    assert_same_bits(engine, before)
    return "survived"


def test_a_rank_that_hangs_or_dies_gives_the_others_an_error():
    assert forked_ranks.run(3, hang_and_die) == ["survived", "survived", None]


@job
def hang_in_an_export(rank, size, folder):
    engine, met = tiny_engine(**world(), **TWO_LAYERS), []
    channel = engine._ranks._saves

    def meet(*_):
        if not met:
            met.append(dist.barrier())

    dist.barrier()
    channel.gloo = channel.last = None
    with (
        mock.patch.object(channel, "timeout", 2),
        mock.patch.object(publish, "sync", meet),
        pytest.raises(Error, match=LOST),
    ):
        engine.save_pretrained(folder)
    meet()
    assert not engine.step(plain()).skipped


def test_a_write_that_hangs_gives_every_rank_an_error_and_leaves_no_export(tmp_path):
    forked_ranks.run(2, hang_in_an_export, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("state", "failure"), [("SUCCESS", "did not end"), ("COMM_ERROR", "COMM_ERROR")])
def test_the_watchdog_notes_the_cause_and_then_aborts(state, failure):
    """The backend here is a stand-in for NCCL's."""
    aborted, reported, causes = threading.Event(), SimpleNamespace(name="SUCCESS"), []
    backend = SimpleNamespace(
        get_error=lambda: reported, abort=lambda: (causes.append(watchdog.failure()), aborted.set())
    )
    watchdog = Watchdog(backend, timeout=0.1)
    watchdog.expect(lambda: True)
    time.sleep(0.3)
    assert not watchdog.failure()
    reported.name = state
    watchdog.expect(lambda: state != "SUCCESS")
    assert aborted.wait(60) and failure in causes[0]
