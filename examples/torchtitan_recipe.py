"""A torchtitan recipe that saves with tidemill. Run it again, and it resumes. torchtitan needs GPUs.

PYTHONPATH=examples torchrun --nproc-per-node 2 -m torchtitan.train --module torchtitan_recipe --config llama
"""

import json
from dataclasses import dataclass
from pathlib import Path

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader, SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.trainer import Trainer

from tidemill.integrations.torchtitan import TidemillCheckpointManager


class Bytes(BaseTokenizer):
    """So that there is nothing to download."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        super().__init__()
        self.eos_id = 0

    def encode(self, text: str, **_: object) -> list[int]:
        return [*text.encode(), 0]

    def decode(self, tokens: list[int], **_: object) -> str:
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256


def llama(parallelism: ParallelismConfig | None = None, length: int = 256) -> Trainer.Config:
    parallelism = parallelism or ParallelismConfig()
    model = build_model_config("debugmodel", parallelism=parallelism, seq_len=length)
    rows = IndexedJsonlSource.Config(patterns=(str(Path(__file__).with_name("wrenmouth.jsonl")),))
    text = SingleDatasetConfig(source=rows, processor=TextProcessor.Config(text_fn=json.dumps))
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        tokenizer=Bytes.Config(),
        hf_assets_path=".",
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=text)),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=8e-4)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
        ),
        training=TrainingConfig(
            steps=6,
            max_context_length=length,
            num_tokens_per_microbatch_per_dp_rank=length,
            disable_cuda_graphs=True,
        ),
        # The only line that differs from a recipe with torchtitan's own CheckpointManager.
        checkpointer=TidemillCheckpointManager.Config(
            interval=2, keep_latest_k=2, last_save_model_only=False
        ),
    )
