"""Models that transformers 4.57 published are trained here, and their exports are loaded there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import old_side
import pytest
import torch

from tidemill import Engine
from tidemill._cli.main import main

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:.*Its only check")
every_family = pytest.mark.parametrize("family", old_side.FAMILIES)


def under_4_57(action, folder):
    path = os.pathsep.join(str(ROOT / each) for each in ("build/transformers-4", "tests/python"))
    command = [sys.executable, old_side.__file__, action, folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    under_4_57("publish", root)
    (data := root / "data.jsonl").write_text(json.dumps({"prompt": "the tide", "completion": "turns"}))
    for family in old_side.FAMILIES:
        source, run = root / family / "source", root / family / "run"
        Engine.from_pretrained(source, device="cpu").save_pretrained(root / family / "untrained")
        flags = ["--model", source, "--data", data, "--out", run, "--steps", 2, "--save-every", 1]
        assert main(["train", *map(str, flags), "--lr", "0.01", "--device", "cpu"]) == 0
        assert main(["export", str(run), str(root / family / "step-1"), "--step", "1"]) == 0
    under_4_57("observe", root)
    return root


def assert_same(found, expected, tolerance):
    torch.testing.assert_close(found.pop("logits"), expected.pop("logits"), rtol=0, atol=tolerance)
    assert found == expected


@every_family
def test_an_untrained_export_is_its_source(root, family):
    found, expected = (torch.load(root / family / name / "observed.pt") for name in ("untrained", "source"))
    assert_same(found, expected, 0)


@every_family
@pytest.mark.parametrize("name", ["run/model", "step-1"])
def test_a_trained_export_is_the_same_under_both_versions(root, family, name):
    old, source = (torch.load(root / family / each / "observed.pt") for each in (name, "source"))
    assert old["ids"] == source["ids"] and old["special"]["eos"] in old["stops"]
    assert not torch.allclose(old["logits"][..., :320], source["logits"], atol=0.01)
    assert_same(old, old_side.observe(root / family / name), 1e-4)
