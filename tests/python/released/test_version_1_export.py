"""`tidemill export` of runs that version 1 wrote, whose checkpoints keep none of the source's files."""

import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from cli_support import weights
from released import version_1 as v1
from source_models import edit_json, read_json, side_files, tensors
from tidemill._finetune import old_runs
from tiny_tokenizer import tiny_tokenizer


@pytest.fixture
def folder(copy_of):
    return copy_of("train")


def export(run, *flags, code=0):
    result = v1.command("export", run, run.parent / "exported", "--force", *flags)
    assert result.code == code, result.err
    return run.parent / "exported", result.err


def set_flags(run, **changes):
    edit_json(run / "run.json", flags=read_json(run / "run.json")["flags"] | changes)


def test_a_moved_run_exports_as_its_end_does_from_any_working_directory(folder):
    exported, said = export(folder / "killed")
    v1.command_json(*v1.train_flags(folder, "killed"))
    assert side_files(exported) == side_files(folder / "killed/model") and "warning" not in said


def test_an_old_step_keeps_its_template_when_the_run_goes_on_with_another(folder):
    expected = side_files(export(folder / "killed")[0])
    for steps in (5, 6):
        changes = ["--steps", steps, "--keep", 9, "--chat-template", "builtin", "--accept-changes"]
        v1.command_json(*v1.train_flags(folder, "killed"), *changes)
    assert side_files(export(folder / "killed", "--step", 4)[0]) == expected
    assert side_files(export(folder / "killed")[0]) != expected


def test_a_source_that_has_moved_is_named_with_a_flag(folder):
    expected = side_files(export(folder / "killed")[0])
    (folder / "model").rename(moved := folder / "moved")
    (folder / "model").mkdir()
    assert "--model NAME|DIR" in export(folder / "killed")[1]
    assert side_files(export(folder / "killed", "--model", moved)[0]) == expected
    assert "its weights differ" in export(folder / "killed", "--model", folder / "finished/model", code=1)[1]


def test_without_its_source_a_finished_run_still_has_a_tokenizer(folder):
    expected = AutoTokenizer.from_pretrained(folder / "model")
    for file in (folder / "model").iterdir():
        file.unlink()
    exported, _ = export(folder / "finished")
    found = AutoTokenizer.from_pretrained(exported)
    assert (found.get_vocab(), found.chat_template) == (expected.get_vocab(), expected.chat_template)
    assert weights(exported) == weights(folder / "finished/model")
    assert AutoModelForCausalLM.from_pretrained(exported).state_dict().keys() >= tensors(exported).keys()


def test_a_template_among_the_flags_is_found_or_asked_for(folder):
    set_flags(run := folder / "killed", chat_template="chat.jinja")
    assert "--chat-template" in export(run, code=1)[1]
    for name, flags in (("other.jinja", ["--chat-template", folder / "other.jinja"]), ("chat.jinja", [])):
        (folder / name).write_text(template := "{{ messages }}" + name)
        assert AutoTokenizer.from_pretrained(export(run, *flags)[0]).chat_template == template


def test_the_plain_template_is_known_from_the_token_cache(folder):
    (folder / "model/chat_template.jinja").unlink()
    (cache,) = folder.glob("killed/cache/*")
    cache.write_bytes(cache.read_bytes().replace(b'"plain_template": false', b'"plain_template":  true'))
    tokenizer = AutoTokenizer.from_pretrained(export(folder / "killed")[0])
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False).endswith("User:\nHi\n\n")
    shutil.rmtree(cache.parent)
    assert "no longer shows which chat template" in export(folder / "killed")[1]


def test_the_token_that_ends_a_turn_comes_from_the_template():
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<s>"
    assert old_runs._end_of_turn(tokenizer) == tokenizer.convert_tokens_to_ids("<|end|>")
