"""Lightning's checkpoints, to the plugin and from it."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from convert.states import Model, bits
from tidemill.integrations.lightning import TidemillCheckpointIO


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
