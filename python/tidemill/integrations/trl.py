"""TRL's trainers with lazy, compressed checkpoints. See docs/trainer.md."""

from typing import Any

from tidemill._core import Error
from tidemill.integrations.transformers import TidemillTrainerMixin

try:
    import trl
except ModuleNotFoundError as error:
    raise Error("these trainers need TRL: pip install 'tidemill[trl]'") from error

__all__ = ["TidemillDPOTrainer", "TidemillSFTTrainer"]

_SFTTrainer: Any = trl.SFTTrainer
_DPOTrainer: Any = trl.DPOTrainer


class TidemillSFTTrainer(TidemillTrainerMixin, _SFTTrainer):
    """A drop-in replacement for `trl.SFTTrainer`, whose `args` and `kwargs` it takes.

    `checkpoint_options` and the errors are those of `TidemillTrainer`.

    Example:
        TidemillSFTTrainer(model, args=args, train_dataset=data, peft_config=LoraConfig()).train()
    """


class TidemillDPOTrainer(TidemillTrainerMixin, _DPOTrainer):
    """A drop-in replacement for `trl.DPOTrainer`, whose `args` and `kwargs` it takes.

    `checkpoint_options` and the errors are those of `TidemillTrainer`. The reference model is stored only if
    `sync_ref_model` changes it.

    Example:
        TidemillDPOTrainer(model, args=args, train_dataset=pairs).train(resume_from_checkpoint=True)
    """
