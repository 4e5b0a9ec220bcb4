"""An Engine's checkpoint, whose tensors were saved from the core's own memory."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tidemill
from convert.states import assert_identical


def test_an_engines_state_leaves_and_returns(convert):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(LlamaConfig(num_attention_heads=2, **sizes)).save_pretrained("model")
    tokens = [dict.fromkeys(("input_ids", "labels"), torch.arange(16).view(2, 8))]
    engine = tidemill.Engine.from_pretrained("model", device="cpu", dtype=torch.float32)
    engine.step(tokens)
    with tidemill.Checkpointer("run") as checkpointer:
        checkpointer.save(1, {"engine": engine})
    losses = [engine.step(tokens).loss for _ in range(2)]
    for name in ("a.pt", "a.dcp"):
        assert not convert("run", name) and not convert(name, f"{name}-run", "--as-step", 1)
        assert tidemill.Checkpointer(f"{name}-run").restore({"engine": engine}) == 1
        assert [engine.step(tokens).loss for _ in range(2)] == losses
    assert_identical(torch.load("a.pt", weights_only=True), tidemill.load("run"))
