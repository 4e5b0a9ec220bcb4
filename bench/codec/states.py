"""Training state of pretrained models after a short fine-tuning, made here and kept under build/bench/.

Names are `weight/…` and `grad/…` (bf16), and `exp_avg/…` and `exp_avg_sq/…` (fp32). The whole model runs, so
gradients are real, but only the parameters that are kept are trained: that fits minutes on two cores.
"""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from bench.report import RESULTS

State = dict[str, torch.Tensor]

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STEPS = 20
TOKENS = 256
KEPT_TOKENS = 12288
KEPT_EXPERTS = 8


def _fine_tune(name: str, trained: tuple[str, ...]) -> State:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    # Untied, as in large models, so that the embedding has rows that never get a gradient.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.requires_grad_(False)
    live = {key: p.requires_grad_() for key, p in model.named_parameters() if any(t in key for t in trained)}
    masters = {key: p.detach().float().clone() for key, p in live.items()}
    optimizer = torch.optim.AdamW(masters.values(), lr=2e-5, fused=True)

    text = "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    for part in tokens.chunk(STEPS):
        batch = part[None, :TOKENS]
        model.zero_grad()
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        for key, master in masters.items():
            master.grad = live[key].grad.float()
        optimizer.step()
        for key, master in masters.items():
            live[key].data.copy_(master)

    state = {}
    for key, master in masters.items():
        state[f"weight/{key}"] = master.bfloat16()
        state[f"grad/{key}"] = live[key].grad.bfloat16()
        state |= {f"{moment}/{key}": optimizer.state[master][moment] for moment in ("exp_avg", "exp_avg_sq")}
    return state


def cached(file: str, make: Callable[[], State]) -> State:
    path = RESULTS / f"{file}.safetensors"
    if not path.exists():
        print(f"Training to make {path}", flush=True)
        RESULTS.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        save_file({key: tensor.contiguous() for key, tensor in make().items()}, partial)
        partial.rename(path)
    return {key: tensor.clone() for key, tensor in load_file(path).items()}


def dense() -> State:
    """Two layers, and the first rows of the embedding and of the output head."""

    def make() -> State:
        state = _fine_tune(DENSE, ("layers.10.", "layers.20.", "embed_tokens", "lm_head"))
        return {key: tensor[:KEPT_TOKENS] for key, tensor in state.items()}

    return cached("codec-dense", make)


def mixture() -> State:
    """One layer, with the first experts of each 3-D tensor."""

    def make() -> State:
        state = _fine_tune(MIXTURE, ("layers.20.",))
        return {key: tensor[:KEPT_EXPERTS] if tensor.ndim == 3 else tensor for key, tensor in state.items()}

    return cached("codec-mixture", make)
