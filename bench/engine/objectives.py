"""What a loss function of the caller's costs, in time and memory, beside the built-in cross-entropy."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from bench import report
from bench.checkpoint.workload import MODEL
from bench.engine.memory import in_new_process, status
from bench.engine.workload import llama, race, random_batches, ratio, whole_step
from tidemill import Engine

VOCABULARY = 49152
TOKENS = (1024, 8192)


def mean(log_probs: torch.Tensor, _batch: dict[str, Any]) -> torch.Tensor:
    return -log_probs.mean()


def speed(rounds: int) -> None:
    engine = Engine.from_pretrained(MODEL, device="cpu")
    batches = random_batches(1, 2, 512, VOCABULARY)
    scored = [{**batches[0], "score_ids": torch.randint(VOCABULARY, (2, 512, 64))}]
    contestants: dict[str, Callable[[], object]] = {
        "cross-entropy": partial(whole_step, engine, batches),
        "a function": partial(whole_step, engine, batches, loss=mean),
        "a function of 64 score_ids": partial(whole_step, engine, scored, loss=mean),
    }
    seconds = race(contestants, rounds)
    rows = [(name, median(times), ratio(times, seconds["cross-entropy"])) for name, times in seconds.items()]
    report.table(f"A step of {MODEL}, 2 rows of 512 tokens", ["", "seconds", "ratio"], rows)
    report.target("a function's step / cross-entropy's", max(row[-1] for row in rows), at_most=1.15)


def peak(tokens: int, custom: bool) -> int:
    """The layers are so narrow that the logits would be nearly all of it."""
    engine = Engine.from_config(llama(64, 128, 2, VOCABULARY), device="cpu")
    whole_step(engine, random_batches(1, tokens // 512, 512, VOCABULARY), loss=mean if custom else None)
    return status("VmHWM")


def memory() -> None:
    peaks = [[in_new_process(peak, tokens, custom) for tokens in TOKENS] for custom in (False, True)]
    rows = [
        (name, *(each >> 20 for each in row))
        for name, row in zip(("cross-entropy", "a function"), peaks, strict=True)
    ]
    report.table("Peak MiB of a process, for one micro-batch", ["", *(f"{n} tokens" for n in TOKENS)], rows)
    logits = 4 * VOCABULARY * (TOKENS[1] - TOKENS[0])
    report.target(
        "growth / the added tokens' float32 logits", (peaks[1][1] - peaks[1][0]) / logits, at_most=0.1
    )
    report.target("a function's peak / cross-entropy's", peaks[1][1] / peaks[0][1], at_most=1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(report.machine("torch", "transformers"))
    memory()
    speed(arguments.rounds)


if __name__ == "__main__":
    main()
