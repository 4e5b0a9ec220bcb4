"""The part of the test that runs under transformers 4: `publish FOLDER`, or `observe FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tiny_tokenizer import tiny_tokenizer

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
TEXT = SIZES | {"vocab_size": 320, "intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
VISION = SIZES | {"intermediate_size": 16, "image_size": 8, "patch_size": 4}
FAMILIES = {
    "llama": TEXT | {"rope_theta": 100000, "tie_word_embeddings": True},
    "gpt2": SIZES | {"vocab_size": 320},
    "mixtral": TEXT | {"rope_theta": 500, "num_local_experts": 4},
    "gemma3": {
        "text_config": TEXT | {"rope_local_base_freq": 50, "rope_theta": 700, "sliding_window_pattern": 2},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
}


def publish(root):
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).bfloat16()
        model.save_pretrained(root / family / "source", max_shard_size="30KB")
        tokenizer = tiny_tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>"], "pad_token": "<s>"})
        tokenizer.add_tokens(
            [f"<new{number}>" for number in range(50 if family in ("llama", "gemma3") else 0)]
        )
        tokenizer.save_pretrained(root / family / "source", save_jinja_files=family != "llama")


def observe(folder):
    """What a user of the folder gets, under whichever version this is."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "the tide turns the mill"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits
    special = {name: getattr(tokenizer, f"{name}_token_id") for name in ("eos", "pad")}
    return {"ids": ids, "special": special, "stops": model.generation_config.eos_token_id, "logits": logits}


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57."), "run `make test-transformers-4`"
    action, root = sys.argv[1], Path(sys.argv[2])
    if action == "publish":
        publish(root)
    else:
        for config in root.rglob("config.json"):
            torch.save(observe(config.parent), config.parent / "observed.pt")
