"""Hugging Face's Trainer with lazy, compressed checkpoints. Stop it at any time: the next run resumes.

python examples/huggingface_trainer.py runs/trainer
"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from tidemill.integrations.transformers import TidemillTrainer

folder = sys.argv[1]
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (64, 16))]

trainer = TidemillTrainer(  # The only change from transformers.Trainer.
    model=LlamaForCausalLM(config),
    args=TrainingArguments(folder, max_steps=12, save_steps=4, save_total_limit=2, report_to="none"),
    train_dataset=rows,
)
trainer.train(resume_from_checkpoint=os.path.isdir(folder) and get_last_checkpoint(folder) is not None)
trainer.save_model(os.path.join(folder, "model"))  # An ordinary Hugging Face folder.
