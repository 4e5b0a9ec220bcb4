"""The programs that wrote tests/fixtures/over-a-base, which the tests run again to resume from it.

The fixtures depend on every number here. Do not change any of it.
"""

import tidemill
from released import version_1 as v1

FIXTURES = v1.FIXTURES.with_name("over-a-base")
# By the name of the base's folder. Between them they have each scheme of digest, and each kind of target.
ENGINES = {
    "mxfp4": {"lora": {"r": 2, "lora_alpha": 4, "rank_pattern": {"q_proj": 3}}},
    "fp8": {"freeze": ["*.mlp.*", "*embed*", "lm_head.*"]},
    "plain": {
        "lora": {"r": 2, "use_rslora": True, "target_modules": ["c_attn"], "modules_to_save": ["ln_f"]}
    },
}


def engine(folder, name):
    return tidemill.Engine.from_pretrained(folder, device="cpu", lr=0.03, eps=1e-6, **ENGINES[name])


def train_flags(folder, out, steps):
    """`folder` holds the model and the data of version 1's runs."""
    settings = "--batch-size 3 --seq-len 48 --seed 5 --lr 0.03 --eps 1e-6 --schedule constant --warmup 0"
    paths = ["--model", folder / "model", "--data", folder / "data.jsonl", "--out", out]
    return ["train", *paths, *settings.split(), "--lora-rank", 2, "--steps", steps, "--device", "cpu"]
