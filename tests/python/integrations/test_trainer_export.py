import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tidemill
from integration_support import assert_same
from tiny_tokenizer import tiny_tokenizer
from tiny_trainer import ROWS, tiny_model, tiny_trainer

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def tagger():
    """Its config still names the class that it was published as."""
    config = transformers.BertConfig(**SIZES, num_labels=64, architectures=["BertForMaskedLM"])
    return transformers.BertForTokenClassification(config)


def experts():
    """Its files hold each expert by itself, and the model fuses them."""
    config = transformers.MixtralConfig(**SIZES, num_local_experts=2, experts_implementation="eager")
    return transformers.MixtralForCausalLM(config)


def translator():
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("make", [tiny_model, tagger, experts, translator])
def test_an_export_is_what_save_model_writes(make, tmp_path, command):
    trainer = tiny_trainer(tmp_path / "run", model=make(), max_steps=1)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert command("export", tmp_path / "run/checkpoint-1", f"{tmp_path}/out/").code == 0
    folders = tmp_path / "out", tmp_path / "saved"
    assert_same(*(load_file(each / "model.safetensors") for each in folders))
    assert_same(*(json.loads((each / "config.json").read_text()) for each in folders))
    assert_same(type(trainer.model).from_pretrained(folders[0]).state_dict(), trainer.model.state_dict())


def test_the_flags_choose_the_step_the_dtype_and_the_template(tmp_path, command):
    run, out = tmp_path / "run", tmp_path / "out"
    given = {"processing_class": tiny_tokenizer(), "data_collator": transformers.default_data_collator}
    tiny_trainer(run, max_steps=4, given=given).train()
    (template := tmp_path / "mine.jinja").write_text("{{ messages }}", encoding="utf-16")
    assert (
        command("export", run, out, "--step", 2, "--dtype", "bfloat16", "--chat-template", template).code == 0
    )
    expected = {name: each.bfloat16() for name, each in tidemill.load(run / "checkpoint-2")["model"].items()}
    assert_same(dict(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()), expected)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "{{ messages }}"
    assert not list(out.glob("train*")) + list(out.glob("*tide*"))
    assert "no checkpoint of step 3" in command("export", run, out, "--step", 3).err
    assert "holds no adapter" in command("export", run, out, "--adapter", "--force").err
    assert command("export", run, tmp_path / "one.safetensors").code == 0
    assert_same(load_file(tmp_path / "one.safetensors"), dict(tidemill.load(run / "checkpoint-4")["model"]))
    assert command("verify", run).code == command("inspect", run).code == 0


def test_a_checkpoint_of_version_1_exports_though_it_names_no_class(tmp_path, command):
    run = shutil.copytree(
        Path(__file__).parents[2] / "fixtures/version-1/trainer-rolled-back", tmp_path / "run"
    )
    done = json.loads(command("export", run, tmp_path / "out", "--json").out)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.architectures == [type(model).__name__]
    assert_same(dict(model.state_dict()), dict(tidemill.load(done["source"])["model"]))


def test_a_model_that_is_not_transformers_exports_its_weights(tmp_path, command):
    class Own(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).sum()}

    trainer = tiny_trainer(tmp_path / "run", model=Own(64, len(ROWS)), max_steps=1)
    trainer.train()
    assert "no config.json" in command("export", tmp_path / "run", tmp_path / "out").err
    assert_same(load_file(tmp_path / "out/model.safetensors"), dict(trainer.model.state_dict()))


def test_a_models_own_code_is_exported_with_it(tmp_path, command, monkeypatch):
    source = "import transformers\n\nclass Mine(transformers.LlamaForCausalLM): ...\n"
    (tmp_path / "modeling_mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("modeling_mine").Mine
    kind.register_for_auto_class("AutoModelForCausalLM")
    trainer = tiny_trainer(tmp_path / "run", model=kind(tiny_model().config), max_steps=1)
    trainer.train()
    assert command("export", tmp_path / "run", tmp_path / "out").code == 0
    assert (tmp_path / "out/modeling_mine.py").read_text() == source
    assert_same(kind.from_pretrained(tmp_path / "out").state_dict(), trainer.model.state_dict())
