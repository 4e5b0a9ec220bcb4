"""The training run that the checkpoint benchmarks save."""

import inspect
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from bench.report import RESULTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def scratch_folder() -> Path:
    """On the checkout's own disk: the temporary folder may be in memory."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    return RESULTS


class Workload:
    """A pretrained model learning Python's source text with fused AdamW, all in fp32.

    On a GPU, where there may be no network, it is a Llama of 0.4 billion parameters with random weights.
    """

    def __init__(self, device: str = "cpu", *, small: bool = False) -> None:
        torch.manual_seed(0)
        self.device = device
        self.model: Any
        if device == "cpu":
            self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
            tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
            self.text = torch.tensor(tokenizer(inspect.getsource(inspect), verbose=False)["input_ids"])
        else:
            sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 5}
            if small:
                sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
                sizes |= {"vocab_size": 256, "num_attention_heads": 2}
            with torch.device(device):
                self.model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(sizes))
            self.text = torch.randint(self.model.config.vocab_size, (1 << 16,), device=device)

    def start(self) -> None:
        """Apart from construction, so that the model can be wrapped first."""
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        for _ in range(2):
            self.backward(1)
            self.update()

    def backward(self, sequences: int) -> None:
        """Of 256 tokens each."""
        for starts in torch.randint(len(self.text) - 256, (sequences,)).split(
            1 if self.device == "cpu" else 16
        ):
            batch = torch.stack([self.text[start : start + 256] for start in starts.tolist()])
            self.model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        self.settle()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        self.settle()

    def raw_copy_seconds(self) -> float:
        """The least time in which the weights and moments go from the GPU to pinned memory."""
        tensors = [each.detach() for each in self.model.parameters()]
        tensors += [value for state in self.optimizer.state.values() for value in state.values()]
        pinned = torch.empty(max(each.nbytes for each in tensors), dtype=torch.uint8, pin_memory=True)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            for each in tensors:
                pinned[: each.nbytes].copy_(each.reshape(-1).view(torch.uint8), non_blocking=True)
            self.settle()
            times.append(time.perf_counter() - start)
        return min(times)

    def settle(self) -> None:
        if self.device != "cpu":
            torch.cuda.current_stream().synchronize()
