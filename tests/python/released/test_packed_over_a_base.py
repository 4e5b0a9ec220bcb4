"""A stored archive of version 2, with differences, an unchanged tensor and some that stand alone."""

from released import version_1 as v1

FIXTURES = v1.FIXTURES.with_name("packed-over-a-base")
ARCHIVE, BASE = FIXTURES / "tuned.tide", FIXTURES / "base.safetensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_unpacks_byte_for_byte(command, tmp_path):
    assert command("unpack", ARCHIVE, tmp_path / "out", "--base", BASE).code == 0
    assert contents(tmp_path / "out") == contents(FIXTURES / "tuned")
