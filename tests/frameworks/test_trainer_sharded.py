"""The Trainer on two ranks, under FSDP2, DeepSpeed and DDP."""

import peft
import pytest
import transformers
from frameworks import trainer_jobs as jobs

import forked
import forked_ranks
import tidemill
from integration_support import assert_same
from tiny_peft import save_base

forked.preload(
    "deepspeed.runtime.zero.muon.muon_optimizer", "trl.trainer.dpo_trainer", "trl.trainer.sft_trainer"
)
forked.preload("tiny_peft", "frameworks.trainer_jobs")


@pytest.mark.parametrize(
    ("sharding", "adapted"),
    [("fsdp", False), ("fsdp", True), ("zero1", False), ("zero2", True), ("zero3", True)],
)
def test_a_killed_run_resumes_as_the_plain_trainers_goes_and_exports(sharding, adapted, tmp_path, command):
    base = save_base(tmp_path / "base") if adapted else None
    forked_ranks.run_until_killed(2, 2, jobs.train, tmp_path / "run", sharding, base)
    last, _ = forked_ranks.run(2, jobs.resume_after_a_kill, tmp_path, sharding, base)

    exporting = command("export", tmp_path / "run", tmp_path / "out", *["--adapter"] * adapted)
    assert exporting.code == 0, exporting.err
    if adapted:
        model = peft.PeftModel.from_pretrained(jobs.adapted(base, seed=2).unload(), tmp_path / "out")
        model.load_adapter(tmp_path / "out/idle", "idle")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(dict(model.state_dict()), last)

    if sharding == "fsdp":
        saved = tidemill.load(tmp_path / "run/checkpoint-4")
        assert any("down_proj" in name for name in saved["model"]) != adapted
        weights, moments = forked_ranks.run(1 if adapted else 3, jobs.reshard, tmp_path, base)[-1]
        assert_same({name: weights[name] for name in saved["model"]}, dict(saved["model"]))
        assert_same(moments, saved["optimizer"]["state"])


def test_sigterm_to_one_rank_saves_on_all_and_fsdp1_is_refused(tmp_path):
    forked_ranks.run(2, jobs.terminate_one_rank, tmp_path, save_base(tmp_path / "base"))


def test_a_callback_that_only_one_rank_has_makes_all_wait(tmp_path):
    assert forked_ranks.run(2, jobs.look_on_one_rank, tmp_path) == [[True, True], []]


def test_a_partitioned_reference_model_is_resumed(tmp_path):
    forked_ranks.run(2, jobs.follow_the_policy, tmp_path, jobs.save_base_for_text(tmp_path / "base"))


def test_parameters_that_an_evaluation_left_gathered_are_not_taken_for_changed(tmp_path):
    forked_ranks.run(2, jobs.save_after_an_evaluation, tmp_path, jobs.save_base_for_text(tmp_path / "base"))
