"""LoRA on the CPU: tokens/s against resident PEFT with activation checkpointing, and host memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, GptOssConfig

from bench import report
from bench.checkpoint.workload import MODEL
from bench.engine import random_models
from bench.engine.workload import TorchTrainer, race, random_batches, ratio, whole_step
from tidemill import Engine
from tidemill._engine.memory import Most

_LORA = {"r": 16, "lora_alpha": 32}
_EXPERTS: dict[str, Any] = {
    "vocab_size": 49152,
    "quantization_config": {"quant_method": "mxfp4"},
    "hidden_size": 768,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 16,
}
_TOKENS = 64
# It prints what the process held before the Engine, and the most that it ever held. The cap keeps the
# Engine from spending spare memory on speed.
_TRAIN = f"""
import re, sys, peft, torch, tidemill
from tidemill import Engine
def size(name): return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = size("VmRSS")
engine = Engine.from_pretrained(sys.argv[1], lora={_LORA}, device="cpu", device_memory=int(sys.argv[2]))
ids = torch.arange({_TOKENS})[None]
with tidemill.Checkpointer(sys.argv[3]) as checkpointer:
    for step in (1, 2):
        engine.step([{{"input_ids": ids, "labels": ids}}])
        checkpointer.save(step, {{"engine": engine}})
engine.save_adapter(sys.argv[3] + "-adapter")
print(before, size("VmHWM"))
"""


def _race(name: str, folder: Path, rounds: int) -> list[tuple[Any, ...]]:
    """All three start from one adapter, so their first losses must agree."""
    batches = random_batches(1, 2, 512, 49152)
    engines = [Engine.from_pretrained(name, lora=_LORA, device="cpu")]
    engines[0].save_adapter(folder / "adapter")
    engines.append(Engine.from_pretrained(name, lora=folder / "adapter", device="cpu"))
    engines[1]._runner.most = Most(0, 0)
    base: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).float()
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()
    trainer = TorchTrainer(model, "cpu")
    losses = torch.tensor([trainer.step(batches), *(engine.step(batches).loss for engine in engines)])
    assert losses.max() - losses.min() < 1e-4 * losses.max(), losses
    contestants: dict[str, Callable[[], object]] = {
        "peer": partial(trainer.step, batches),
        "memory to spare": partial(whole_step, engines[0], batches),
        "every layer streamed and recomputed": partial(whole_step, engines[1], batches),
    }
    seconds = race(contestants, rounds)
    peer = seconds.pop("peer")
    shown = name.rpartition("/")[2]
    return [
        (shown, how, 1024 / median(peer), 1024 / median(ours), ratio(peer, ours))
        for how, ours in seconds.items()
    ]


def speed(scratch: Path, rounds: int) -> None:
    config = GptOssConfig.from_dict(_EXPERTS)
    random_models.write(config, experts := scratch / "gpt-oss-mxfp4")
    rows = [*_race(MODEL, scratch, rounds), *_race(str(experts), scratch, rounds)]
    header = ["Model", "tidemill has", "PEFT", "tidemill", "ratio"]
    report.table("Tokens/s in float32, rank 16 on every matrix, 2 rows of 512 tokens", header, rows)
    report.target("tokens/s against resident PEFT", min(row[-1] for row in rows), at_least=1)


def memory(scratch: Path, rounds: int) -> None:
    rows: list[tuple[Any, ...]] = []
    for name in ("llama-1b", "gpt-oss-mxfp4-1b"):
        folder = scratch / name
        maker = [sys.executable, "-m", "bench.engine.random_models", name, str(folder), "--tokenizer", MODEL]
        subprocess.run(maker, check=True)
        flags = f"--lora-rank 16 --device cpu --seq-len {_TOKENS} --batch-size 1 --json".split()
        command = [sys.executable, "-m", "tidemill", "plan", "--model", str(folder), *flags]
        plan = json.loads(subprocess.check_output(command))
        train = [sys.executable, "-c", _TRAIN, str(folder), str(plan["device_bytes"]), f"{folder}-run"]
        before, peak = map(int, subprocess.check_output(train).split())
        file = os.path.getsize(folder / "model.safetensors")
        listed = plan["adapter_bytes"] + plan["device_bytes"]
        sizes = [f"{size / 2**20:,.0f}" for size in (file, listed, peak - before)]
        rows.append((name, *sizes, (peak - before) / (file + listed)))
    header = ["Model", "Its file", "Adapter and buffers, as planned", "Peak, above the imports", "ratio"]
    report.table("Host memory in MiB, to load, step, checkpoint and save the adapter", header, rows)
    report.target("host memory over the file and the plan", max(row[-1] for row in rows), at_most=1.1)


def main() -> None:
    parts = {"speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(report.machine("torch", "transformers", "peft"))
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), arguments.rounds)


if __name__ == "__main__":
    main()
