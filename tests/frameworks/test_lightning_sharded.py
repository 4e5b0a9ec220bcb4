import lightning
import pytest
from frameworks import lightning_jobs as jobs
from lightning.pytorch.callbacks import ModelCheckpoint

import forked
import forked_ranks
import tidemill
from integration_support import assert_same
from tidemill._checkpoint import named
from tidemill._storage.location import locate
from tidemill.integrations import _lightning_strategies
from tidemill.integrations.lightning import TidemillCheckpointIO

forked.preload("frameworks.lightning_jobs")


@pytest.mark.parametrize("kind", ["fsdp1 full", "fsdp1 sharded", "fsdp2 full", "fsdp2 sharded"])
def test_two_ranks_resume_bit_for_bit(tmp_path, kind):
    if kind.endswith("sharded"):  # While it replaces last.ckpt.
        forked_ranks.run_until_killed(2, 4, jobs.fit_and_drop, kind, tmp_path / "killed")
        assert tidemill.load(tmp_path / "killed" / "last.ckpt")["epoch"] == 0
    forked_ranks.run(2, jobs.check, kind, tmp_path)
    if kind.endswith("sharded"):
        forked_ranks.run(3 if kind.startswith("fsdp1") else 1, jobs.reshard, kind, tmp_path)
        again, saved = (tidemill.load(tmp_path / name) for name in ("again.ckpt", "ours/last.ckpt"))
        for key in ("state_dict", "optimizer_states"):
            assert_same(again[key], saved[key])


def test_tensor_parallel_ranks_resume_bit_for_bit(tmp_path):
    forked_ranks.run(2, jobs.resume_tensor_parallel, tmp_path)


def test_a_folder_that_a_killed_save_left_is_never_loaded(tmp_path):
    forked_ranks.run_until_killed(1, 2, jobs.fit_and_drop, "fsdp2 sharded", tmp_path)
    with pytest.raises(tidemill.Error, match="its save never finished"):
        TidemillCheckpointIO().load_checkpoint(tmp_path / "last.ckpt")
    callback = ModelCheckpoint(tmp_path, save_last=True)
    with pytest.warns(UserWarning, match=r"passing over .*last\.ckpt"):
        assert callback._find_last_checkpoints(None) == set()


@pytest.mark.parametrize("is_link", [False, True])
def test_last_is_found_after_a_kill_that_follows_making_room_for_a_folder(tmp_path, is_link):
    last, file = tmp_path / "last.ckpt", tmp_path / ("best.ckpt" if is_link else "last.ckpt")
    tidemill.save({"epoch": 1}, file)
    if is_link:
        last.symlink_to(file.name)
    _lightning_strategies._make_room(last)
    assert ModelCheckpoint(tmp_path, save_last=True)._find_last_checkpoints(None) == {str(last)}
    assert named.is_unfinished(locate(last)) and tidemill.load(f"{last}.replaced") == {"epoch": 1}


@pytest.mark.filterwarnings("ignore")
def test_deepspeed_warns_before_training_and_its_old_folders_are_removed(tmp_path):
    plugins = [TidemillCheckpointIO()]
    trainer = lightning.Trainer(accelerator="cpu", strategy="deepspeed", plugins=plugins, logger=False)
    with (
        pytest.warns(UserWarning, match="DeepSpeedStrategy saves around every plugin"),
        pytest.raises(RuntimeError, match="only supported on CUDA"),  # Lightning's own set-up has gone on.
    ):
        trainer.strategy.setup_environment()
    (tmp_path / "old.ckpt" / "checkpoint").mkdir(parents=True)
    trainer.strategy.remove_checkpoint(tmp_path / "old.ckpt")
    assert not list(tmp_path.iterdir())
