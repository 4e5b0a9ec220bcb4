"""Stored Engine states of version 2. Each is restored with its base in another folder."""

import json
import shutil

import pytest
import torch
import transformers

import tidemill
from released import over_a_base
from released import version_1 as v1
from released.over_a_base import ENGINES, FIXTURES
from released.tolerance import close_to

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_restores_to_the_bit_and_trains_on(name, tmp_path):
    state = tidemill.load(FIXTURES / name / "engine.tide")
    assert state["version"] == 2
    engine = over_a_base.engine(FIXTURES / name / "base", name)
    engine.load_state_dict(state)
    assert json.loads(engine.state_dict()["base"])["digests"] == json.loads(state["base"])["digests"]
    tidemill.save(engine, tmp_path / "again")
    assert v1.engine_digests(tidemill.load(tmp_path / "again")) == EXPECTED[name]["digests"]
    losses = [engine.step(v1.engine_batches(step)).loss for step in (4, 5, 6)]
    assert losses == close_to(EXPECTED[name]["losses"])


@pytest.mark.parametrize("name", ENGINES)
def test_a_state_exports_as_the_model_that_was_trained(name, tmp_path):
    base = FIXTURES / name / "base"
    v1.command_json("export", FIXTURES / name / "engine.tide", tmp_path / "model", "--model", base)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    model.config.output_router_logits = False  # `evaluate` leaves out the router's loss.
    assert model(**v1.engine_batches(0)[0]).loss.item() == close_to(EXPECTED[name]["evaluated"])


def test_a_lora_run_goes_on(copy_of, tmp_path):
    out = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    assert v1.command_json(*over_a_base.train_flags(copy_of("train"), out, 6))["resumed_from"] == 3
    assert [line["loss"] for line in v1.metrics(out)] == close_to(EXPECTED["run"]["losses"])
