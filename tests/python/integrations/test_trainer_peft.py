import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tidemill
from integration_support import assert_same, run_example, slow_checkpoints
from tiny_peft import load_base, logits, lora, lora_model, save_base
from tiny_trainer import BEST, ROWS, AtStep, outcome, saves_recorded, scripted_scores, tiny_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("plain")
    trainer = tiny_trainer(folder, model=lora_model(base), kind=transformers.Trainer)
    trainer.train()
    return folder, outcome(trainer)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("finished")
    trainer = tiny_trainer(folder, model=lora_model(base))
    with saves_recorded() as lazy:
        trainer.train()
    assert lazy == [False, True, True, True]
    return folder, trainer


def test_only_the_adapter_is_stored_and_the_run_is_the_plain_trainers(finished, plain):
    assert_same(outcome(finished[1]), plain[1])
    stored = tidemill.load(finished[0] / "checkpoint-8")["model"]
    assert_same(dict(stored), {name: each for name, each in plain[1][0].items() if "lora_" in name})


@pytest.mark.parametrize("saved_by", ["finished", "plain"])
def test_resuming_is_bit_identical(saved_by, request, base, plain, tmp_path):
    trainer = tiny_trainer(tmp_path, model=lora_model(base, seed=1))
    trainer.train(request.getfixturevalue(saved_by)[0] / "checkpoint-4")
    assert_same(outcome(trainer), plain[1])


@pytest.mark.gpu
def test_resuming_on_a_gpu_is_bit_identical(base, tmp_path):
    whole = tiny_trainer(tmp_path / "whole", model=lora_model(base), max_steps=3, use_cpu=False)
    whole.train()
    resumed = tiny_trainer(tmp_path / "resumed", model=lora_model(base, seed=1), max_steps=3, use_cpu=False)
    resumed.train(tmp_path / "whole/checkpoint-2")
    assert resumed.model.device.type == "cuda"
    assert_same(outcome(resumed), outcome(whole))


def test_training_goes_on_while_the_adapter_is_written(base, finished, tmp_path):
    with slow_checkpoints() as disk:
        actions = {4: lambda: (trainer.wait_for_checkpoints(), disk.flowing.clear()), 6: disk.flowing.set}
        trainer = tiny_trainer(tmp_path, model=lora_model(base), given={"callbacks": [AtStep(actions)]})
        trainer.train()
    found, expected = (
        tidemill.load(each / "checkpoint-4", only=["model", "optimizer"]) for each in (tmp_path, finished[0])
    )
    assert_same(found, expected)


def test_another_base_or_adapter_is_refused(base, finished, plain, tmp_path):
    def resume(model, folder=finished[0], **given):
        tiny_trainer(tmp_path / "out", model=model, max_steps=5, given=given).train(folder / "checkpoint-4")

    tuned = lora_model(base)
    tuned.base_model.model.model.layers[0].mlp.down_proj.weight.data[3, 5] += 1e-6
    with pytest.raises(tidemill.Error, match=r"down_proj\.weight in .* is not what it was.*accept_changes"):
        resume(tuned)
    with pytest.warns(UserWarning, match="down_proj.weight in .* is not what it was"):
        resume(tuned, checkpoint_options={"accept_changes": True})
    for folder in (finished[0], plain[0]):
        with pytest.raises(tidemill.Error, match="lora_alpha of the adapter 'default' is 3 here, and was 8"):
            resume(lora_model(base, lora_alpha=3), folder)
    with pytest.raises(tidemill.Error, match="holds PEFT adapters, and this model has none"):
        resume(load_base(base))
    resume(lora_model(shutil.copytree(base, tmp_path / "moved")))
    tiny_trainer(tmp_path / "whole", max_steps=4).train()
    with pytest.raises(tidemill.Error, match="holds a whole model, and this one has PEFT adapters"):
        resume(lora_model(base), tmp_path / "whole")


def test_the_best_adapter_is_loaded(base, finished, tmp_path):
    given = {"compute_metrics": scripted_scores([9, 1])}
    trainer = tiny_trainer(tmp_path, model=lora_model(base), max_steps=4, given=given, **BEST)
    trainer.train()
    best = tidemill.load(tmp_path / "checkpoint-2")["model"]
    assert_same({name: trainer.model.state_dict()[name] for name in best}, dict(best))


def resized(base, seed):
    model = load_base(base, seed)
    model.resize_token_embeddings(70, mean_resizing=False)
    return peft.get_peft_model(model, lora(trainable_token_indices=[1, 65], use_dora=True))


def new_head(base, seed):
    model = load_base(base, seed, transformers.AutoModelForSequenceClassification, pad_token_id=0)
    return peft.get_peft_model(model, lora(task_type="SEQ_CLS"))


def two_adapters(base, seed):
    model = lora_model(base, seed, modules_to_save=["lm_head"])
    model.add_adapter("idle", lora(init_lora_weights=False))
    model.base_model.model.model.norm.weight.requires_grad = True
    return model


def without_peft_model(base, seed):
    model = load_base(base, seed)
    model.add_adapter(lora())
    return model


def learnt_prompt(base, seed):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    return peft.get_peft_model(load_base(base, seed), config)


@pytest.mark.parametrize("make", [resized, new_head, two_adapters, without_peft_model, learnt_prompt])
def test_all_that_the_base_does_not_give_is_resumed_and_exported(make, base, tmp_path, command):
    rows = [row | {"labels": index % 2} for index, row in enumerate(ROWS)] if make is new_head else ROWS

    def run(seed, resume):
        given = {"train_dataset": rows}
        trainer = tiny_trainer(tmp_path / f"run-{seed}", model=make(base, seed), max_steps=3, given=given)
        trainer.train(resume)
        return trainer

    whole = run(0, None)
    assert_same(outcome(run(1, tmp_path / "run-0/checkpoint-2")), outcome(whole))
    stored = tidemill.load(tmp_path / "run-0/checkpoint-3")["model"]
    assert not any("down_proj" in name for name in stored)

    expected = logits(whole.model)
    assert command("export", tmp_path / "run-0", tmp_path / "adapter", "--adapter").code == 0
    fresh = make(base, 2)
    if make is without_peft_model:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    else:
        bare = fresh.get_base_model() if make is learnt_prompt else fresh.unload()
        loaded = peft.PeftModel.from_pretrained(bare, tmp_path / "adapter")
    assert_same(logits(loaded), expected)
    assert (tmp_path / "adapter/idle/adapter_model.safetensors").exists() == (make is two_adapters)

    merging = command("export", tmp_path / "run-0", tmp_path / "merged")
    if make is learnt_prompt:
        assert merging.code == 1 and "cannot be merged" in merging.err
        return
    assert merging.code == 0, merging.err
    (name,) = json.loads((tmp_path / "merged/config.json").read_text())["architectures"]
    merged = getattr(transformers, name).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), expected)


def test_an_exported_adapter_is_what_peft_saves(finished, plain, tmp_path, command):
    assert command("export", finished[0], tmp_path / "out", "--adapter", "--step", 4).code == 0
    folders = tmp_path / "out", plain[0] / "checkpoint-4"
    assert_same(*(load_file(each / "adapter_model.safetensors") for each in folders))


def test_merging_into_another_base_is_refused(base, finished, tmp_path, command):
    other = save_base(tmp_path / "other", seed=1)
    assert "is not what it was" in command("export", finished[0], tmp_path / "out", "--model", other).err
    assert "would replace the base" in command("export", finished[0], base, "--force").err
    assert not (tmp_path / "out").exists() and (base / "model.safetensors").exists()


def test_buffers_and_frozen_weights_that_change_are_stored(base, tmp_path):
    def run(seed, resume):
        model = lora_model(base, seed)
        inner = model.base_model.model.model
        inner.register_buffer("calls", torch.zeros(()))
        inner.norm.register_forward_hook(lambda *_: (inner.calls.add_(1), None)[1])
        merge = AtStep({3: lambda: inner.layers[0].mlp.down_proj.weight.data.mul_(0.5)})
        trainer = tiny_trainer(tmp_path / str(seed), model=model, max_steps=6, given={"callbacks": [merge]})
        trainer.train(resume)
        return outcome(trainer)

    with pytest.warns(UserWarning, match="1 frozen weights, such as .*down_proj.weight, have been"):
        whole = run(0, None)
    assert_same(run(1, tmp_path / "0/checkpoint-4"), whole)
    assert_same(*(tidemill.load(tmp_path / each / "checkpoint-6")["model"] for each in "01"))


@pytest.mark.parametrize("name", ["default", "new"])
def test_a_switch_of_adapters_is_recorded_and_a_new_one_refused(name, base, tmp_path):
    def add():
        if name in model.peft_config:
            model.delete_adapter(name)
        model.add_adapter(name, lora())

    model = lora_model(base)
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])
    actions = AtStep({1: lambda: model.set_adapter("other"), 2: add})
    with pytest.raises(tidemill.Error, match="an adapter was added, deleted or replaced"):
        tiny_trainer(tmp_path, model=model, save_steps=1, given={"callbacks": [actions]}).train()
    assert json.loads(tidemill.load(tmp_path / "checkpoint-1")["peft"])["active"] == ["other"]


def test_the_plain_trainers_default_adapter_is_resumed_beside_another(base, tmp_path):
    def run(seed, resume, **rest):
        model = lora_model(base, seed)
        model.add_adapter("ref", lora())
        trainer = tiny_trainer(tmp_path / str(seed), model=model, max_steps=3, **rest)
        trainer.train(resume)
        return outcome(trainer)

    whole = run(0, None, kind=transformers.Trainer)
    assert_same(run(1, tmp_path / "0/checkpoint-2"), whole)


def test_the_example_runs_and_resumes(tmp_path):
    run_example("huggingface_peft.py", tmp_path)
    first = tidemill.load(tmp_path / "checkpoint-12")["model"]
    shutil.rmtree(tmp_path / "checkpoint-12")
    run_example("huggingface_peft.py", tmp_path)
    assert_same(tidemill.load(tmp_path / "checkpoint-12")["model"], first)
