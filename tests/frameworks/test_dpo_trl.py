"""`tidemill train --objective dpo` beside TRL's DPOTrainer, on the same pairs in the same order."""

import json
import math

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

from cli_support import as_flags, metrics
from data_support import assistant, user
from tidemill._finetune.data.corpus import Corpus, read_footer
from tidemill._finetune.data.encode import TARGET
from tidemill._finetune.data.order import Order, Part
from tiny_tokenizer import tiny_tokenizer

WORDS = ["the", "tide", "turns", "the", "mill", "and", "the", "mill", "grinds"]
PAIRS, BATCH, STEPS, SEQ_LEN, BETA = 8, 4, 6, 56, 0.3
FIGURES = {
    "loss": "loss",
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}


def texts(n):
    """Some prompts end in a space, which joins the answer's first token, and some answers are too long."""
    prompt = " ".join(WORDS[: n % 5 + 1]) + ("? " if n % 3 else "?")
    return prompt, " ".join(WORDS[n:]) + "." * 60 * (n == 2), f"{n} " + " ".join(WORDS[:n])


def chats(n):
    prompt, chosen, rejected = texts(n)
    return (
        [user("Hi"), assistant("Yes")] * (n % 2) + [user(prompt)],
        [assistant(chosen)],
        [assistant(rejected)],
    )


def explicit(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def implicit(prompt, chosen, rejected):
    return {"chosen": prompt + chosen, "rejected": prompt + rejected}


CASES = {
    "text": (explicit, texts, {"chat_template": "none"}),
    "whole texts, lora": (implicit, texts, {"lora_rank": 4, "no_pack": True}),
    "chats, lora": (explicit, chats, {"lora_rank": 4, "micro_batch_size": 1}),
    "whole chats": (implicit, chats, {"micro_batch_size": 3, "no_pack": True}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    # Phi-3 has dropout of the kind that TRL turns off.
    config = transformers.Phi3Config(
        num_attention_heads=2, resid_pdrop=0.3, pad_token_id=None, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer(bos=True).save_pretrained(folder)
    return folder


class InOurOrder(trl.DPOTrainer):
    def _get_train_sampler(self, *_):
        order = Order([Part(np.arange(PAIRS), PAIRS)], batch_size=BATCH, seed=0)
        return [int(index) for step in range(1, STEPS + 1) for index in order.batch(step)]


@pytest.mark.parametrize("name", CASES)
def test_tokens_and_figures_are_those_of_trl(name, base, command, tmp_path):
    layout, kind, flags = CASES[name]
    rows, held = ([layout(*kind(n)) for n in numbers] for numbers in (range(PAIRS), (1, 3, 4, 6, 8)))
    for file, content in (("data.jsonl", rows), ("held.jsonl", held)):
        (tmp_path / file).write_text("\n".join(map(json.dumps, content)))
    usual = {"objective": "dpo", "model": base, "data": tmp_path / "data.jsonl", "device": "cpu"}
    usual |= {"batch_size": BATCH, "seq_len": SEQ_LEN, "dpo_beta": BETA, "eval_data": tmp_path / "held.jsonl"}

    def train(out, **changes):
        result = command("train", *as_flags(usual | flags | changes), "--out", tmp_path / out)
        assert result.code == 0, result.err

    train("ours", steps=STEPS, lr=1e-3)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if "lora_rank" in flags:  # The same random start.
        train("start", steps=1, lr=0)
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start/model/adapter", is_trainable=True)
    arguments = trl.DPOConfig(
        str(tmp_path / "trl"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=len(held),
        max_length=SEQ_LEN,
        beta=BETA,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    trainer = InOurOrder(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(held),
    )

    footers = {path: read_footer(path) for path in (tmp_path / "ours/cache").glob("*.tokens")}
    (corpus,) = (Corpus(path, each) for path, each in footers.items() if each["sequences"] == 2 * PAIRS)
    assert corpus.report.truncated
    for index, row in enumerate(trainer.train_dataset):
        for ours, side in zip(corpus.sequences(index), ("chosen_ids", "rejected_ids"), strict=True):
            theirs = row["prompt_ids"] + [token | int(TARGET) for token in row[side]]
            assert ours.tolist() == theirs[:SEQ_LEN]

    trainer.train()
    lines, logged = metrics(tmp_path / "ours"), trainer.state.log_history[:STEPS]
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and lines[-1]["loss"] < 0.68
    # Before the first update, rounding alone decides which reward is the higher.
    lines[0]["accuracy"] = logged[0]["rewards/accuracies"]
    for ours, theirs in (FIGURES | {"grad_norm": "grad_norm"}).items():
        found = [line[ours] for line in lines]
        assert found == pytest.approx([line[theirs] for line in logged], abs=1e-4, rel=1e-4), ours
    evaluated = trainer.evaluate()
    for ours, theirs in FIGURES.items():
        assert lines[-1][f"eval_{ours}"] == pytest.approx(evaluated[f"eval_{theirs}"], abs=1e-4), ours
