"""An Engine on several ranks computes what one process computes from all of their micro-batches."""

import json
import os
import threading

import pytest
import torch
import torch.distributed as dist

import forked_ranks
import quantised_models
from engine.on_ranks import assert_rows_match, everyones, job, world
from engine.tiny import (
    ALL,
    HYPER,
    MIXED,
    NOTHING,
    assert_same_bits,
    keeping,
    packed,
    padded,
    plain,
    tiny_engine,
    tiny_model,
)
from integration_support import run_fragment
from tidemill import Engine
from tidemill._engine import memory, runner
from tidemill._engine.memory import Most
from tidemill._engine.options import Simulation

HOSTILE = Simulation(max_jitter_seconds=1e-4, poison=True)
LORA = {"r": 2, "lora_alpha": 4}


def unlabelled():
    return {**plain(1, 5), "labels": torch.full((1, 5), -100)}


def dealt(size):
    """By step and rank: unequal micro-batches, a rank without labels, and a rank without any."""
    steps = [
        [[plain(), padded()], [plain(1, 16, 2)], [plain(1, 7, 5)]],
        [[unlabelled()], [plain(3, 9, 3), padded((4, 8), 4)], []],
        [[plain(2, 6, 7)], [], [padded(seed=8)]],
    ]
    return [step[:size] for step in steps]


def joined(step):
    return [batch for mine in step for batch in mine]


def weighted(log_probs, batch):
    value = -(log_probs * torch.linspace(0, 1, log_probs.shape[1])).sum() / 50
    return value, {"rows": len(log_probs), f"width {log_probs.shape[1]}": value}


def recorded(engine):
    """The collectives that the pipeline starts from now on."""
    calls, transport = [], engine._ranks.transport
    for name in ("gather", "reduce"):

        def record(share, whole, pieces, stream, name=name, real=getattr(transport, name)):  # noqa: B008
            calls.append((name, pieces))
            real(share, whole, pieces, stream)

        setattr(transport, name, record)
    return calls


def assert_trains_alike(shared, alone, *, loss=None, rel=1e-4, atol=2e-5):
    rank, calls, results = dist.get_rank(), recorded(shared), []
    for step in dealt(dist.get_world_size()):
        ours, theirs = shared.step(step[rank], loss=loss), alone.step(joined(step), loss=loss)
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=rel)
        assert ours.metrics == pytest.approx(theirs.metrics, rel=rel)
        assert (ours.tokens, ours.label_tokens, ours.skipped) == (theirs.tokens, theirs.label_tokens, False)
        results.append((ours.loss, ours.grad_norm, ours.metrics))
    assert_rows_match(shared, alone, atol)
    assert calls and everyones((results, calls)) == [(results, calls)] * dist.get_world_size()
    return calls


def pair(family="llama", *, own=None, **options):
    shared = tiny_engine(family, **{**options, **world(), "_simulation": HOSTILE, **(own or {})})
    return shared, tiny_engine(family, **options)


@job
def train_on_two(rank, size, folder):
    assert_trains_alike(*pair("mixtral", config={"num_hidden_layers": 2}))
    assert_trains_alike(*pair(update="streaming", max_grad_norm=None))
    assert_trains_alike(*pair(own={"offload_dir": folder / "state", "_tiers": (4, 1)[rank]}))
    # Only a rank's own micro-batches show whether backward must reach the embedding.
    for embedding in ([], ["*embed_tokens*"]):
        assert_trains_alike(*pair(freeze=[*embedding, "*.layers.[01].*"], most=NOTHING))

    options = {"device": "cpu", "dtype": "float32", "lora": LORA, **HYPER}
    engines = []
    for own in (world(), {}):
        torch.manual_seed(0)
        engines.append(keeping(Engine.from_pretrained(folder / "quantised", **options, **own), MIXED))
    assert_trains_alike(*engines)


def test_two_ranks_equal_one_process_with_experts_streaming_disks_and_frozen_or_quantised_weights(tmp_path):
    quantised_models.mxfp4(tmp_path / "quantised")
    forked_ranks.run(2, train_on_two, tmp_path)


@job
def train_on_three(rank, size):
    """Three divides few of the model's rows evenly."""
    memory._SCRATCH_BYTES = 4 * size * 600  # So that a parameter is summed in several parts.
    assert_trains_alike(*pair(config={"num_hidden_layers": 2, "tie_word_embeddings": True}), loss=weighted)
    shared, alone = pair(lora=LORA, own={"most": (ALL, Most(0, 1), ALL)[rank]})
    assert_trains_alike(shared, alone)
    assert len(shared._templates.resident) == 1
    assert_trains_alike(
        *pair(dtype="bfloat16", config={"num_hidden_layers": 1}, lr=1e-3), rel=2e-2, atol=2e-3
    )


def test_three_ranks_equal_one_process_with_tied_weights_a_loss_function_lora_and_bfloat16():
    forked_ranks.run(3, train_on_three)


@job
def evaluate_and_repeat(rank, size):
    small = {"config": {"num_hidden_layers": 1}}
    shared, alone = pair(**small)
    for engine in (again := tiny_engine(**small, **world()), shared):
        for step in dealt(size):
            engine.step(step[rank])
    assert_same_bits(shared, again)
    for step in dealt(size):
        alone.step(joined(step))

    runner._EVALUATION_TOKENS["cpu"] = 20  # The ranks need three runs, one and none.
    batches = [[plain(), padded(), unlabelled(), packed()], [plain(seed=9)], []]
    for loss in (None, weighted):
        ours, theirs = (
            shared.evaluate(iter(batches[rank]), loss=loss),
            alone.evaluate(joined(batches), loss=loss),
        )
        assert everyones(ours) == [ours] * size
        assert (ours.loss, ours.metrics) == (
            pytest.approx(theirs.loss, rel=1e-4),
            pytest.approx(theirs.metrics, rel=1e-4),
        )
        assert (ours.tokens, ours.label_tokens) == (theirs.tokens, theirs.label_tokens)
    for score in (Engine.log_probs, lambda engine, mine: engine._top_log_probs(mine, 1)):
        torch.testing.assert_close(
            score(shared, batches[rank]), score(alone, batches[rank]), rtol=0, atol=1e-4
        )

    # The caller's own collectives may be in flight, and a generator may ask the Engine for values.
    pending = torch.ones(1)
    work = dist.all_reduce(pending, async_op=True) if rank == 0 else None
    shared.step(batch for batch in [plain()] if shared.log_probs(batch))
    (work or dist.all_reduce(pending, async_op=True)).wait()
    assert pending == size

    own_group = [dist.new_group([each]) for each in range(size)][rank]
    single, reference = tiny_engine(**small, group=own_group), tiny_engine(**small)
    assert single.step(plain(seed=rank)).loss == reference.step(plain(seed=rank)).loss
    assert_same_bits(single, reference)


def test_evaluation_is_global_and_log_probabilities_are_the_ranks_own_and_steps_repeat():
    forked_ranks.run(3, evaluate_and_repeat)


@job
def hold_collectives(rank, size, folder):
    """Each collective ends only once a later layer has computed, which a serial schedule could not do."""
    engine = tiny_engine(**world(), most=NOTHING, trace=True)
    templates, transport = engine._templates, engine._ranks.transport
    computed = {name: threading.Event() for name in ("forward 1", "backward 2")}
    waits = {("gather", 4): "forward 1", ("reduce", 1): "backward 2"}
    counts, met = {"gather": 0, "reduce": 0}, []

    def holding(name, real):
        def held(*arguments):
            counts[name] += 1
            if awaited := waits.get((name, counts[name])):
                met.append(computed[awaited].wait(60))
            real(*arguments)

        return held

    def announcing(name, real):
        def announced(layer, *arguments):
            outputs = real(layer, *arguments)
            computed.get(f"{name} {layer}", threading.Event()).set()
            return outputs

        return announced

    transport.gather, transport.reduce = (
        holding("gather", transport.gather),
        holding("reduce", transport.reduce),
    )
    templates.run, templates.recompute = (
        announcing("forward", templates.run),
        announcing("backward", templates.recompute),
    )
    assert engine.step(plain(seed=rank)).timings["collective"] > 0
    assert met == [True, True]
    engine.write_trace(folder / f"{rank}.json")
    names = [event["name"] for event in json.loads((folder / f"{rank}.json").read_text())["traceEvents"]]
    assert (names.count("gather"), names.count("reduce")) == (7, 5)


def test_layers_compute_while_a_collective_is_under_way(tmp_path):
    forked_ranks.run(2, hold_collectives, tmp_path)


def follow_the_manual(folder):
    os.chdir(folder)
    seen = []

    def micro_batches_for(step, rank, ranks):
        seen.append(step)
        return [plain(seed=step + index) for index in range(3)][rank::ranks]

    names = run_fragment("engine-ranks", model="tiny", steps=2, micro_batches_for=micro_batches_for)
    return seen, names["result"].loss


def test_the_manuals_loop_trains_and_exports(tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "tiny")
    first, second = forked_ranks.run(2, follow_the_manual, tmp_path)
    assert first == second and first[0] == [1, 2]
    assert (tmp_path / "runs/a/model/model.safetensors").exists()
