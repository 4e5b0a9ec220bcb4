"""`tidemill train` on several ranks equals one process, and goes on with any number of them."""

import json
import os
import shutil
import signal

import pytest
from frameworks.train_ranks import (
    assert_alike,
    make_model,
    train,
    usual_flags,
    with_state_on_disk,
    write_rows,
)
from transformers import MixtralConfig

import forked
from cli_support import as_flags, outcome
from tidemill._finetune.run import Run

forked.preload("frameworks.warm_train")

LOAD_DATA = "objectives.objective.Objective.load_data"
STOPPED = 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return usual_flags(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def flags(usual, tmp_path):
    return usual | {"out": tmp_path / "run"}


@pytest.fixture
def alone(command, tmp_path):
    """Trains in this process."""

    def run(flags, out=tmp_path / "alone"):
        result = command("train", *as_flags(flags | {"out": out}))
        assert result.code == 0, result.err
        return out

    return run


def test_three_ranks_equal_one_process_and_only_the_first_speaks(flags, alone):
    flags |= {"keep_best": 1, "json": True}
    first, *others = train(3, flags)
    assert_alike(flags["out"], expected := alone(flags))
    assert others == ["", ""] and "on 3 cpu ranks" in first
    summary = json.loads(first[first.index("\n{\n") :])
    assert summary["finished"] and summary["best_step"] == 4
    # The figures of a checkpoint are of all ranks' files: master weights and two moments.
    assert (
        summary["checkpoints"][-1]["raw_bytes"] > 2.9 * (expected / "model/model.safetensors").stat().st_size
    )
    assert {path.name for path in flags["out"].iterdir()} == {path.name for path in expected.iterdir()}
    assert '"resumed_from": 4' in train(2, flags)[0]


def test_a_run_goes_from_one_rank_to_three_to_two_and_back_to_one(flags, alone, tmp_path):
    flags |= {"steps": 7, "eval_every": 1, "keep": 2, "keep_weights": 2, "differences": True}
    mirrored = flags | {"mirror": tmp_path / "mirror"}
    alone(flags | {"steps": 1}, flags["out"])
    assert "the run had 1 rank and now has 3" in train(3, mirrored | {"steps": 4})[0]
    shutil.rmtree(flags["out"] / "checkpoints")
    printed = train(2, mirrored | {"steps": 6})[0]
    assert "resuming from step 4" in printed and "warning" not in printed
    alone(flags, flags["out"])
    assert_alike(flags["out"], alone(flags))


def test_lora_with_the_router_loss_and_state_on_disk_equals_one_process(flags, alone, tmp_path):
    experts = make_model(tmp_path / "experts", MixtralConfig, num_local_experts=3, router_aux_loss_coef=0.5)
    flags |= {"model": experts, "router_loss": True, "micro_batch_size": 2, "lora_rank": 3}
    printed = train(2, flags | {"offload_dir": tmp_path / "offload"}, prepare=with_state_on_disk)
    assert "of state on disk" in printed[0]
    expected = alone(flags)
    for weights in ("model/model.safetensors", "model/adapter/adapter_model.safetensors"):
        assert_alike(flags["out"], expected, weights)


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_an_objective_with_cached_scores_equals_one_process(flags, alone, tmp_path, objective):
    flags |= {"objective": objective}
    if objective == "dpo":
        rows = [{"prompt": f"{n}?", "chosen": "tide " * (n % 3 + 1), "rejected": "no"} for n in range(12)]
        flags["data"] = write_rows(tmp_path / "pairs.jsonl", rows)
    else:
        flags |= {"teacher": make_model(tmp_path / "teacher", seed=1), "top_k": 8}
    train(2, flags)
    assert_alike(flags["out"], alone(flags))


def test_a_signal_to_one_rank_stops_all_and_the_resume_is_bit_identical(flags, tmp_path):
    flags |= {"model": make_model(tmp_path / "model", attention_dropout=0.3), "save_every": "1h"}
    train(2, flags | {"out": tmp_path / "whole"})
    printed = train(2, flags, faults={1: ("loop.Loop._step", 1, signal.SIGTERM)}, codes=[STOPPED] * 2)
    assert "rank 1 has had SIGTERM" in printed[0] and "Stopped at step 1 of 4" in printed[0]
    train(2, flags, faults={0: ("loop.Loop._step", 2, signal.SIGINT)}, codes=[128 + signal.SIGINT] * 2)
    assert "resuming from step 3" in train(2, flags)[0]
    assert outcome(flags["out"]) == outcome(tmp_path / "whole")


def test_all_ranks_fall_back_and_roll_back_together(flags, tmp_path):
    train(2, flags)
    expected = outcome(flags["out"])
    damaged = max(flags["out"].glob("checkpoints/*4*/*1*"), key=lambda path: path.stat().st_size)
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    shutil.rmtree(flags["out"] / "model")
    printed = train(2, flags | {"from_step": 4}, codes=[1, 1])
    assert "error: cannot go back to step 4" in printed[0] and not printed[1]
    assert "resuming from step 2" in train(2, flags)[0]
    assert "moved 1 later checkpoint" in train(2, flags | {"from_step": 2})[0]
    assert outcome(flags["out"]) == expected


def test_rank_0s_clock_says_when_to_save(flags):
    train(2, flags | {"save_every": "2s", "steps": 2}, faults={0: ("metrics.Metrics.add_step", 1, 2.1)})
    assert len(list(flags["out"].glob("checkpoints/*/"))) == 2


def test_long_work_on_one_rank_does_not_time_the_others_out(flags):
    slow = {0: (LOAD_DATA, 1, 6.0)}
    assert "Finished 1 step" in train(2, flags | {"timeout": "4s", "steps": 1}, faults=slow)[0]


@pytest.mark.parametrize(
    ("fault", "codes", "cause"),
    [
        ((1, "loop.Loop._step", 4, signal.SIGKILL), [1, -signal.SIGKILL], "another rank has died"),
        ((1, "loop.Loop._step", 4, signal.SIGSTOP), [1, None], "did not take part within 4 s"),
        ((0, "metrics.Metrics.add_step", 4, OSError(28, "No space", "log")), [1, 1], "another rank has died"),
    ],
    ids=["killed", "hung", "failed"],
)
def test_a_lost_rank_gives_the_other_an_error_and_the_checkpoint_stays(flags, alone, fault, codes, cause):
    lost = fault[0]
    # The second save waits for the first, so a checkpoint is durable by the last step.
    changes = {"timeout": "4s", "save_every": 1}
    printed = train(
        2, flags | changes, faults={lost: fault[1:]}, codes=codes, frozen=lost if None in codes else None
    )
    assert cause in printed[1 - lost].splitlines()[-1] and "Traceback" not in "".join(printed)
    assert list(flags["out"].glob("checkpoints/*[123]/"))
    assert_alike(alone(flags, flags["out"]), alone(flags))


def test_a_death_during_long_work_ends_the_other_rank(flags):
    printed = train(2, flags, faults={0: (LOAD_DATA, 1, signal.SIGKILL)}, codes=[-signal.SIGKILL, 1])
    assert "another rank has died" in printed[1]
    faults = {0: (LOAD_DATA, 1, 1000.0), 1: ("team.Team.in_turn", 2, signal.SIGKILL)}
    assert "another rank has died" in train(2, flags, faults=faults, codes=[1, -signal.SIGKILL])[0]


def test_ranks_that_differ_are_refused_before_any_step(flags, tmp_path):
    other_data = write_rows(tmp_path / "other.jsonl", [{"prompt": "a", "completion": "b"}] * 12)
    other_weights = make_model(tmp_path / "other", seed=1, tie_word_embeddings=True)
    for differ, cause in (
        (
            {"lr": 0.02, "seed": 1},
            "--seed is 0 on rank 0 and 1 on rank 1; --lr is 0.01 on rank 0 and 0.02 on",
        ),
        ({"model": other_weights}, "disagree on --model: the digest of the weights"),
        ({"out": tmp_path / "elsewhere"}, "elsewhere is not the folder that rank 0 writes to"),
        ({"data": other_data}, "the digest of --data"),
        ({"data": tmp_path / "missing.jsonl"}, "rank 1: "),
    ):
        first, second = train(2, flags, differ=differ, codes=[1, 1])
        assert cause in first.splitlines()[-1] and not second
    assert not (tmp_path / "elsewhere").exists() and not (flags["out"] / "metrics.jsonl").exists()
    moved = {
        name: shutil.copytree(flags["model"].parent, tmp_path / name) / flags[name].name
        for name in ("model", "data")
    }
    train(2, flags | {"steps": 1}, differ=moved | {"cache_dir": tmp_path / "own"})


def test_a_run_that_does_not_fit_is_advised_once_with_a_torchrun_command(flags):
    first, second = train(2, flags | {"device_memory": "600KiB"}, codes=[1, 1])
    assert "  torchrun --nproc-per-node 2 -m tidemill train --model" in first and not second


def noting_tokens(stack):
    """Each rank leaves what it planned for before and after reading the data, and what step 1 takes."""
    real = Run._train

    def noted(run, engine, inputs, *others):
        taken = sum(each["input_ids"].numel() for each in inputs.step(1).micro_batches)
        figures = [run._job.planner.step_tokens, inputs.most_step_tokens, taken]
        (run._job.folder.path / f"tokens{os.environ['RANK']}").write_text(json.dumps(figures))
        return real(run, engine, inputs, *others)

    stack.enter_context(pytest.MonkeyPatch.context()).setattr(Run, "_train", noted)


def test_memory_is_planned_for_the_rank_that_gets_most_whole_micro_batches(flags, tmp_path):
    """Three micro-batches of four examples do not divide between two ranks."""
    experts = make_model(tmp_path / "experts", MixtralConfig, num_local_experts=3, output_router_logits=True)
    flags |= {"model": experts, "batch_size": 12, "micro_batch_size": 4, "eval_fraction": 0, "steps": 1}
    flags |= {"data": write_rows(tmp_path / "long.jsonl", [{"text": "the tide turns " * 200}]), "seq_len": 16}
    del flags["eval_every"]
    train(2, flags, prepare=noting_tokens)
    first, second = (json.loads((flags["out"] / f"tokens{rank}").read_text()) for rank in (0, 1))
    assert first == [8 * 16] * 3 and second[2] <= 4 * 16
