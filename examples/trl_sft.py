"""Supervised fine-tuning with TRL and LoRA. Stop it at any time: the next run resumes.

python examples/trl_sft.py HuggingFaceTB/SmolLM2-135M runs/sft
tidemill export runs/sft my-model/
"""

import os
import sys

from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig

from tidemill.integrations.trl import TidemillSFTTrainer

model, folder = sys.argv[1:]
trainer = TidemillSFTTrainer(  # The only change from trl.SFTTrainer.
    model,
    args=SFTConfig(folder, max_steps=4, save_steps=2, bf16=False, report_to="none"),
    train_dataset=Dataset.from_list([{"text": f"{n} and {n} make {2 * n}."} for n in range(32)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear"),
)
trainer.train(resume_from_checkpoint=os.path.isdir(folder) and get_last_checkpoint(folder) is not None)
