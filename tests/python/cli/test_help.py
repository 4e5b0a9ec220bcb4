import re
from dataclasses import fields

import pytest

from tidemill._finetune.options import Options


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_train_lists_each_flag_once_under_its_heading(command, flag):
    result = command("train", flag)
    assert (result.code, result.err) == (0, "")
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", result.out, re.M)
    listed = [(name, title) for title, text in sections for name in re.findall(r"^  --([\w-]+)", text, re.M)]
    names = ["config", "json", *(field.name.replace("_", "-") for field in fields(Options))]
    assert sorted(name for name, _ in listed) == sorted(names)
    assert {
        ("out", "Basics"),
        ("chat-template", "Data"),
        ("micro-batch-size", "Steps and batches"),
        ("weight-decay", "Optimisation"),
        ("eval-every", "Evaluation"),
        ("keep", "Checkpoints and resume"),
        ("staging-memory", "Device and memory"),
        ("json", "Logging"),
    } <= set(listed)


def test_brackets_are_not_taken_for_markup(command):
    assert "[default: at the end]" in " ".join(command("train", "--help").out.split())
