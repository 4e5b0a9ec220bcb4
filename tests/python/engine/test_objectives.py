"""A loss function of the caller's, and log-probabilities, against autograd on the whole model."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from engine import tiny
from engine.tiny import VOCABULARY, packed, padded, plain
from integration_support import run_example, run_fragment
from tidemill import Error
from tidemill._engine import passes


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(passes, "loss_chunk_tokens", lambda *_: 7)


def expected_log_probs(model, batch):
    batch = {key: value.to(model.device) for key, value in batch.items() if torch.is_tensor(value)}
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
    everything = model(**inputs, use_cache=False).logits.log_softmax(-1).roll(1, dims=1)
    counts = batch["labels"] != -100
    counts[:, 0] = False
    ids = batch.get("score_ids", batch["labels"][..., None])
    found = everything.gather(2, ids.clamp(min=0)) * counts[..., None]
    return found if "score_ids" in batch else found[..., 0]


def with_scores(batch, count):
    ids = torch.randint(VOCABULARY, (*batch["labels"].shape, count), generator=torch.manual_seed(count))
    ids[..., -1] = ids[..., 0]
    return batch | {"score_ids": ids.masked_fill(batch["labels"][..., None] == -100, -100)}


def mixture():
    batches = [plain(), padded(), with_scores(padded(left=True), 3), with_scores(packed(), 5), plain(1, 4)]
    generator = torch.manual_seed(3)
    return [batch | {"weights": torch.rand(batch["labels"].shape, generator=generator)} for batch in batches]


def coupled(log_probs, batch):
    """Each token's gradient depends on every row."""
    by_token = log_probs if log_probs.dim() == 2 else (log_probs * log_probs.softmax(-1)).sum(-1)
    by_row = (by_token * batch["weights"]).mean(1)
    return functional.softplus(by_row.cumsum(0).square().mean() / 10 - by_row.prod())


class Autograd(tiny.Reference):
    def loss(self, batches):
        return sum(
            coupled(expected_log_probs(self.model, batch), {"weights": batch["weights"].to(self.device)})
            for batch in batches
        )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {}),
        ("gemma2", {}),
        ("gpt2", {"update": "streaming", "max_grad_norm": None}),
        ("llama", {"freeze": ["*embed*", "lm_head*", "*.norm.*"]}),
    ],
)
def test_a_loss_that_couples_rows_trains_as_under_autograd(tmp_path, monkeypatch, device, family, options):
    monkeypatch.setattr(tiny, "Reference", Autograd)
    engine, reference = tiny.twins(tmp_path, family, device=device, **options)
    batches = [batch for batch in mixture() if engine.supports_packing or "position_ids" not in batch]
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda batches: step(batches, loss=coupled))
    tiny.assert_steps_match(engine, reference, [batches] * 3)


def as_cross_entropy(labels):
    return lambda log_probs, _: -log_probs.sum() / labels


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("llama", {"lora": {"r": 2, "lora_dropout": 0.5, "target_modules": ["q_proj", "lm_head"]}}),
    ],
)
def test_cross_entropy_as_a_function_keeps_the_router_loss_and_the_dropout_masks(device, family, options):
    built_in, custom = (tiny.tiny_engine(family, device=device, **options) for _ in range(2))
    batches = [plain(), padded()]
    for seed in range(3):
        torch.manual_seed(seed)
        expected, after = built_in.step(batches), torch.rand(1, device=device)
        torch.manual_seed(seed)
        result = custom.step(batches, loss=as_cross_entropy(expected.label_tokens))
        assert (result.loss, result.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-5)
        assert torch.rand(1, device=device) == after
    torch.testing.assert_close(
        tiny.values(custom)["model"], tiny.values(built_in)["model"], rtol=0, atol=2e-5
    )


def test_log_probs_are_aligned_with_the_labels(tmp_path, device, monkeypatch):
    engine, reference = tiny.twins(tmp_path, device=device)
    nothing = plain() | {"labels": torch.full((2, 10), -100)}
    batches = [*mixture(), nothing, with_scores(nothing, 7), with_scores(plain(), 1)]
    expected = [expected_log_probs(reference.model, batch).detach().cpu() for batch in batches]
    torch.testing.assert_close(engine.log_probs(batches), expected, rtol=0, atol=1e-5)
    monkeypatch.setattr(engine._runner, "evaluation_tokens", lambda: 1)
    with torch.inference_mode():
        found = engine.log_probs(iter(batches))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert not any(each.is_inference() or each.requires_grad for each in found)
    assert engine.log_probs([]) == []
    assert engine.steps == 0


def test_the_top_log_probs_are_the_likeliest_tokens(tmp_path, device):
    engine, reference = tiny.twins(tmp_path, device=device)
    batches = [padded(), plain() | {"labels": torch.full((2, 10), -100)}, packed()]
    for batch, (ids, values) in zip(batches, engine._top_log_probs(batches, 4), strict=True):
        every = torch.arange(VOCABULARY).expand(*batch["labels"].shape, -1)
        expected = expected_log_probs(reference.model, batch | {"score_ids": every}).detach().cpu()
        torch.testing.assert_close(values, expected.topk(4).values, rtol=0, atol=1e-5)
        torch.testing.assert_close(values, expected.gather(2, ids.long()), rtol=0, atol=1e-5)
        assert ids.dtype == torch.int32


def test_the_function_gets_the_callers_batch_on_the_device(device):
    engine, seen = tiny.tiny_engine(device=device), []
    scale = torch.tensor(2.0, device=device, requires_grad=True)
    with torch.inference_mode():
        frozen = torch.ones(2, 10)

    def function(log_probs, batch):
        seen.append(dict(batch))
        log_probs *= batch["frozen"]
        batch["input_ids"].zero_()
        return -scale * log_probs.mean(), {"rows": len(log_probs), "mean": log_probs.mean()}

    extras = {"frozen": frozen, "array": np.arange(2)[::-1], "list": [0.5, 1], "nested": {"x": torch.ones(1)}}
    batches = [
        plain(seed=seed) | extras | {"names": ["a", "b"], "beta": 0.1, "image_id": 7} for seed in range(2)
    ]
    evaluated = engine.evaluate([*batches, plain() | {"labels": torch.full((2, 10), -100)}], loss=function)
    result = engine.step(batches, loss=function)
    assert len(seen) == 4
    for value in (*(seen[0][key] for key in ("labels", "frozen", "array", "list")), seen[0]["nested"]["x"]):
        assert value.device == engine.device
    assert (seen[0]["names"], seen[0]["beta"], seen[0]["array"].tolist()) == (["a", "b"], 0.1, [1, 0])
    assert result.metrics == pytest.approx({"rows": 4, "mean": -result.loss / 2})
    assert (evaluated.loss, evaluated.metrics) == (pytest.approx(result.loss), pytest.approx(result.metrics))
    assert scale.grad.item() == pytest.approx(result.loss / 2)

    undisturbed = tiny.tiny_engine(device=device)
    undisturbed.step([plain(seed=seed) for seed in range(2)], loss=lambda values, _: -2 * values.mean())
    tiny.assert_same_bits(engine, undisturbed)


class Watch(TorchDispatchMode):
    """The most tokens' logits that existed in one tensor."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.dim() > 1 and result.shape[-1] == 97 and 32 not in result.shape:
            self.most = max(self.most, result.numel() // 97)
        return result


def test_a_function_costs_no_more_logits_and_no_more_runs_of_a_layer(monkeypatch):
    def cost(**options):
        engine, runs = tiny.tiny_engine(config={"vocab_size": 97}), []
        run = engine._templates._run
        monkeypatch.setattr(
            engine._templates, "_run", lambda layer, *rest: runs.append(layer) or run(layer, *rest)
        )
        with Watch() as watch:
            engine.step([plain(6, 50), plain()], **options)
        return watch.most, runs

    most, runs = cost(loss=as_cross_entropy(1))
    assert (most, runs) == cost()
    assert most == 7


def raises(log_probs, _):
    raise ZeroDivisionError


@pytest.mark.parametrize("options", [{}, {"update": "streaming", "max_grad_norm": None}, {"lora": {"r": 2}}])
def test_a_function_that_fails_changes_nothing(device, options):
    engine, undisturbed = (tiny.tiny_engine(device=device, **options) for _ in range(2))
    good = as_cross_entropy(18)

    def on_the_second(bad):
        functions = iter([good, bad])
        return engine.step([plain(), padded()], loss=lambda *both: next(functions)(*both))

    for bad, reason in [
        (lambda values, _: values.sum() + torch.inf, "loss"),
        (lambda values, _: values.sum() * torch.nan, "loss"),
        (lambda values, _: torch.tensor(torch.nan), "loss"),
        (lambda values, _: (values - values.detach()).sum().sqrt(), "gradient"),
    ]:
        result = on_the_second(bad)
        assert (result.skipped, result.skip_reason) == (True, f"the {reason} is not finite")
    with pytest.raises(ZeroDivisionError):
        on_the_second(raises)
    for bad, message in [
        (lambda values, _: values.sum(1), r"returned a torch.float32 tensor of shape \[3\]"),
        (lambda values, _: 1.0, "returned a float"),
        (lambda values, _: values.sum().detach(), "no gradient with respect to log_probs"),
        (lambda values, _: (values.sum(), {"each": values}), "metric 'each'"),
        (lambda *_: engine.log_probs([plain()]), "inside its own step"),
    ]:
        with pytest.raises(Error, match=message):
            on_the_second(bad)
    assert engine.steps == 0
    for each in (engine, undisturbed):
        each.step([plain()], loss=good)
    tiny.assert_same_bits(engine, undisturbed)


def test_bad_batches_and_functions_are_named():
    engine = tiny.tiny_engine()
    for extra, message in [
        ({"score_ids": torch.zeros(2, 10, dtype=torch.int64)}, r"shape \[2, 10\], where \[2, 10, k\]"),
        ({"score_ids": torch.zeros(2, 10, 0, dtype=torch.int64)}, "shape"),
        ({"score_ids": torch.zeros(2, 10, 3)}, "must be integers"),
        ({"score_ids": torch.full((2, 10, 3), VOCABULARY)}, "score_ids must be from 0 to 95, found 96"),
        ({"score_ids": torch.full((2, 10, 3), -100)}, "found -100"),
        ({"token_type_ids": torch.ones(2, 10)}, "unknown key 'token_type_ids'"),
        ({"pixel_values": torch.ones(2)}, "only on text"),
    ]:
        with pytest.raises(Error, match=f"micro-batch 1: .*{message}"):
            engine.step([plain(), plain() | extra], loss=as_cross_entropy(1))
    with pytest.raises(Error, match=r"unknown key 'score_ids'.*with loss="):
        engine.step([with_scores(plain(), 2)])
    with pytest.raises(Error, match="loss= takes a function"):
        engine.step([plain()], loss="dpo")


def test_the_manuals_preference_loss_widens_the_margin():
    names = {"torch": torch, "engine": tiny.tiny_engine(), "pairs_in_the_step": 3}
    result = run_fragment("objectives", batches=[plain(2), plain(4, seed=1)], **names)["result"]
    assert result.loss < np.log(2) and result.metrics["margin"] > 0


def test_the_grpo_example_favours_what_was_rewarded(tmp_path, capsys):
    model = tiny.tiny_model()
    model.save_pretrained(tmp_path / "model")
    groups = [
        {"prompt": [5, 6, 7], "completions": [[8, 9, 2], [10, 2], [11]], "rewards": [1, 0, 0]},
        {"prompt": [12], "completions": [[13, 2], [14, 15]], "rewards": [3.5, -1]},
    ]
    (tmp_path / "rollouts").write_text("".join(json.dumps(group) + "\n" for group in groups))
    run_example("grpo_update.py", *(tmp_path / name for name in ("model", "rollouts", "out")))
    assert capsys.readouterr().out.count("0.0% of the tokens clipped") == 4
    trained = type(model).from_pretrained(tmp_path / "out")
    for group in groups:
        for completion, reward in zip(group["completions"], group["rewards"], strict=True):
            ids = torch.tensor([group["prompt"] + completion])
            batch = {"input_ids": ids, "labels": torch.tensor([[-100] * len(group["prompt"]) + completion])}
            gain = (expected_log_probs(trained, batch) - expected_log_probs(model, batch)).sum()
            assert gain > 0 if reward > 0 else gain < 0


@pytest.mark.gpu
def test_a_function_does_not_make_the_host_wait_for_the_gpu(monkeypatch):
    engine = tiny.tiny_engine(device="cuda", dtype="bfloat16")
    engine.step(mixture(), loss=coupled)
    monkeypatch.setattr(passes.Passes, "loss", tiny.without_waiting(passes.Passes.loss))
    assert not engine.step(mixture(), loss=lambda values, _: (-values.mean(), {"sum": values.sum()})).skipped
