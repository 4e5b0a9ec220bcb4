"""Snapshots of float32 training state some steps apart, made here and kept under build/bench/.

Names are `STEP/weight/…`, `STEP/exp_avg/…` and `STEP/exp_avg_sq/…`. Each takes a few minutes of one core.
"""

from pydoc_data.topics import topics
from typing import Any

import torch

from bench.codec.states import State, cached

PRETRAINED = "distilbert/distilgpt2"
FIRST = 300
GAPS = (1, 10, 100)
TEXT = "\n".join(topics.values())


def _train(model: Any, tokens: torch.Tensor, shape: tuple[int, int], lr: float, kept: str) -> State:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=lr, fused=True)
    rows = tokens[: len(tokens) // shape[1] * shape[1]].view(-1, shape[1])
    batches = rows[torch.randperm(len(rows))].split(shape[0])
    state = {}
    for step in range(1, FIRST + max(GAPS) + 1):
        batch = batches[step % len(batches)]
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in trained.items():
            if step - FIRST in (0, *GAPS) and kept in name:
                state[f"{step}/weight/{name}"] = weight.detach().clone()
                for moment in ("exp_avg", "exp_avg_sq"):
                    state[f"{step}/{moment}/{name}"] = optimizer.state[weight][moment].clone()
    return state


def fine_tune() -> State:
    """The last two layers of a pretrained model are trained at 2e-5, and the first of them is kept."""

    def make() -> State:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        model: Any = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        model.train().requires_grad_(False)
        model.transformer.h[-2:].requires_grad_()
        tokens = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(TEXT, verbose=False)["input_ids"])
        return _train(model, tokens, (2, 32), lr=2e-5, kept=".h.4.")

    return cached("differences-fine-tune", make)


def pretraining() -> State:
    """A GPT-2 of two layers learns the same text byte by byte, from random weights, at 6e-4."""

    def make() -> State:
        from transformers import AutoModelForCausalLM, GPT2Config

        torch.manual_seed(0)
        sizes: dict[str, Any] = {"vocab_size": 256, "n_positions": 64, "n_embd": 384, "n_layer": 2}
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = AutoModelForCausalLM.from_config(config).train()
        return _train(model, torch.tensor(list(TEXT.encode())), (4, 64), lr=6e-4, kept="")

    return cached("differences-pretraining", make)


def snapshot(history: State, step: int) -> State:
    return {key.partition("/")[2]: tensor for key, tensor in history.items() if key.startswith(f"{step}/")}
