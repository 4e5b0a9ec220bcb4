"""Models with random weights, batches for them, and plain PyTorch training as the peer."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tidemill import Engine

Batches = Sequence[Mapping[str, torch.Tensor]]


def llama(hidden: int, inner: int, layers: int, vocabulary: int, **more: Any) -> LlamaConfig:
    settings = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return LlamaConfig(**{**settings, "vocab_size": vocabulary, "num_attention_heads": hidden // 64, **more})


def random_batches(count: int, rows: int, length: int, vocabulary: int) -> Batches:
    ids = torch.randint(vocabulary, (count, rows, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": batch, "labels": batch} for batch in ids]


def packed(batches: Batches) -> Batches:
    """The same tokens as examples of half a row, a quarter, and two eighths."""
    length = batches[0]["input_ids"].shape[1]
    positions = torch.cat([torch.arange(length // share) for share in (2, 4, 8, 8)])[None]
    return [{**batch, "position_ids": positions} for batch in batches]


def checkpointed_model(config: LlamaConfig, device: str, dtype: torch.dtype) -> Any:
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


class TorchTrainer:
    """Gradient accumulation over equal micro-batches, clipping at 1, and fused AdamW."""

    def __init__(self, model: Any, device: str, lr: float = 1e-5) -> None:
        self.model = model
        self.device = device
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0, fused=True)

    def step(self, batches: Batches) -> float:
        total = torch.zeros((), device=self.device)
        for batch in batches:
            inputs = {key: value.to(self.device) for key, value in batch.items()}
            loss = self.model(**inputs, use_cache=False).loss / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()


def whole_step(engine: Engine, batches: Batches, **options: Any) -> dict[str, float]:
    """A step with its deferred update, which would otherwise run on the next contestant's time."""
    timings = engine.step(batches, **options).timings
    engine._state.optimizer.wait()
    return timings


def race(contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each one's seconds in each round, after a round to warm up. They take turns, to meet the same noise."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median over rounds, which a machine whose speed drifts disturbs less than a ratio of medians."""
    return median(above / below for above, below in zip(numerators, denominators, strict=True))
