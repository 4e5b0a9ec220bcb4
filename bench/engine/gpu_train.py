"""`tidemill train` on a GPU, on examples of varied length and on as many tokens of one length.

One fixed shape hides what a new shape costs: a plan for attention, a compilation, or new memory. The model is
a Llama with random weights, and each word of the data is one token.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from bench import report
from bench.checkpoint.workload import scratch_folder
from bench.engine.workload import llama

# These also load kernels and touch memory, whatever the shapes.
WARM_UP_STEPS = 2


def save_model(config: LlamaConfig, folder: Path) -> None:
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size - 1)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["</s>"])
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


def save_data(lengths: list[int], words: int, path: Path) -> None:
    draw = random.Random(0)

    def text(count: int) -> str:
        return " ".join(f"w{draw.randrange(words)}" for _ in range(count))

    # The end of the answer adds a token.
    rows = ({"prompt": text(n // 2) + " ", "completion": text(n - n // 2 - 1)} for n in lengths)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(out: Path, **flags: object) -> list[dict[str, Any]]:
    """In a process of its own, so that no run finds another's plans ready. Returns the steps' metrics."""
    command = [sys.executable, "-m", "tidemill", "train", "--device=cuda", f"--out={out}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    subprocess.run(command, check=True)
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][WARM_UP_STEPS:]


def main() -> None:
    small = report.gpu_parser(__doc__).parse_args().small
    if not report.has_gpu("gpu_train"):
        return
    config = llama(64, 128, 2, 256) if small else llama(2048, 5632, 8, 32000, num_attention_heads=16)
    steps, batch_size, seq_len = (4, 4, 64) if small else (60, 32, 2048)
    draw = random.Random(0)
    # Most examples are short and a few are long, as in chat data.
    varied = [
        min(seq_len, 4 + int(seq_len / 5 * draw.lognormvariate(0, 0.8))) for _ in range(steps * batch_size)
    ]
    datasets = {"varied lengths": varied, "one length": [sum(varied) // len(varied)] * len(varied)}

    rows = []
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as name:
        folder = Path(name)
        save_model(config, folder / "model")
        for index, (kind, lengths) in enumerate(datasets.items()):
            data = folder / f"{index}.jsonl"
            save_data(lengths, config.vocab_size - 1, data)
            sizes = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len}
            lines = train(folder / f"run-{index}", model=folder / "model", data=data, **sizes)
            seconds = [line["seconds"] for line in lines]
            rows.append(
                (kind, sum(line["tokens"] for line in lines) / sum(seconds), median(seconds), max(seconds))
            )
    report.table("tidemill train", ["", "tokens/s", "median step, s", "slowest step, s"], rows)
    report.figure("tokens/s of varied lengths / of one length", rows[0][1] / rows[1][1])
    report.figure("slowest step of varied lengths / the median", rows[0][3] / rows[0][2])


if __name__ == "__main__":
    main()
