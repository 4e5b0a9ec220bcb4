"""Fine-tunes a pretrained model on a text file, beside plain PyTorch, and compares the losses."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import report
from bench.engine.workload import TorchTrainer
from tidemill import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq-len", type=int, default=48)
    parser.add_argument("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    if arguments.text is None:
        print(
            "engine.real_model downloads a model and needs text: make bench BENCH=engine.real_model ARGS=FILE"
        )
        return

    shape = (arguments.steps, 2, 1, arguments.seq_len)
    needed = torch.Size(shape).numel()
    text = arguments.text.read_text(encoding="utf-8-sig")[: 16 * needed]
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    if len(ids) < needed:
        parser.error(f"{arguments.text} has {len(ids)} tokens, and {needed} are needed")

    engine = Engine.from_pretrained(arguments.model, device="cpu", lr=arguments.lr)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    peer = TorchTrainer(model.train(), "cpu", arguments.lr)
    rows = []
    for step, micro_batches in enumerate(torch.tensor(ids[:needed]).view(shape), 1):
        batches = [{"input_ids": batch, "labels": batch} for batch in micro_batches]
        theirs, ours = peer.step(batches), engine.step(batches).loss
        rows.append((step, f"{theirs:.6f}", f"{ours:.6f}", abs(ours / theirs - 1)))
    report.table(f"{arguments.model}, float32", ["step", "PyTorch", "tidemill", "relative difference"], rows)
    report.target("largest relative difference in loss", max(row[3] for row in rows), at_most=1e-4)


if __name__ == "__main__":
    main()
