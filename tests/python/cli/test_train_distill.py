import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import quantised_models
import tidemill
from cli_support import metrics
from tidemill._finetune.objectives.distill import divergence
from tiny_tokenizer import tiny_tokenizer


@pytest.fixture(scope="module")
def student(make_model):
    return make_model(initializer_range=0.1)


def answer_log_probs(model, data):
    """An example at a time: the distribution at each label, and the labels."""
    tokenizer, found, labels = tiny_tokenizer(), [], []
    for row in map(json.loads, data.read_text().splitlines()):
        turn = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"] + tokenizer.eos_token)["input_ids"]
        found.append(model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1])
        labels += answer
    return torch.cat(found).double().log_softmax(-1), torch.tensor(labels)


def plain_kl(teacher, student, top_k):
    """From both whole distributions. The teacher's is cut to the rows that the student has."""
    if top_k >= teacher.shape[1]:
        teacher = teacher[:, : student.shape[1]].log_softmax(-1)
        return functional.kl_div(
            student[:, : teacher.shape[1]], teacher, log_target=True, reduction="batchmean"
        )
    ids = teacher.topk(top_k).indices
    teacher, student = (
        torch.cat([each.gather(1, ids), each.scatter(1, ids, -math.inf).logsumexp(1, keepdim=True)], 1)
        for each in (teacher, student)
    )
    return functional.kl_div(student, teacher, log_target=True, reduction="batchmean")


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (320, {"top_k": 8, "label_weight": 0.25, "micro_batch_size": 2}),
        (384, {"top_k": 1000, "no_pack": True}),
        (304, {"top_k": 304}),
    ],
    ids=["top-k-and-labels", "teacher-padded-further", "student-padded-further"],
)
def test_steps_match_plain_pytorch_with_both_models(train, make_model, student, data, out, rows, flags):
    """The teacher is of another family."""
    config = GPT2Config(
        vocab_size=rows, n_embd=48, n_layer=2, n_head=2, n_positions=64, initializer_range=0.3
    )
    folder = make_model(config, seed=1)
    rate = {"lr": 0.003, "eps": 1e-5, "batch_size": 10, "steps": 3}
    train(
        model=student, objective="distill", teacher=folder, eval_data=data, tensorboard=True, **rate, **flags
    )

    model, teacher = (AutoModelForCausalLM.from_pretrained(each) for each in (student, folder))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, eps=1e-5, weight_decay=0)
    taught, share = answer_log_probs(teacher, data)[0].detach(), flags.get("label_weight", 0)

    def figures():
        found, labels = answer_log_probs(model, data)
        kl, cross_entropy = plain_kl(taught, found, flags["top_k"]), functional.nll_loss(found, labels)
        return {"loss": (1 - share) * kl + share * cross_entropy, "kl": kl, "cross_entropy": cross_entropy}

    lines = metrics(out)
    for line in lines:
        expected = figures()
        optimizer.zero_grad()
        expected["loss"].backward()
        expected["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        for name, value in expected.items():
            assert line[name] == pytest.approx(value.item(), rel=1e-4), name
    for name, value in figures().items():
        assert lines[-1][f"eval_{name}"] == pytest.approx(value.item(), rel=1e-4)
    plots = EventAccumulator(str(out / "tensorboard")).Reload()
    for name in ("kl", "eval_cross_entropy"):
        assert plots.Scalars(f"objective/{name}")[-1].value == pytest.approx(lines[-1][name])
    assert len(lines) == 3 and lines[-1]["eval_kl"] < lines[0]["kl"]
    torch.testing.assert_close(
        load_file(out / "model/model.safetensors"), model.state_dict(), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("lead", [(0, 0), (40, 40), (40, 0), (0, 8)])
def test_the_loss_is_accurate_when_little_is_left_beyond_the_top_k(lead):
    torch.manual_seed(0)
    teacher, student = (3 * torch.randn(64, 500) for _ in range(2))
    ids = teacher.topk(16).indices
    for logits, ahead in zip((teacher, student), lead, strict=True):
        logits.scatter_add_(1, ids, torch.full(ids.shape, float(ahead)))
    student.requires_grad_()
    found = divergence(*(each.log_softmax(-1).gather(1, ids) for each in (teacher, student))).mean()
    exact = plain_kl(teacher.double().log_softmax(-1), student.double().log_softmax(-1), 16)
    assert found.item() == pytest.approx(exact.item(), abs=1e-3)
    gradients = [torch.autograd.grad(each, student)[0] for each in (found, exact)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_a_student_that_leaves_nothing_beyond_the_top_k_gets_a_bounded_gradient():
    torch.manual_seed(0)
    logits = (torch.randn(256, 500) + 60 * (torch.arange(500) < 4)).requires_grad_()
    loss = divergence(torch.full((256, 4), math.log(0.1)), logits.log_softmax(-1)[:, :4])
    loss.sum().backward()
    assert 0 < loss.min() <= loss.max() < 14 and logits.grad.abs().max() < 1


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8"])
def test_a_quantised_teacher(train, student, data, out, tmp_path, scheme):
    """gpt-oss cannot take packed rows either."""
    folder, plain = tmp_path / "teacher", tmp_path / "plain"
    if scheme == "mxfp4":
        quantised_models.mxfp4(folder, vocab_size=320)
    else:
        quantised_models.fp8(folder, "qwen3", vocab_size=320)
    tiny_tokenizer().save_pretrained(folder)
    train(model=student, objective="distill", teacher=folder, batch_size=10, steps=1)
    tidemill.Engine.from_pretrained(folder, device="cpu").save_pretrained(plain)
    both = (
        answer_log_probs(AutoModelForCausalLM.from_pretrained(each), data)[0] for each in (plain, student)
    )
    assert metrics(out)[0]["loss"] == pytest.approx(plain_kl(*both, 32).item(), rel=1e-4)


def test_a_shorter_context_of_the_teachers_is_the_default_and_the_limit(train, make_model, out):
    teacher = make_model(GPT2Config(vocab_size=320, n_embd=16, n_layer=1, n_head=2, n_positions=20))
    assert (
        f"20 positions that the teacher {teacher} was" in train(1, objective="distill", teacher=teacher).err
    )
    assert "truncated to --seq-len 20" in train(objective="distill", teacher=teacher, seq_len=None).err


def test_another_vocabulary_is_refused_before_any_work(refused, train_flags, student, out, tmp_path):
    other = shutil.copytree(student, tmp_path / "other")
    rules = json.loads((other / "tokenizer.json").read_text())
    ids = rules["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(rules))
    for name in ("train", "plan", "preview"):
        said = refused(name, *train_flags(out=out, objective="distill", teacher=other)[1:])
        assert (
            f"2 tokens differ, such as 'a', which has id {ids['a']} in the teacher and id {ids['b']}" in said
        )


def test_added_tokens_need_the_teachers_rows_only_if_the_data_has_them(train, make_model, tmp_path):
    tokenizer = tiny_tokenizer()
    student, teacher = (make_model(seed=seed, vocab_size=len(tokenizer)) for seed in (0, 1))
    tokenizer.add_tokens(["<weir>"])
    for folder in (student, teacher):
        tokenizer.save_pretrained(folder)
    flags = {"model": student, "objective": "distill", "teacher": teacher, "steps": 1}
    (tmp_path / "new.jsonl").write_text('{"text": "the <weir> holds"}\n')
    assert f"the teacher {teacher} has only" in train(1, data=tmp_path / "new.jsonl", **flags).err
    assert "the embeddings grow" in train(**flags).err
    assert len(AutoTokenizer.from_pretrained(tmp_path / "run/model")) == len(tokenizer)


def test_a_teacher_that_gives_nan_is_refused_and_nothing_is_cached(train, student, out, tmp_path):
    weights = shutil.copytree(student, tmp_path / "broken") / "model.safetensors"
    save_file(load_file(weights) | {"model.norm.weight": torch.full([32], math.nan)}, weights)
    assert "not finite" in train(1, objective="distill", teacher=weights.parent).err
    assert not list(out.glob("cache/*.scores/*"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"objective": "distill"}, "--objective distill needs --teacher"),
        ({"teacher": "any"}, "--teacher needs --objective distill"),
        ({"top_k": 4}, "--top-k needs --objective distill"),
        ({"label_weight": 0}, "--label-weight needs --objective distill"),
        ({"objective": "ppo"}, "expected one of sft"),
    ],
)
def test_flags_of_another_objective_are_refused(train, out, flags, cause):
    assert cause in train(2, **flags).err
    assert not out.exists()


def test_a_plan_covers_a_teacher_far_larger_than_the_student(command, student, train, out, tmp_path):
    teacher = shutil.copytree(student, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 20, "dtype": "bfloat16"}
    config = teacher / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    (tmp_path / "run.yaml").write_text(f"objective: distill\nteacher: {teacher}\ntop-k: 16\n")
    flags = ["--config", tmp_path / "run.yaml", "--model", student, "--gpu", "4090", "--host-memory", "16GiB"]

    result = command("plan", *flags)
    assert result.code == 1 and "Before training, the teacher scores the data" in result.out
    assert f"It does not fit: the teacher {teacher} needs" in result.out and "add --offload-dir" in result.out
    plan = json.loads(command("plan", *flags, "--offload-dir", tmp_path / "state", "--json").out)
    scoring = plan["scoring"]
    assert plan["fits"] and scoring["cached_bytes_a_label"] == 128
    # Two bytes a parameter, and so no masters, moments or gradients.
    assert (
        0 < scoring["offloaded_bytes"] < 2 * scoring["parameters"] < scoring["offloaded_bytes"] + (16 << 30)
    )
    assert scoring["device_bytes"] < scoring["parameters"]
    # A smaller GPU takes shorter passes, and a larger k takes memory in the student's steps.
    tight = [
        "--device-memory",
        scoring["device_bytes"] // 2,
        "--top-k",
        300,
        "--offload-dir",
        tmp_path / "state",
    ]
    other = json.loads(command("plan", *flags, *tight, "--json").out)
    assert other["fits"] and other["working_bytes"] > plan["working_bytes"]
