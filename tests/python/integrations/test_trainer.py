import copy
import os
import shutil
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import tidemill
from integration_support import assert_same, flip_a_bit, run_example, slow_checkpoints
from tidemill.integrations._trainer_folder import TrainerFolder
from tidemill.integrations.transformers import TidemillTrainerMixin
from tiny_trainer import BEST, AtStep, outcome, scripted_scores, tiny_model, tiny_trainer


def steps_in(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The folder and the outcome of transformers' own Trainer."""
    folder = tmp_path_factory.mktemp("plain")
    trainer = tiny_trainer(folder, kind=transformers.Trainer)
    trainer.train()
    return folder, outcome(trainer)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, plain):
    folder = tmp_path_factory.mktemp("finished")
    trainer = tiny_trainer(folder)
    trainer.train()
    assert_same(outcome(trainer), plain[1])
    return folder


@pytest.fixture
def stopped(finished, tmp_path):
    """A run that got as far as step 6."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoint-8"))
    return tmp_path


def test_a_checkpoint_is_compressed_and_holds_no_pickle(finished, plain):
    ours, theirs = finished / "checkpoint-8", plain[0] / "checkpoint-8"
    assert {path.suffix for path in ours.iterdir()} == {".json", ".tide"}
    assert transformers.AutoConfig.from_pretrained(ours).hidden_size == 32
    assert_same(tidemill.load(ours, only=["model"])["model"], plain[1][0])
    raw = sum((theirs / name).stat().st_size for name in ("model.safetensors", "optimizer.pt"))
    assert (ours / "rank-0.tide").stat().st_size < raw


@pytest.mark.parametrize("step", [2, 6])  # In an epoch, and at its end.
def test_resuming_is_bit_identical(finished, plain, tmp_path, step):
    trainer = tiny_trainer(tmp_path, seed=1)
    trainer.train(resume_from_checkpoint=finished / f"checkpoint-{step}")
    assert_same(outcome(trainer), plain[1])


def test_a_resume_says_what_it_could_not_restore(tmp_path):
    def scheduled(**settings):
        trainer = tiny_trainer(tmp_path, max_steps=3)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
        trainer.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(trainer.optimizer)
        trainer.lr_scheduler.settings = Namespace(**settings)
        return trainer

    scheduled(old=1).train()
    with pytest.warns(UserWarning, match="scheduler/settings/new: it is not in the checkpoint"):
        scheduled(old=1, new=2).train(resume_from_checkpoint=tmp_path / "checkpoint-2")


@pytest.mark.gpu
def test_resuming_on_a_gpu_is_bit_identical(tmp_path):
    whole = tiny_trainer(tmp_path / "whole", use_cpu=False)
    whole.train()
    resumed = tiny_trainer(tmp_path / "resumed", seed=1, use_cpu=False)
    resumed.train(resume_from_checkpoint=tmp_path / "whole/checkpoint-2")
    assert resumed.model.device.type == "cuda"
    assert_same(outcome(resumed), outcome(whole))


def test_the_mixin_carries_on_from_the_plain_trainer(plain, tmp_path):
    class Mixed(TidemillTrainerMixin, transformers.Seq2SeqTrainer):
        def __init__(self, args, **rest):
            args.generation_config = None
            super().__init__(args=args, **rest)

    shutil.copytree(plain[0] / "checkpoint-4", tmp_path / "checkpoint-4")
    trainer = tiny_trainer(tmp_path, kind=Mixed, seed=1, save_total_limit=2)
    trainer.train(resume_from_checkpoint=True)
    assert_same(outcome(trainer), plain[1])
    assert steps_in(tmp_path) == [6, 8]


def test_training_goes_on_and_nothing_shows_or_is_pruned_until_a_save_is_durable(tmp_path, plain):
    seen = []
    with slow_checkpoints() as disk:
        actions = {
            4: lambda: (trainer.wait_for_checkpoints(), disk.flowing.clear()),
            5: lambda: (seen.append((steps_in(tmp_path), get_last_checkpoint(tmp_path))), disk.flowing.set()),
            6: lambda: (
                trainer.wait_for_checkpoints(),
                seen.append(tidemill.load(tmp_path / "checkpoint-4")),
            ),
        }
        trainer = tiny_trainer(tmp_path, save_total_limit=1, given={"callbacks": [AtStep(actions)]})
        trainer.train()
    assert seen[0] == ([2], str(tmp_path / "checkpoint-2"))
    expected = torch.load(plain[0] / "checkpoint-4/optimizer.pt")
    assert_same(seen[1]["optimizer"]["state"], expected["state"])
    assert steps_in(tmp_path) == [8]
    assert os.listdir(tmp_path / ".tidemill") == [".lock"]


def test_weights_and_moments_are_read_after_the_save_call_returns(tmp_path):
    """A write that goes around the fence can only be noticed if they are."""

    class Meddling(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 4:
                model.lm_head.weight.data.add_(1)

    with slow_checkpoints() as disk:
        actions = {4: lambda: (trainer.wait_for_checkpoints(), disk.flowing.clear()), 5: disk.flowing.set}
        given = {"callbacks": [AtStep(actions), Meddling()], "compute_metrics": scripted_scores([1, 9, 0, 0])}
        trainer = tiny_trainer(tmp_path, given=given, save_total_limit=1, **BEST)
        with pytest.warns(UserWarning) as caught:
            trainer.train()
    messages = " ".join(str(each.message) for each in caught)
    assert "step 4 was not saved" in messages and "the best checkpoint" in messages
    assert steps_in(tmp_path) == [2]
    assert_same(trainer.model.state_dict(), tidemill.load(tmp_path / "checkpoint-2")["model"])


def test_a_failed_save_stops_training_and_prunes_nothing(tmp_path):
    with slow_checkpoints() as disk:
        fill = AtStep({4: lambda: (trainer.wait_for_checkpoints(), setattr(disk, "failing", True))})
        trainer = tiny_trainer(tmp_path, save_total_limit=1, given={"callbacks": [fill]})
        with pytest.raises(tidemill.Error, match=r"was not saved: .*No space left"):
            trainer.train()
    assert steps_in(tmp_path) == [2]


def test_unfinished_and_damaged_folders_are_passed_over(stopped, plain):
    shutil.copytree(plain[0] / "checkpoint-8", stopped / "checkpoint-100")
    (stopped / "checkpoint-100/trainer_state.json").unlink()
    flip_a_bit(stopped / "checkpoint-6/rank-0.tide", 60_000)
    flip_a_bit(stopped / "checkpoint-4/trainer_state.json")
    trainer = tiny_trainer(stopped, seed=1)
    with pytest.warns(UserWarning, match="passing over the damaged checkpoint .*checkpoint-[46]"):
        trainer.train(resume_from_checkpoint=True)
    assert_same(outcome(trainer), plain[1])
    assert not list(stopped.glob("*/damaged.txt"))


def test_after_a_rollback_the_newest_is_the_last_saved(stopped):
    tiny_trainer(stopped, max_steps=3, save_total_limit=2).train(str(stopped / "checkpoint-2"))
    assert steps_in(stopped) == [3, 6]
    began = []
    probe = AtStep({step: lambda step=step: began.append(step) for step in range(9)})
    tiny_trainer(stopped, given={"callbacks": [probe]}).train(resume_from_checkpoint=True)
    assert began[0] == 4


def test_a_run_killed_while_it_moved_a_checkpoint_is_put_right(stopped):
    (stopped / "checkpoint-6").rename(stopped / ".tidemill/000001-step-6")
    (stopped / ".tidemill/000002-step-8.partial").mkdir()
    TrainerFolder(str(stopped), None, {}).close()
    assert steps_in(stopped) == [2, 4, 6]
    assert os.listdir(stopped / ".tidemill") == [".lock"]


def test_a_commit_that_version_1_had_not_described_yet_is_resumed_from(stopped, plain):
    left = (stopped / "checkpoint-6").rename(stopped / ".tidemill/000001-step-6")
    (left / "tidemill.json").unlink()
    (left / "trainer_state.json").write_text('{"cut": ')
    began = []
    probe = AtStep({step: lambda step=step: began.append(step) for step in range(9)})
    trainer = tiny_trainer(stopped, seed=1, given={"callbacks": [probe]})
    trainer.train(resume_from_checkpoint=True)
    assert began == [7, 8]
    assert_same(outcome(trainer), plain[1])


def test_damage_is_noted_before_training_goes_on_and_is_not_pruned(stopped):
    flip_a_bit(stopped / "checkpoint-6/rank-0.tide", 60_000)
    noted = []
    probe = AtStep({5: lambda: noted.extend(stopped.glob("*/damaged.txt"))})
    with pytest.warns(UserWarning, match="passing over"):
        tiny_trainer(stopped, max_steps=5, save_total_limit=1, given={"callbacks": [probe]}).train(True)
    assert noted == [stopped / "checkpoint-6/damaged.txt"]
    assert steps_in(stopped) == [5, 6]


def test_the_output_folder_is_where_the_system_finds_it(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    tiny_trainer(tmp_path / "link/../out", max_steps=2).train()
    assert steps_in(tmp_path / "real/out") == [2]


def test_a_missing_optimizer_is_an_error(plain, tmp_path):
    shutil.copytree(plain[0] / "checkpoint-4", tmp_path / "checkpoint-4")
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    with pytest.raises(tidemill.Error, match=r"no optimizer\.pt, so the optimizer would start afresh"):
        tiny_trainer(tmp_path).train(resume_from_checkpoint=True)
    tiny_trainer(tmp_path, max_steps=2, save_only_model=True).train()
    with pytest.raises(tidemill.Error, match="save_only_model"):
        tiny_trainer(tmp_path).train(str(tmp_path / "checkpoint-2"))
    with pytest.raises(tidemill.Error, match="holds no finished checkpoint"):
        tiny_trainer(tmp_path / "new").train(resume_from_checkpoint=True)


@pytest.mark.parametrize(("limit", "left"), [(None, [2, 4, 6, 8]), (2, [4, 8]), (1, [4])])
def test_the_best_model_is_kept_and_loaded(tmp_path, limit, left):
    best = []
    remember = AtStep({4: lambda: best.append(copy.deepcopy(trainer.model.state_dict()))})
    given = {"callbacks": [remember], "compute_metrics": scripted_scores([1, 9, 3, 2])}
    trainer = tiny_trainer(tmp_path, save_total_limit=limit, given=given, **BEST)
    trainer.train()
    assert steps_in(tmp_path) == left
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
    assert_same(trainer.model.state_dict(), best[0])


def test_the_best_model_and_the_callbacks_state_outlast_a_resume(tmp_path):
    def run(scores, resume, **arguments):
        given = {
            "callbacks": [transformers.EarlyStoppingCallback(early_stopping_patience=2)],
            "compute_metrics": scripted_scores(scores),
        }
        trainer = tiny_trainer(
            tmp_path, given=given, restore_callback_states_from_checkpoint=True, **BEST, **arguments
        )
        trainer.train(resume)
        return trainer

    run([9, 1, 1], None)
    trainer = run([1, 1], str(tmp_path / "checkpoint-4"), seed=1)
    assert trainer.state.global_step == 6
    assert_same(trainer.model.state_dict(), tidemill.load(tmp_path / "checkpoint-2")["model"])


def test_a_callback_with_on_save_finds_the_folder(tmp_path):
    class Adding(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "mine.txt").write_text("mine")

    tiny_trainer(tmp_path, max_steps=4, given={"callbacks": [Adding()]}).train()
    assert len(list(tmp_path.glob("checkpoint-*/mine.txt"))) == 2


def test_a_second_run_in_the_same_folder_is_refused(tmp_path):
    first = TrainerFolder(str(tmp_path), None, {})
    with pytest.raises(tidemill.Error, match="another writer"):
        tiny_trainer(tmp_path).train()
    first.close()


def test_set_ups_that_are_not_supported_are_refused(tmp_path, monkeypatch):
    with pytest.raises(tidemill.Error, match="does not support save_on_each_node"):
        tiny_trainer(tmp_path, save_on_each_node=True)
    with pytest.raises(tidemill.Error, match="checkpoint_options has no 'keep'"):
        tiny_trainer(tmp_path, given={"checkpoint_options": {"keep": 2}})
    with pytest.raises(tidemill.Error, match="hyperparameter_search"):
        tiny_trainer(tmp_path).train(trial={"learning_rate": 1})
    monkeypatch.setattr(type(tiny_model()), "hf_quantizer", mock.Mock(is_trainable=True), raising=False)
    with pytest.raises(tidemill.Error, match="a quantised model without a PEFT adapter"):
        tiny_trainer(tmp_path)


def test_a_subclass_whose_saving_is_hidden_gets_a_warning(tmp_path):
    class Own(transformers.Trainer):
        def _save_checkpoint(self, model, trial): ...

    with pytest.warns(UserWarning, match="Own._save_checkpoint will not run"):
        tiny_trainer(tmp_path, kind=type("Mixed", (TidemillTrainerMixin, Own), {}))


def test_the_example_runs_and_resumes(tmp_path):
    run_example("huggingface_trainer.py", tmp_path)
    first = (tmp_path / "model/model.safetensors").read_bytes()
    assert steps_in(tmp_path) == [8, 12]
    shutil.rmtree(tmp_path / "checkpoint-12")
    run_example("huggingface_trainer.py", tmp_path)
    assert (tmp_path / "model/model.safetensors").read_bytes() == first
