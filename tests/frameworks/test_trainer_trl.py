"""TRL's trainers, and bases that bitsandbytes or torchao has quantised."""

import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from frameworks.trainer_jobs import PAIRS, WORDS, save_base_for_text
from torchao.quantization import Int8WeightOnlyConfig

import tidemill
from integration_support import assert_same, run_example, run_fragment
from tidemill.integrations.trl import TidemillDPOTrainer, TidemillSFTTrainer
from tiny_peft import load_base, logits, lora, lora_model
from tiny_trainer import ARGUMENTS, outcome, saves_recorded, tiny_trainer

TEXTS = datasets.Dataset.from_list([{"text": " ".join(WORDS[at:])} for at in range(8)])
SHORT = ARGUMENTS | {"max_steps": 5, "bf16": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base_for_text(tmp_path_factory.mktemp("base"))


RUNS = {
    "sft": ("SFT", lambda base, seed: {"model": load_base(base, seed)}, {}),
    "sft-lora": ("SFT", lambda base, seed: {"model": load_base(base, seed), "peft_config": lora()}, {}),
    "dpo-synced": (
        "DPO",
        lambda base, seed: {"model": load_base(base, seed)},
        {"sync_ref_model": True, "ref_model_sync_steps": 2},
    ),
    # TRL copies an adapter that is not zero, as its reference.
    "dpo-ref-adapter": (
        "DPO",
        lambda base, seed: {"model": lora_model(base, seed, init_lora_weights=False)},
        {},
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_trl_resumes_as_its_own_trainer_goes(name, base, tmp_path):
    task, given, arguments = RUNS[name]

    def run(kind, folder, seed=0, resume=None):
        args = getattr(trl, f"{task}Config")(str(tmp_path / folder), **SHORT, **arguments)
        trainer = kind(args=args, train_dataset=TEXTS if task == "SFT" else PAIRS, **given(base, seed))
        trainer.train(resume)
        return outcome(trainer)

    ours = TidemillSFTTrainer if task == "SFT" else TidemillDPOTrainer
    expected = run(getattr(trl, f"{task}Trainer"), "plain")
    with saves_recorded() as lazy:
        assert_same(run(ours, "whole"), expected)
    assert lazy == [False, True, True]
    assert_same(run(ours, "resumed", 1, tmp_path / "whole/checkpoint-2"), expected)
    assert "TRL" in (tmp_path / "whole/README.md").read_text()
    stored = tidemill.load(tmp_path / "whole/checkpoint-2")
    assert ("ref_model" in stored) == (name == "dpo-synced")
    assert any(".ref." in each for each in stored["model"]) == (name == "dpo-ref-adapter")


QUANTISATIONS = {
    "4-bit": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "8-bit": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
}


@pytest.mark.parametrize("name", QUANTISATIONS)
def test_a_quantised_base_is_left_out_and_checked(name, base, tmp_path, command):
    def run(folder, seed=0, resume=None, source=base, **rest):
        model = load_base(source, seed, quantization_config=QUANTISATIONS[name](), device_map="cpu")
        model = peft.get_peft_model(model, lora(r=128))  # Smaller tensors get 32-bit moments.
        trainer = tiny_trainer(tmp_path / folder, model=model, max_steps=4, optim="adamw_bnb_8bit", **rest)
        trainer.train(resume)
        return trainer

    def trained(trainer):
        weights, *rest = outcome(trainer)
        return {key: each for key, each in weights.items() if "lora_" in key}, *rest

    expected = trained(run("plain", kind=transformers.Trainer))
    with saves_recorded() as lazy:
        whole = run("whole")
    assert lazy == [False, True]
    assert_same(trained(whole), expected)
    assert_same(trained(run("resumed", 1, tmp_path / "whole/checkpoint-2")), expected)
    stored = tidemill.load(tmp_path / "whole/checkpoint-4")
    assert stored["model"].keys() == expected[0].keys() and "uint8" in repr(stored["optimizer"]["state"][0])

    other = load_base(base)
    other.model.layers[0].mlp.down_proj.weight.data[0] *= -1
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(tidemill.Error, match=r"down_proj\.\S+ in \S+ is not what it was"):
        run("refused", 1, tmp_path / "whole/checkpoint-2", tmp_path / "other")

    merging = command("export", tmp_path / "whole", tmp_path / "merged")
    assert merging.code == 0 and "not quantised as" not in merging.err, merging.err
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    # 8-bit layers round their inputs too.
    torch.testing.assert_close(
        logits(merged), logits(whole.model), rtol=0, atol=2e-2 if name == "8-bit" else 1e-3
    )


def test_the_example_runs_and_resumes(base, tmp_path):
    run_example("trl_sft.py", base, tmp_path)
    first = tidemill.load(tmp_path / "checkpoint-4")["model"]
    shutil.rmtree(tmp_path / "checkpoint-4")
    run_example("trl_sft.py", base, tmp_path)
    assert_same(tidemill.load(tmp_path / "checkpoint-4")["model"], first)


def test_the_manuals_fragment_runs(base, tmp_path):
    args = trl.SFTConfig(str(tmp_path), **SHORT | {"max_steps": 1})
    run_fragment("trainer", 1, model=load_base(base), args=args, data=TEXTS, LoraConfig=peft.LoraConfig)
    assert "peft" in tidemill.load(tmp_path / "checkpoint-1")
