"""Lightning with lazy, compressed checkpoints.

python examples/lightning_plugin.py runs/lightning
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tidemill.integrations.lightning import TidemillCheckpointIO, load_from_checkpoint


class Autoencoder(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Linear(width, 64))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


best = ModelCheckpoint(sys.argv[1], monitor="loss", save_top_k=2, save_last=True)
trainer = lightning.Trainer(max_epochs=4, callbacks=[best], logger=False, plugins=[TidemillCheckpointIO()])
trainer.fit(Autoencoder(width=32), torch.utils.data.DataLoader(torch.randn(64, 64), 16), ckpt_path="last")

model = load_from_checkpoint(Autoencoder, best.best_model_path)
print(f"the best checkpoint has width {model.hparams['width']}")
