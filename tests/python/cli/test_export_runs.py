"""The model that `tidemill train` writes, and that `tidemill export` makes of its checkpoints."""

import json
import shutil

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PhiConfig,
)

import source_models as models
import tidemill
from cli_support import outcome, weights
from source_models import edit_json, load_whole, read_json, side_files, tensors, write_files
from tidemill._engine.hf import config_files, conversion
from tidemill._finetune.loop import Loop
from tiny_tokenizer import CHATML, tiny_tokenizer

TEMPLATE = CHATML.replace("m.role ~", "m.role | upper ~").replace("assistant", "ASSISTANT")


@pytest.fixture
def source(make_model):
    folder = make_model(eos_token_id=0)
    models.in_old_layout(folder)
    write_files(folder, {"tokenizer.model": "pieces", "special_tokens_map.json": '{"eos_token": "<|end|>"}'})
    return folder


@pytest.fixture
def export(command, tmp_path):
    def run(checkpoint, *flags, code=0):
        result = command("export", checkpoint, tmp_path / "exported", "--force", *flags)
        assert result.code == code, result.err
        run.err = result.err
        return tmp_path / "exported"

    return run


def add_tokens(folder, count):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<new{len(tokenizer) + number}>" for number in range(count)])
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def test_a_run_copies_the_sources_files_and_names_the_rest(train, source, out):
    expected = side_files(source)
    write_files(source, {"optimizer.pt": "", "onnx/model.onnx": ""})
    assert f"not copied from {source}: onnx, optimizer.pt" in train(model=source, steps=1).err
    found = side_files(out / "model")
    assert json.loads(found.pop("config.json")) == json.loads(expected.pop("config.json")) | {
        "torch_dtype": "float32"
    }
    assert found == expected


def test_any_step_exports_as_the_end_did_when_only_a_checkpoint_is_left(train, export, source, out, tmp_path):
    write_files(tmp_path, {"chat.jinja": TEMPLATE})
    write_files(source, {"additional_chat_templates/tool_use.jinja": "tools"})
    edit_json(source / "generation_config.json", eos_token_id=2)
    train(model=source, steps=2, save_every=1, chat_template=tmp_path / "chat.jinja")
    assert AutoTokenizer.from_pretrained(out / "model").chat_template == {
        "default": TEMPLATE,
        "tool_use": TEMPLATE,
    }
    assert GenerationConfig.from_pretrained(out / "model").eos_token_id == [2, 0]
    expected, last = side_files(out / "model"), weights(out / "model")
    moved = (out / "checkpoints").rename(tmp_path / "moved")
    for folder in (source, out):
        shutil.rmtree(folder)
    for step in (1, 2):
        exported = export(moved, "--step", step)
        assert side_files(exported) == expected and (weights(exported) == last) == (step == 2)
        assert "warning" not in export.err


def test_another_tokenizer_replaces_the_whole_of_the_sources(train, export, source, out, tmp_path):
    write_files(tmp_path, {"chat.jinja": TEMPLATE})
    train(model=source, steps=1, chat_template=tmp_path / "chat.jinja")
    other = tiny_tokenizer()
    other.eos_token = "<s>"
    other.save_pretrained(tmp_path / "other")
    exported = export(out, "--tokenizer", tmp_path / "other", "--dtype", "bf16")
    tokenizer = AutoTokenizer.from_pretrained(exported)
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<s>", TEMPLATE)
    assert not (exported / "tokenizer.model").exists()
    assert read_json(exported / "config.json")["torch_dtype"] == "bfloat16"


def test_a_vision_tower_is_found_or_its_loss_is_announced(train, export, model, out, tmp_path, monkeypatch):
    models.save_qwen3_5(source := tmp_path / "source")
    tiny_tokenizer().save_pretrained(source)
    train(model=source, steps=1)
    load_whole(AutoModelForImageTextToText, out / "model")
    whole, moved = weights(out / "model"), source.rename(tmp_path / "moved")
    assert weights(export(out)) == whole
    shutil.rmtree(out / "model")
    assert weights(export(out, "--model", moved)) == whole
    export(out, "--model", model, code=1)
    assert "lacks the untrained tensors" in export.err
    load_whole(AutoModelForCausalLM, export(out))
    assert "the language model alone" in export.err and "--model" in export.err

    run = Loop.run
    monkeypatch.setattr(Loop, "run", lambda *arguments: shutil.rmtree(moved) or run(*arguments))
    assert "the language model alone" in train(model=moved, steps=1).err
    assert weights(out / "model") == weights(tmp_path / "exported")


def test_an_engines_checkpoint_finds_its_source_or_names_the_flag(export, make_model, source, tmp_path):
    tidemill.save(tidemill.Engine.from_pretrained(source, device="cpu"), file := tmp_path / "engine.tide")
    expected = side_files(export(file))
    assert json.loads(expected["config.json"])["rope_theta"] == 100000 and "tokenizer.model" in expected
    moved = source.rename(tmp_path / "moved")
    assert AutoModelForCausalLM.from_pretrained(export(file)).config.rope_parameters["rope_theta"] == 100000
    assert "--model NAME|DIR" in export.err and "--tokenizer NAME|DIR" in export.err
    assert side_files(export(file, "--model", moved)) == expected
    export(file, "--model", make_model(), code=1)
    assert "rope_theta is 10000.0 here, 100000 in the checkpoint" in export.err


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": [9, 5]}, {"eos_token_id": [9, 5]}),
        ({"eos_token_id": 9, "top_k": 3, "_from_model_config": True}, {"eos_token_id": [9, 5], "top_k": 3}),
        ({}, {"eos_token_id": [2, 5]}),
        (None, {"eos_token_id": [2, 5], "bos_token_id": 1, "do_sample": True}),
    ],
)
def test_missing_stop_tokens_are_added_to_the_sources(generation, expected):
    config = {"do_sample": True, "eos_token_id": None, "text_config": {"eos_token_id": 2, "bos_token_id": 1}}
    given = {"config.json": config, "generation_config.json": generation}
    files = {name: json.dumps(value).encode() for name, value in given.items() if value is not None}
    found = config_files.with_stop_tokens(files, [5])
    assert json.loads(found["generation_config.json"]) == expected
    assert (found == files) == (generation == expected)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_grow_the_embeddings_and_the_head(train, export, make_model, out, tied):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    source = make_model(PhiConfig(vocab_size=320, tie_word_embeddings=tied, **sizes))
    models.add_tensors(source, {"lm_head.bias": torch.rand(320), "mtp.head.weight": torch.rand(320, 2)})
    rows = add_tokens(source, 50)
    frozen = ["*embed_tokens*", "lm_head*"]
    assert f"grow from 320 to {rows} rows" in train(model=source, steps=1, freeze=frozen).err
    after = tensors(out / "model")
    by_token = {key: value for key, value in tensors(source).items() if len(value) == 320}
    assert len(by_token) == 4 - tied
    for key, old in by_token.items():
        torch.testing.assert_close(after[key], torch.cat([old, *[old.mean(0, keepdim=True)] * (rows - 320)]))
    assert AutoModelForCausalLM.from_pretrained(out / "model").lm_head.weight.shape == (rows, 32)
    assert side_files(export(out)) == side_files(out / "model")


def test_the_plan_counts_the_new_rows(train, make_model):
    add_tokens(source := make_model(), 20_000)
    assert "1.32M parameters" in train(model=source, steps=1).err


@pytest.mark.parametrize("added", [1, 50])
def test_a_resume_keeps_its_size_and_reads_no_pretrained_weights(
    train, make_model, out, tmp_path, monkeypatch, added
):
    rows = max(add_tokens(source := make_model(), added), 320)
    train(model=source, steps=2, out=tmp_path / "unbroken")
    train(model=source, steps=1)
    add_tokens(source, 60)
    monkeypatch.delattr(conversion.Pretrained, "__iter__")
    assert "grow from" not in train(model=source, steps=2).err
    assert read_json(out / "model/config.json")["vocab_size"] == rows
    assert outcome(out) == outcome(tmp_path / "unbroken")


def test_a_file_that_only_an_earlier_export_had_is_not_taken_for_the_users(train, source, out):
    train(model=source, steps=1)
    (source / "tokenizer.model").unlink()
    train(model=source, steps=2)
    assert not (out / "model/tokenizer.model").exists() and not (out / "model.old1").exists()
