"""GRPO's update, from rollouts that an inference server has made.

    python examples/grpo_update.py MODEL rollouts.jsonl OUT

A line of the file is one prompt's group. It has token ids, since text does not always tokenise back to what
was sampled:

    {"prompt": [1, 52, 9], "completions": [[17, 4, 2], [33, 2]], "rewards": [1.0, 0.0]}
"""

import json
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

import tidemill

PASSES, CLIP = 4, 0.2


def micro_batch(group):
    prompt, rewards = group["prompt"], torch.tensor(group["rewards"], dtype=torch.float32)
    rows = [torch.tensor(prompt + completion) for completion in group["completions"]]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    ids, mask = labels.clamp(min=0), labels != -100
    labels[:, : len(prompt)] = -100
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "advantages": advantages[:, None]}


def clipped_loss(log_probs, batch):
    counts = batch["labels"] != -100
    ratio = (log_probs - batch["sampled"]).exp()
    free, held = ratio * batch["advantages"], ratio.clamp(1 - CLIP, 1 + CLIP) * batch["advantages"]
    # The Engine adds up the micro-batches, so each divides by the tokens of the whole step.
    loss = -(torch.minimum(free, held) * counts).sum() / tokens
    return loss, {"clipped": ((held < free) & counts).sum() / tokens}


model, rollouts, out = sys.argv[1:]
batches = [micro_batch(json.loads(line)) for line in Path(rollouts).read_bytes().splitlines()]
tokens = sum(int((batch["labels"] != -100).sum()) for batch in batches)

engine = tidemill.Engine.from_pretrained(model, lr=1e-6)
for batch, log_probs in zip(batches, engine.log_probs(batches), strict=True):
    batch["sampled"] = log_probs
for _ in range(PASSES):
    result = engine.step(batches, loss=clipped_loss)
    print(f"loss {result.loss:.6f}, {result.metrics['clipped']:.1%} of the tokens clipped")
engine.save_pretrained(out)  # For the server to make the next rollouts with.
