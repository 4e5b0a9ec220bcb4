import ast
import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import tidemill
from tidemill._cli import main, terminal

# ESC, BEL, CR, a newline, DEL, a C1 control, and two marks of writing direction.
NAME = "a\x1b[2J\a\r\n\x7f\x9b\u202e\u2066é"
SHOWN = r"a\x1b[2J\x07\r\n\x7f\x9b\u202e\u2066é"
UNDECODABLE = os.fsdecode(b"b\x1b\x9b\xff")


@pytest.fixture
def shown(command, monkeypatch):
    """Runs a command, checks that all it prints is text, and returns that."""
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0)

    def run(code, *arguments):
        result = command(*arguments)
        text = result.out + result.err
        assert result.code == code and text.replace("\n", "").isprintable(), text
        assert r"\x1b" in text or r"\u001b" in text
        return text

    return run


def test_inspect_verify_and_export(shown, tmp_path):
    (folder := tmp_path / NAME).mkdir()
    file = folder / f"{NAME}.tide"
    tidemill.save({NAME: torch.nn.Linear(2, 2), "other": torch.nn.Linear(2, 2)}, file)
    shutil.copy(file, folder / "0.tide")
    assert shown(0, "inspect", folder).count(SHOWN) == 5
    assert f"verifying {SHOWN}.tide" in shown(0, "verify", folder)
    assert json.loads(shown(0, "inspect", file, "--json"))["path"] == str(file)
    assert "several models" in shown(1, "export", file, tmp_path / "out")
    assert shown(0, "export", file, folder / "out", "--key", NAME).count(SHOWN) == 4
    with file.open("r+b") as damaged:
        damaged.seek(20)
        damaged.write(b"damage")
    assert f"chunk 0 of {SHOWN}/weight" in shown(1, "verify", folder)
    file.write_bytes(b"TIDEMILL")
    assert "unreadable" in shown(1, "inspect", folder)


@pytest.mark.parametrize("name", ["inspect", "verify", "export", "unpack"])
def test_a_path_that_is_not_utf_8(shown, tmp_path, name):
    (tmp_path / f"{UNDECODABLE}.tide").touch()
    out = [tmp_path / "out"] * (name in ("export", "unpack"))
    shown(1, name, tmp_path / f"{UNDECODABLE}.tide", *out)
    if name != "unpack":
        shown(1, name, tmp_path, *out)


@pytest.mark.parametrize("name", [NAME, UNDECODABLE], ids=["controls", "undecodable"])
def test_pack_and_unpack(shown, tmp_path, name):
    (folder := tmp_path / "in").mkdir()
    (folder / name).write_text("text")
    (folder / f"{name} link").symlink_to(f"{name} absent")
    assert "is left out" in shown(0, "pack", folder, tmp_path / "a.tide")
    shown(0, "inspect", tmp_path / "a.tide")
    shown(0, "pack", folder / name, tmp_path / f"{name}.tide")
    shown(0, "unpack", tmp_path / "a.tide", tmp_path / name)
    assert "exists" in shown(1, "unpack", tmp_path / "a.tide", tmp_path / name)


def test_train_and_plan(shown, train_flags, model, data, tmp_path):
    named = shutil.copytree(model, tmp_path / f"{NAME} model")
    rows = shutil.copy(data, tmp_path / f"{NAME}.jsonl")
    text = shown(0, *train_flags(model=named, data=rows, out=tmp_path / NAME, steps=1))
    assert f"tokenising {SHOWN}.jsonl" in text and f"Model: {tmp_path}/{SHOWN}/model" in text
    assert f"{SHOWN} model: " in shown(0, "plan", "--model", named, "--device", "cpu", "--tflops", 1)
    rows.write_text(json.dumps({NAME: 1, "b": 2}))
    shown(1, *train_flags(data=rows, out=tmp_path / "other"))


@pytest.mark.parametrize("name", main._COMMANDS)
def test_a_usage_error_of_any_command(shown, name):
    shown(2, name, f"--{NAME}")


def test_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with terminal.progress(NAME, 2) as update:
        update(2, NAME)
    drawn = capsys.readouterr().err
    assert drawn.count(SHOWN) >= 3 and "\x1b[2J" not in drawn and "\u202e" not in drawn


def test_the_log_messages_of_libraries(caplog):
    with terminal.escaping_libraries():
        logging.getLogger("library").warning("cannot use %s\nat all", "a\x1b[2J")
    assert caplog.messages == ["cannot use a\\x1b[2J\nat all"]


def test_commands_print_only_through_one_module():
    package = Path(tidemill.__file__).parent
    printing = {
        path.name
        for path in (*package.glob("_cli/*.py"), *package.glob("_finetune/**/*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Name) and node.id == "print"
    }
    assert printing == {"terminal.py"}
