"""What `tidemill train --objective` minimises."""

from typing import Any

from transformers import PreTrainedConfig

from tidemill._finetune.objectives.distill import Distill
from tidemill._finetune.objectives.dpo import DPO
from tidemill._finetune.objectives.objective import Objective
from tidemill._finetune.options import Options

_KINDS: dict[str, type[Objective]] = {"sft": Objective, "dpo": DPO, "distill": Distill}


def choose(options: Options, config: PreTrainedConfig, tokenizer: Any) -> Objective:
    return _KINDS[options.objective](options, config, tokenizer)
