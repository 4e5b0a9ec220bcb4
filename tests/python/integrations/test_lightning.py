import dataclasses
import enum
import os
import pickle
import signal
import sys
import threading
from argparse import Namespace
from collections import defaultdict, deque
from datetime import timedelta
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from omegaconf import OmegaConf

import tidemill
from integration_support import Disk, assert_same, run_example
from tidemill._storage import fsspec_backend
from tidemill.integrations import lightning as plugin_module
from tidemill.integrations.lightning import TidemillCheckpointIO, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*(LeafSpec|exists and is not empty|no last checkpoint)",
)

DATA = torch.utils.data.DataLoader(torch.randn(8, 64, generator=torch.Generator().manual_seed(0)), 4)
SCORES = [5.0, 3.0, 4.0, 1.0, 6.0, 2.0]


class Model(lightning.LightningModule):
    def __init__(self, width=48, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(64, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 64)
        )

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return (self.layers(batch) - batch).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])]


def make_trainer(*callbacks, plugin=True, max_epochs=6, accelerator="cpu"):
    return lightning.Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=max_epochs,
        callbacks=list(callbacks),
        plugins=[TidemillCheckpointIO()] if plugin else [],
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )


def top(folder, k=2, **options):
    return ModelCheckpoint(folder, **{"monitor": "score", "save_top_k": k, "filename": "{epoch}", **options})


def outcome(trainer):
    return trainer.model.state_dict(), trainer.optimizers[0].state_dict()


@pytest.fixture
def disk(monkeypatch):
    """Sends the plugin's files through a local fsspec file system that can be held back."""
    disk, create = Disk(), fsspec_backend.FsspecBackend.create
    held = lambda *arguments: (disk.pass_through(), create(*arguments))[1]  # noqa: E731
    monkeypatch.setattr(fsspec_backend.FsspecBackend, "create", held)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda _: (fsspec.filesystem("file"), ""))
    store = plugin_module.locate("disk://root").storage
    through = lambda _, path, __: plugin_module.Location(store, str(path), local=True)  # noqa: E731
    monkeypatch.setattr(TidemillCheckpointIO, "_locate", through)
    return disk


def at_epoch_start(actions):
    return LambdaCallback(on_train_epoch_start=lambda trainer, _: actions.get(trainer.current_epoch, int)())


@pytest.mark.parametrize(
    ("callback", "lazy"),
    [
        (lambda: StochasticWeightAveraging(1e-2, swa_epoch_start=2), False),
        (WeightAveraging, False),
        (
            lambda: LambdaCallback(on_train_end=lambda _, model: model.layers[0].weight.data[1, 1].add_(1)),
            True,
        ),
    ],
    ids=["stochastic", "plain", "a write at the end"],
)
@pytest.mark.filterwarnings("ignore:.*(SWA|Swapping|lr_scheduler)")
def test_callbacks_that_replace_the_weights_cost_no_checkpoint(tmp_path, disk, callback, lazy):
    hold, last = disk.held(), []

    def release(trainer, _):
        last.append(trainer.strategy.checkpoint_io._last)
        hold.__exit__(None, None, None)

    def hold_the_last_save():
        trainer.strategy.checkpoint_io.wait()
        hold.__enter__()

    plain = make_trainer(callback(), top(tmp_path / "theirs", k=-1), plugin=False, max_epochs=3)
    plain.fit(Model(), DATA)
    extra = (
        at_epoch_start({plain.current_epoch - 1: hold_the_last_save}),
        LambdaCallback(on_train_end=release),
    )
    trainer = make_trainer(callback(), *extra, top(tmp_path / "ours", k=-1), max_epochs=3)
    trainer.fit(Model(), DATA)
    assert last[0].stats.lazy == lazy
    for theirs in (tmp_path / "theirs").iterdir():
        ours = tidemill.load(tmp_path / "ours" / theirs.name)
        assert_same(ours["state_dict"], torch.load(theirs, weights_only=False)["state_dict"])


def test_slurms_signal_in_mid_step_saves_nothing_and_lets_the_job_be_queued_again(tmp_path):
    class Signalled(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
            return optimizer

    trainer = make_trainer(max_epochs=1)
    before = signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt"))
    try:
        with pytest.warns(UserWarning, match="will resume from an earlier checkpoint"):
            trainer.fit(Signalled(), DATA)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert os.listdir(tmp_path) == []


def test_the_files_and_their_contents_are_lightnings_own(tmp_path):
    for name, plugin in (("ours", True), ("theirs", False)):
        make_trainer(top(tmp_path / name, save_last=True), plugin=plugin).fit(Model(), DATA)
    names = sorted(os.listdir(tmp_path / "ours"))
    assert names == sorted(os.listdir(tmp_path / "theirs")) == ["epoch=3.ckpt", "epoch=5.ckpt", "last.ckpt"]
    for name in names:
        ours, theirs = (
            TidemillCheckpointIO().load_checkpoint(tmp_path / "ours" / name),
            torch.load(tmp_path / "theirs" / name),
        )
        assert ours.pop("callbacks").keys() == theirs.pop("callbacks").keys()  # These hold the folder's path.
        assert_same(ours, theirs)
        assert (tmp_path / "ours" / name).stat().st_size < (tmp_path / "theirs" / name).stat().st_size


@pytest.mark.gpu
def test_resuming_on_a_gpu_is_bit_identical(tmp_path):
    whole = make_trainer(top(tmp_path / "whole", k=-1), accelerator="cuda")
    whole.fit(Model(), DATA)
    resumed = make_trainer(accelerator="cuda")
    resumed.fit(Model(), DATA, ckpt_path=tmp_path / "whole/epoch=2.ckpt")
    assert_same(outcome(resumed), outcome(whole))


@pytest.mark.parametrize(("began_with_plugin", "save_last"), [(True, True), (True, "link"), (False, True)])
def test_resuming_is_bit_identical_and_restores_the_callbacks(tmp_path, began_with_plugin, save_last):
    def callbacks(folder):
        return top(folder, save_last=save_last), EarlyStopping(
            "score", patience=9, check_on_train_epoch_end=True
        )

    whole = make_trainer(*callbacks(tmp_path / "whole"), plugin=False)
    whole.fit(Model(), DATA)
    make_trainer(*callbacks(tmp_path / "run"), plugin=began_with_plugin, max_epochs=4).fit(Model(), DATA)
    keeper, stopper = callbacks(tmp_path / "run")
    resumed = make_trainer(keeper, stopper)
    resumed.fit(Model(), DATA, ckpt_path="last")
    assert_same(outcome(resumed), outcome(whole))
    assert (stopper.wait_count, stopper.best_score) == (2, 1.0)
    assert keeper.best_model_path.endswith("epoch=3.ckpt")
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3.ckpt", "epoch=5.ckpt", "last.ckpt"]
    resumed.test(dataloaders=DATA, ckpt_path="best", verbose=False)
    assert_same(resumed.model.state_dict(), load_from_checkpoint(Model, keeper.best_model_path).state_dict())


def test_training_goes_on_and_the_old_best_stays_until_the_new_one_is_durable(tmp_path, disk):
    seen = []
    actions = {
        1: lambda: (trainer.strategy.checkpoint_io.wait(), disk.flowing.clear()),
        3: lambda: (seen.append(os.listdir(tmp_path)), disk.flowing.set()),
        4: lambda: trainer.strategy.checkpoint_io.wait(),
    }
    trainer = make_trainer(top(tmp_path, k=1), at_epoch_start(actions))
    trainer.fit(Model(), DATA)
    assert seen == [["epoch=0.ckpt"]]
    assert os.listdir(tmp_path) == ["epoch=3.ckpt"]


def test_weights_are_read_after_the_call_returns_and_a_discarded_save_removes_nothing(tmp_path, disk):
    model = Model()
    actions = {
        1: lambda: (trainer.strategy.checkpoint_io.wait(), disk.flowing.clear()),
        2: lambda: (model.layers[0].weight.data.add_(1), disk.flowing.set()),
    }
    trainer = make_trainer(top(tmp_path, k=1), at_epoch_start(actions), max_epochs=3)
    with (
        pytest.warns(UserWarning),
        pytest.raises(tidemill.Error, match=r"epoch=1.ckpt was not saved.*0\.weight"),
    ):
        trainer.fit(model, DATA)
    assert os.listdir(tmp_path) == ["epoch=0.ckpt"]


def test_a_failed_save_is_raised_and_removes_nothing(tmp_path, disk):
    fill = {1: lambda: (trainer.strategy.checkpoint_io.wait(), setattr(disk, "failing", True))}
    trainer = make_trainer(top(tmp_path, k=1), at_epoch_start(fill), max_epochs=2)
    with pytest.raises(tidemill.Error, match="No space left"):
        trainer.fit(Model(), DATA)
    assert os.listdir(tmp_path) == ["epoch=0.ckpt"]


def test_removals_and_pending_writes_keep_their_order(tmp_path, disk):
    plugin = TidemillCheckpointIO()
    torch.optim.SGD([torch.zeros(1)]).step()
    with disk.held():
        plugin.save_checkpoint({"n": 1}, tmp_path / "a")
        plugin.remove_checkpoint(tmp_path / "a")
        plugin.save_checkpoint({"n": 2}, tmp_path / "b")
        plugin.remove_checkpoint(tmp_path / "b")
    plugin.save_checkpoint({"n": 3}, tmp_path / "b")
    assert plugin.load_checkpoint(tmp_path / "b") == {"n": 3}
    plugin.teardown()
    assert os.listdir(tmp_path) == ["b"]


@pytest.mark.parametrize("save_last", [None, "link"])
def test_a_name_that_is_being_written_is_not_reused_or_linked_to(tmp_path, disk, save_last):
    linked = []
    release = threading.Timer(0.3, disk.flowing.set)
    actions = {
        0: lambda: (disk.flowing.clear(), release.start()),
        1: lambda: linked.append(os.path.exists(tmp_path / "last.ckpt")),
    }
    keeper = top(tmp_path, filename="best", save_last=save_last)
    make_trainer(keeper, at_epoch_start(actions), max_epochs=2).fit(Model(), DATA)
    assert sorted(path.name for path in tmp_path.glob("best*")) == ["best-v1.ckpt", "best.ckpt"]
    assert linked == [save_last == "link"]


def test_a_save_after_fit_is_durable_on_return_and_the_plugin_can_be_pickled(tmp_path, disk):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Model(), DATA)
    disk.flowing.clear()
    threading.Timer(0.1, disk.flowing.set).start()
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert os.listdir(tmp_path) == ["final.ckpt"]
    copy = pickle.loads(pickle.dumps(trainer.strategy.checkpoint_io))
    assert copy.load_checkpoint(tmp_path / "final.ckpt")["global_step"] == 2


def test_on_s3(url):
    plugin = TidemillCheckpointIO()
    for name in ("a", "b"):
        plugin.save_checkpoint({"name": name}, f"{url}/{name}.ckpt")
    plugin.remove_checkpoint(f"{url}/a.ckpt")
    plugin.teardown()
    assert plugin.load_checkpoint(f"{url}/b.ckpt") == {"name": "b"}
    with pytest.raises(tidemill.Error, match="no such object"):
        plugin.load_checkpoint(f"{url}/a.ckpt")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Settings:
    colour: Colour
    sizes: tuple


def saved_with(extra, path):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Model(width=8, extra=extra), DATA)
    trainer.save_checkpoint(path)
    return trainer.model


def test_hyperparameters_come_back_as_they_were(tmp_path):
    extra = {
        "path": Path("data/a"),
        "arguments": Namespace(a=[1, {2}], b=None),
        "settings": Settings(Colour.RED, (1, 2)),
        "classes": (torch.nn.GELU, torch.optim.AdamW),
        "torch": [torch.bfloat16, torch.device("cpu")],
        "others": [timedelta(hours=1), deque([1], 3), defaultdict(list, a=[1]), frozenset("a")],
        "keys": {Colour.RED: 1, (1, 2): 2},
        "like a tag": {"__tidemill__": "path", "value": "text"},
    }
    saved = saved_with(extra, tmp_path / "a.ckpt")
    loaded = load_from_checkpoint(Model, tmp_path / "a.ckpt")
    assert_same(loaded.hparams["extra"], extra)
    assert_same(loaded.state_dict(), saved.state_dict())


def test_a_file_loads_without_its_classes_and_goes_through_load_and_save(tmp_path, monkeypatch):
    extra = {"settings": Settings(Colour.RED, (1, 2)), "path": Path("a")}
    saved_with(extra, tmp_path / "a.ckpt")
    assert b"__tidemill__" not in (tmp_path / "a.ckpt").read_bytes()
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Settings")
        assert TidemillCheckpointIO().load_checkpoint(tmp_path / "a.ckpt")["hyper_parameters"] == {"width": 8}
        with pytest.warns(UserWarning, match="Settings was not found, so a plain dict stands in"):
            assert type(tidemill.load(tmp_path / "a.ckpt")["hyper_parameters"]["extra"]["settings"]) is dict
    tidemill.save(tidemill.load(tmp_path / "a.ckpt"), tmp_path / "b.ckpt")
    assert load_from_checkpoint(Model, tmp_path / "b.ckpt").hparams["extra"] == extra


@pytest.mark.parametrize(
    "value", [enum.Enum("Local", "A").A, defaultdict(lambda: 0)], ids=["class", "factory"]
)
def test_what_would_come_back_as_a_stand_in_is_refused(tmp_path, value):
    with pytest.raises(tidemill.Error, match=r"cannot save mine: .*(top level of a module|built-in type)"):
        TidemillCheckpointIO().save_checkpoint({"mine": value}, tmp_path / "a.ckpt")


def test_omegaconf_hyperparameters_come_back_as_a_config(tmp_path):
    class Configured(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.config = config

    config = OmegaConf.create({"width": 8, "head": {"width": "${width}"}})
    trainer = make_trainer()
    trainer.strategy.connect(Configured(config))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = load_from_checkpoint(Configured, tmp_path / "a.ckpt").config
    assert OmegaConf.to_container(loaded) == OmegaConf.to_container(config)
    assert loaded.head.width == 8


def test_a_removal_that_fails_is_a_warning(tmp_path):
    plugin = TidemillCheckpointIO()
    plugin.save_checkpoint({}, tmp_path / "a")
    (tmp_path / "b").mkdir()
    with pytest.warns(UserWarning, match="an old checkpoint stays: cannot remove"):
        plugin.remove_checkpoint(tmp_path / "b")


def test_a_hyperparameter_that_needs_pickle_is_asked_for_and_never_defaulted(tmp_path):
    with pytest.warns(UserWarning, match="hyperparameter extra is not saved"):
        saved_with(os.getcwd, tmp_path / "a.ckpt")
    with pytest.raises(tidemill.Error, match="does not hold extra; pass each"):
        load_from_checkpoint(Model, tmp_path / "a.ckpt")
    assert load_from_checkpoint(Model, tmp_path / "a.ckpt", extra=1).hparams == {"width": 8, "extra": 1}
    resumed = make_trainer(max_epochs=2)
    resumed.fit(Model(width=8), DATA, ckpt_path=tmp_path / "a.ckpt")
    assert resumed.global_step == 4


def test_a_file_cannot_name_any_class_or_import_a_module(tmp_path):
    for name in (["subprocess", "Popen"], ["this", "s"]):
        tidemill.save({"x": {"__tidemill__": "class", "value": name}}, tmp_path / "a.ckpt")
        with pytest.raises(tidemill.Error, match="refers to the class"):
            TidemillCheckpointIO().load_checkpoint(tmp_path / "a.ckpt")
    assert "this" not in sys.modules


def test_other_state_that_needs_pickle_is_refused_by_name(tmp_path):
    with pytest.raises(tidemill.Error, match="cannot save callbacks/mine"):
        TidemillCheckpointIO().save_checkpoint({"callbacks": {"mine": object()}}, tmp_path / "a.ckpt")


def test_an_object_that_would_come_back_as_a_dict_is_refused(tmp_path):
    with pytest.raises(tidemill.Error, match="save its state_dict"):
        TidemillCheckpointIO().save_checkpoint({"ema": torch.nn.Linear(1, 1)}, tmp_path / "a.ckpt")


def test_the_example_runs(tmp_path, capsys):
    run_example("lightning_plugin.py", tmp_path)
    assert "the best checkpoint has width 32" in capsys.readouterr().out
    assert len(os.listdir(tmp_path)) == 3
