"""A stored checkpoint of step 2 of a Trainer's LoRA run, beside its base."""

import json
import shutil

import peft
import pytest
from transformers import AutoModelForCausalLM

from released import trainer_peft
from released import version_1 as v1
from released.tolerance import close_to

FIXTURES = v1.FIXTURES.with_name("trainer-peft")
LOSSES = json.loads((FIXTURES / "losses.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def test_it_resumes():
    trainer = trainer_peft.trainer(seed=1)
    trainer.train(resume_from_checkpoint=True)
    assert trainer_peft.losses(trainer) == close_to(LOSSES)


def test_it_exports_merged_and_alone(command):
    assert command("export", "run", "merged/").code == 0
    assert command("export", "run/checkpoint-2", "adapter/", "--adapter").code == 0
    merged = AutoModelForCausalLM.from_pretrained("merged")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
    assert [trainer_peft.loss_of(merged), trainer_peft.loss_of(adapted)] == close_to([LOSSES[2]] * 2)
