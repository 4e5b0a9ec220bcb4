"""What version 1 wrote through DCP, Hugging Face's Trainer and Lightning."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import tidemill
from released import version_1 as v1
from released.tolerance import close_to
from tidemill.integrations.dcp import TidemillReader, TidemillWriter
from tidemill.integrations.lightning import TidemillCheckpointIO, load_from_checkpoint

LIGHTNING_FILE = v1.FIXTURES / "lightning.ckpt"


def blank(value):
    if isinstance(value, dict):
        return {key: blank(item) for key, item in value.items()}
    if isinstance(value, list):
        return [blank(item) for item in value]
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else None


def assert_dcp_state(state, **changes):
    wanted = v1.dcp_state() | changes
    for key in ("model", "layers"):
        torch.testing.assert_close(state.pop(key), wanted.pop(key), rtol=0, atol=0)
    assert state == wanted


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
class TestDcp:
    """Two ranks saved step 20, and then step 10."""

    @pytest.mark.parametrize(("step", "epoch"), [(None, 2), (10, 2), (20, 4)])
    def test_one_process_loads_every_value(self, step, epoch, copy_of):
        state = blank(v1.dcp_state())
        dcp.load(state, storage_reader=TidemillReader(copy_of("dcp"), step=step))
        assert_dcp_state(state, epoch=epoch)

    def test_tidemill_load_gives_tensors_and_opaque_bytes(self, copy_of):
        state = tidemill.load(copy_of("dcp"))
        for key in ("groups", "note", "epoch"):
            state[key] = unpickled(state[key])
        assert_dcp_state(state)

    def test_a_new_save_comes_after_the_old_ones(self, copy_of):
        folder = copy_of("dcp")
        dcp.save(v1.dcp_state(), storage_writer=TidemillWriter(folder, step=15, keep=2))
        assert tidemill.Checkpointer(folder).steps() == [10, 15]


def unpickled(value):
    if isinstance(value, dict):
        return {key: unpickled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unpickled(item) for item in value]
    return torch.load(io.BytesIO(value))


def steps_in(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def assert_resumes(folder, step, record, resume=True, **arguments):
    watch = v1.Watch()
    trainer = v1.trainer(folder, watch, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    assert list(watch.digests) == list(range(step, 9))
    assert watch.digests[step] == record["digests"][str(step)]
    assert v1.trainer_losses(trainer) == close_to(record["losses"])


class SkipTheSaveOfStep6(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save &= state.global_step != 6


class TestTrainer:
    """The first run saved steps 2, 4 and 6. The second went back to 2, and saved another step 4."""

    def test_it_resumes_from_the_last_save_and_not_the_highest_step(self, copy_of, expected):
        folder = copy_of("trainer-rolled-back")
        assert steps_in(folder) == [2, 4, 6]
        assert_resumes(folder, 4, expected["trainer"]["second"], first_row=20)

    def test_it_resumes_from_a_named_checkpoint(self, copy_of, expected):
        folder = copy_of("trainer-rolled-back")
        assert_resumes(folder, 6, expected["trainer"]["first"], resume=str(folder / "checkpoint-6"))

    def test_it_passes_over_a_checkpoint_with_a_damage_note(self, copy_of, expected):
        folder = copy_of("trainer-rolled-back")
        (folder / "checkpoint-4/damaged.txt").write_text("a checksum failed\n")
        assert_resumes(folder, 6, expected["trainer"]["first"])

    def test_it_prunes_in_the_order_of_saves(self, copy_of):
        folder = copy_of("trainer-rolled-back")
        trainer = v1.trainer(folder, v1.Watch(), first_row=20, save_total_limit=2)
        trainer.add_callback(SkipTheSaveOfStep6())
        trainer.train(resume_from_checkpoint=True)
        assert steps_in(folder) == [4, 8]

    def test_it_finds_the_checkpoint_that_a_killed_run_left_hidden(self, copy_of, expected):
        folder = copy_of("trainer-killed")
        assert steps_in(folder) == [2]
        (hidden,) = folder.glob(".tidemill/*-step-4")
        assert json.loads((hidden / "tidemill.json").read_text()) == {"sequence": 2}
        assert_resumes(folder, 4, expected["trainer"]["first"])
        assert steps_in(folder) == [2, 4, 6, 8]

    def test_tidemill_load_gives_the_weights(self, copy_of, expected):
        weights = tidemill.load(copy_of("trainer-rolled-back") / "checkpoint-6", only=["model"])["model"]
        assert torch.equal(weights.pop("lm_head.weight"), weights["model.embed_tokens.weight"])
        assert v1.digest(weights) == expected["trainer"]["first"]["digests"]["6"]["model"]

    @pytest.mark.parametrize("flags", [[], ["--key", "model"], ["--rank", 0]])
    def test_export_of_one_checkpoint_gives_a_file(self, flags, copy_of, command, tmp_path):
        source = copy_of("trainer-rolled-back") / "checkpoint-6"
        done = command("export", source, tmp_path / "out", "--json", *flags)
        assert json.loads(done.out)["format"] == "safetensors" and "end the name with /" in done.err
        weights = dict(tidemill.load(source, only=["model"])["model"])
        torch.testing.assert_close(load_file(tmp_path / "out"), weights, rtol=0, atol=0)

    def test_a_script_loads_into_the_model_that_it_gives_or_has_set(self, copy_of):
        folder = copy_of("trainer-rolled-back")
        trainer = v1.trainer(folder, v1.Watch())
        given, later = (copy.deepcopy(trainer.model) for _ in range(2))
        trainer._load_from_checkpoint(path := str(folder / "checkpoint-6"), given)
        trainer._load_from_checkpoint(path)
        trainer.model = later
        trainer._load_from_checkpoint(path)
        for model in (given, later):
            torch.testing.assert_close(model.state_dict(), tidemill.load(path)["model"], rtol=0, atol=0)

    def test_an_empty_key_exports_the_whole_state(self, copy_of, command, tmp_path):
        command("export", copy_of("trainer-rolled-back") / "checkpoint-6", tmp_path / "out", "--key", "")
        assert {"model", "optimizer"} <= {name.partition(".")[0] for name in load_file(tmp_path / "out")}

    def test_an_output_dir_with_a_tide_file_stands_for_that_file(self, copy_of, command, tmp_path):
        folder = copy_of("trainer-rolled-back")
        tidemill.save({"weight": torch.ones(2)}, folder / "mine.tide")
        assert command("export", folder, tmp_path / "out").code == 0
        assert list(load_file(tmp_path / "out")) == ["weight"]


def assert_tagged_values(values):
    assert values == v1.tagged_values()
    # Equal values may differ in their types, a deque's limit or a defaultdict's factory.
    assert repr(values) == repr(v1.tagged_values())
    assert type(values["attributes"]).__name__ == "AttributeDict"


class TestLightning:
    def test_every_tag_comes_back_in_hyperparameters_and_elsewhere(self):
        checkpoint = TidemillCheckpointIO().load_checkpoint(LIGHTNING_FILE)
        assert_tagged_values(checkpoint["extras"])
        assert_tagged_values(checkpoint["hyper_parameters"].pop("settings"))
        # What was marked as unsaved is left out.
        assert checkpoint["hyper_parameters"] == {"lr": 0.05}
        assert checkpoint["datamodule_hyper_parameters"] == {"folder": Path("grain")}
        assert "hparams_type" not in checkpoint

    def test_a_module_is_built_once_the_unsaved_hyperparameter_is_given(self, expected):
        with pytest.raises(tidemill.Error, match="activation"):
            load_from_checkpoint(v1.Mill, LIGHTNING_FILE)
        module = load_from_checkpoint(v1.Mill, LIGHTNING_FILE, activation=torch.tanh)
        assert module.hparams.lr == 0.05
        assert_tagged_values(module.hparams.settings)
        assert v1.digest(module.state_dict()) == expected["lightning"]["digests"]["model"]

    def test_fit_resumes(self, expected):
        # The stored optimizer must override this learning rate.
        module, trainer = v1.Mill(torch.tanh, lr=1.0), v1.lightning_trainer(epochs=5)
        trainer.fit(module, v1.Grain(), ckpt_path=LIGHTNING_FILE)
        assert module.began_with == expected["lightning"]["digests"]
        assert module.losses == close_to(expected["lightning"]["losses"][4:])
        assert trainer.global_step == 10
        assert_tagged_values(module.extras)
