"""A stored archive of version 2, with differences, an unchanged tensor and some that stand alone."""

import json

from released import version_1 as v1

FIXTURES = v1.FIXTURES.with_name("packed-over-a-base")
ARCHIVE, BASE = FIXTURES / "tuned.tide", FIXTURES / "base.safetensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_unpacks_byte_for_byte(command, tmp_path):
    assert command("unpack", ARCHIVE, tmp_path / "out", "--base", BASE).code == 0
    assert contents(tmp_path / "out") == contents(FIXTURES / "tuned")


def test_it_verifies_and_needs_four_tensors(command):
    assert command("verify", ARCHIVE).code == command("verify", ARCHIVE, "--base", BASE).code == 0
    assert json.loads(command("inspect", ARCHIVE, "--json").out)["base"]["tensors"] == 4
