"""Lightning's checkpoints, to the plugin and from it."""

import lightning
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import tidemill
from convert.states import Model, bits
from tidemill.integrations.lightning import TidemillCheckpointIO, load_from_checkpoint


class Module(lightning.LightningModule):
    def __init__(self, seed, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.model = Model(seed)

    def training_step(self, tokens):
        return torch.nn.functional.cross_entropy(self.model(tokens), tokens.roll(1))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(epochs, *, resume=None, save=None, plugin=False):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[TidemillCheckpointIO()] * plugin,
    )
    trainer.fit(module := Module(1 if resume else 0), DataLoader(range(7), batch_size=4), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return [bits(each) for each in module.parameters()]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_with_and_without_the_plugin(convert):
    fit(1, save="plain.ckpt")
    fit(1, save="ours.ckpt", plugin=True)
    assert not convert("plain.ckpt", "in.ckpt", "--to", "tidemill-file") and not convert(
        "ours.ckpt", "out.ckpt"
    )
    assert fit(2) == fit(2, resume="in.ckpt", plugin=True) == fit(2, resume="out.ckpt")
    assert Module.load_from_checkpoint("out.ckpt").hparams == {"seed": 0, "rate": 0.05}


class Configured(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config, logger=False)
        self.rate = config.rate


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_hydras_hyperparameters(convert):
    config = OmegaConf.create({"rate": "${all.rate}", "all": {"rate": 0.5, "sizes": [1, {"n": None}]}})
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(Configured(config))
    trainer.save_checkpoint("plain.ckpt")
    assert not convert("plain.ckpt", "in.ckpt", "--to", "tidemill-file")
    kept = TidemillCheckpointIO().load_checkpoint("in.ckpt")["hyper_parameters"]
    assert OmegaConf.to_container(kept) == OmegaConf.to_container(config)
    assert load_from_checkpoint(Configured, "in.ckpt").rate == 0.5
    assert "OmegaConf's in hyper_parameters" in convert("plain.ckpt", "out.ckpt")
    assert torch.load("out.ckpt")["hyper_parameters"] == OmegaConf.to_container(config, resolve=True)


def test_a_part_of_a_config_takes_the_values_that_it_refers_to(convert, refusal):
    part = {"a": "${rate}", "b": "${.a}", "c": "${..sizes}", "d": "${oc.env:HOME}", "e": "???", "f": (1, 2)}
    config = OmegaConf.create({"rate": 0.5, "sizes": [1], "part": part}, flags={"struct": True})
    torch.save({"all": [(config.part,)]}, "a.pt")
    assert "interpolations in all/0/d stay as written" in convert("a.pt", "a.tide")
    ((kept,),) = tidemill.load("a.tide")["all"]
    expected = OmegaConf.to_container(config.part) | {"a": 0.5, "b": 0.5, "c": [1]}
    assert OmegaConf.is_struct(kept) and OmegaConf.to_container(kept) == expected
    torch.save(OmegaConf.create({"a": "${b}", "b": "${a}"}), "b.pt")
    assert "contains itself" in refusal("b.pt", "c.pt")
