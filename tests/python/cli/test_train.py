import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GptOssConfig

import tidemill
from cli_support import metrics, outcome
from tidemill._finetune.schedule import Schedule

NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
GPT2 = GPT2Config(vocab_size=320, n_embd=32, n_layer=2, n_head=2, n_positions=64, **NO_DROPOUT)
GPT_OSS = GptOssConfig(
    vocab_size=320,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=16,
    num_local_experts=2,
    num_experts_per_tok=1,
)


def mean_loss(model, tokenizer, data):
    """Plain PyTorch, an example at a time, with loss on the answers and averaged over their tokens."""
    total = count = 0
    for row in map(json.loads, data.read_text().splitlines()):
        turn = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"] + tokenizer.eos_token)["input_ids"]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        count += len(answer)
    return total / count


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (None, {"micro_batch_size": 2}),
        (None, {"micro_batch_size": 3, "no_pack": True}),
        (GPT2, {}),
        (GPT_OSS, {}),
    ],
    ids=["packed", "padded", "gpt2", "cannot-pack"],
)
def test_steps_match_plain_pytorch_in_any_layout(train, make_model, data, out, config, layout):
    folder = make_model(config)
    rate = {"lr": 0.003, "schedule": "linear", "warmup": 2, "weight_decay": 0.1, "beta2": 0.9}
    result = train(
        model=folder, batch_size=10, steps=5, eval_data=data, max_grad_norm=0.5, json=True, **rate, **layout
    )
    # Each step takes all the data, and padding does not count.
    assert {line["tokens"] for line in metrics(out)} == {json.loads(result.out)["data"]["tokens"]}

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.9))
    lines = metrics(out)
    for line, lr in zip(lines, (0.0015, 0.003, 0.003, 0.002, 0.001), strict=True):
        loss = mean_loss(model, tokenizer, data)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        expected = pytest.approx((loss.item(), norm.item(), lr), rel=1e-4)
        assert (line["loss"], line["grad_norm"], line["lr"]) == expected
    assert lines[-1]["loss"] < lines[0]["loss"]

    exported = AutoModelForCausalLM.from_pretrained(out / "model")
    final = mean_loss(exported, AutoTokenizer.from_pretrained(out / "model"), data).item()
    assert final == pytest.approx(mean_loss(model, tokenizer, data).item(), rel=1e-4)
    assert final == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)


def test_cosine_runs_from_the_peak_to_just_above_the_floor():
    schedule = Schedule(kind="cosine", peak=3, floor=1, warmup=2, steps=6)
    rates = [1.5, 3, 3, 2 + 0.5**0.5, 2, 2 - 0.5**0.5]
    assert [schedule.rate(step) for step in range(1, 7)] == pytest.approx(rates)


def test_a_run_reports_what_it_promises(train, out, tmp_path):
    options = {"steps": None, "epochs": 2, "eval_fraction": 0.2, "eval_every": 3, "save_every": 1, "keep": 2}
    result = train(json=True, tensorboard=True, trace=tmp_path / "traces" / "a.json", **options)
    lines, summary = metrics(out), json.loads(result.out)
    assert [(line["step"], line["epoch"], "eval_loss" in line) for line in lines] == [
        (1, 1, False), (2, 1, False), (3, 2, True), (4, 2, True),
    ]  # fmt: skip
    assert " ".join(lines[0]) == (
        "step epoch loss grad_norm lr tokens target_tokens skipped seconds tokens_per_second timings"
    )
    assert " ".join(summary) == (
        "finished step steps resumed_from loss eval_loss best_step best_eval_loss best_checkpoint "
        "best_export data checkpoints model"
    )
    assert (summary["loss"], summary["data"]["held_out"]) == (lines[-1]["loss"], 2)
    assert [saved["step"] for saved in summary["checkpoints"]] == [1, 2, 3, 4]
    assert tidemill.Checkpointer(out / "checkpoints").steps() == [3, 4]

    plots = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [point.value for point in plots.Scalars("loss/train")] == pytest.approx([x["loss"] for x in lines])
    for tag in (
        "throughput/tokens_per_second",
        "step_seconds/backward",
        "checkpoint/stored_bytes",
        "checkpoint/stall_seconds",
    ):
        assert [point.step for point in plots.Scalars(tag)] == [1, 2, 3, 4]
    assert "forward" in (tmp_path / "traces" / "a.json").read_text()


def test_frozen_parameters_stay_as_they_were(train, model, out):
    train(freeze=["*.mlp.*", "*embed*"], update="streaming", max_grad_norm=0)
    before, after = load_file(model / "model.safetensors"), load_file(out / "model/model.safetensors")
    assert all(
        torch.equal(before[name], after[name]) == (".mlp." in name or "embed" in name) for name in before
    )


def test_the_router_loss_is_added_when_asked_for(train, make_model, out):
    experts = make_model(GPT_OSS)
    for name, wanted in (("without", None), ("with", True)):
        train(model=experts, out=out / name, steps=1, router_loss=wanted)
    assert metrics(out / "with")[0]["loss"] > metrics(out / "without")[0]["loss"]


def test_cut_examples_are_reported_and_never_give_an_empty_step(train, out, tmp_path):
    path = tmp_path / "long.csv"
    path.write_text(f"prompt,completion\na,b\n{'x' * 80},b\na,{'y' * 80}\na,\n")
    result = train(data=path, batch_size=1)
    assert (
        f"1 example dropped because the prompt fills --seq-len 64, the first at {path}, line 3" in result.err
    )
    assert "1 example truncated" in result.err and "1 example dropped for having no text" in result.err
    assert all(line["loss"] > 0 and line["target_tokens"] for line in metrics(out))


def test_chats_train_a_model_without_a_template_and_it_gets_the_one_used(train, make_model, out, tmp_path):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": chat}))
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    base = make_model(template=False)
    for name, template, prompt in (
        ("a", None, "User:\nHello\n\nAssistant:\n"),
        ("b", tmp_path / "own.jinja", "Hello<|end|>"),
    ):
        train(model=base, data=tmp_path / "chat.json", steps=1, out=out / name, chat_template=template)
        tokenizer = AutoTokenizer.from_pretrained(out / name / "model")
        assert tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False) == prompt


def test_a_config_file_gives_the_run_that_its_flags_do(train, command, model, data, out, tmp_path):
    train(seed=7, freeze=["*norm*"], no_pack=True)
    config = tmp_path / "run.yaml"
    config.write_text(
        f"# A comment\nmodel: {model}\ndata: {data}\nepochs: 9\nbatch_size: 4\nSeq-Len: 64\nlr: 5\n"
        "seed: 007\nfreeze: ['*norm*']\npack: no\ndevice: cpu\neval-data:\n",
        encoding="utf-16",
    )
    result = command("train", "--config", config, "--out", tmp_path / "other", "--lr", 1e-2, "--steps", 4)
    assert result.code == 0, result.err
    assert outcome(tmp_path / "other") == outcome(out)


def test_a_run_whose_steps_are_all_skipped_fails_with_valid_metrics(train, make_model, out):
    broken = make_model()
    tensors = load_file(broken / "model.safetensors")
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, broken / "model.safetensors", {"format": "pt"})
    assert "were all skipped" in train(1, model=broken).err
    assert [(line["skipped"], line["loss"]) for line in metrics(out)] == [(True, None)] * 4
    assert not (out / "model").exists()
