"""LoRA with Hugging Face's Trainer. Checkpoints hold only the adapter and its optimizer state.

python examples/huggingface_peft.py runs/lora
tidemill export runs/lora my-adapter/ --adapter
"""

import os
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from tidemill.integrations.transformers import TidemillTrainer

folder = sys.argv[1]
torch.manual_seed(0)  # This base is random, and a resumed run needs the same one.
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
base = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=256, **sizes))
args = TrainingArguments(
    folder,
    max_steps=12,
    save_steps=4,
    enable_jit_checkpoint=True,  # On SIGTERM, save and stop.
    report_to="none",
)
trainer = TidemillTrainer(  # The only change from transformers.Trainer.
    model=get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")),
    args=args,
    train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (64, 16))],
)
trainer.train(resume_from_checkpoint=os.path.isdir(folder) and get_last_checkpoint(folder) is not None)
