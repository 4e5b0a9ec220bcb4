"""Blobs, archives and files from C++ that version 1 wrote."""

import hashlib
import os

import pytest
import torch
from safetensors.torch import load_file

import tidemill
from released import version_1 as v1


@pytest.mark.parametrize("codec", v1.CODECS)
def test_blobs_decompress(codec):
    for name, tensor in v1.blob_tensors().items():
        blob = (v1.FIXTURES / f"blobs/{name}.{codec}").read_bytes()
        assert v1.digest({name: tidemill.decompress(blob)}) == v1.digest({name: tensor})


def test_a_file_from_cpp_loads_as_a_dict():
    loaded = tidemill.load(v1.FIXTURES / "cpp.tide")
    assert v1.digest(loaded) == v1.digest({"layer/weight": torch.tensor([[1.0, 2, 3], [4, 5, 6]])})


def describe(path):
    if path.is_symlink():
        return {"target": os.readlink(path)}
    facts = {"mode": path.stat().st_mode, "modified": path.stat().st_mtime}
    return facts | ({"sha256": hashlib.sha256(path.read_bytes()).hexdigest()} if path.is_file() else {})


def test_an_archive_unpacks_byte_for_byte(expected, tmp_path):
    out = tmp_path / "out"
    v1.command_json("unpack", v1.FIXTURES / "archive.tide", out)
    assert {str(path.relative_to(out)): describe(path) for path in out.rglob("*")} == expected["archive"]
    assert v1.digest(load_file(out / "inner/link")) == v1.digest(v1.blob_tensors())
    assert torch.equal(torch.load(out / "inner/optimizer.pt")["moment"], v1.noise(16, 64))


def test_the_commands_read_every_file_and_checkpoint():
    folders = [path.parent for path in v1.FIXTURES.rglob("manifest.tide")]
    paths = [*v1.FIXTURES.glob("*.tide"), v1.FIXTURES / "lightning.ckpt", *folders]
    assert len(paths) == 15, "a fixture is missing"
    for path in paths:
        assert [each["status"] for each in v1.command_json("verify", path)["checked"]] == ["ok"]
        assert v1.command_json("inspect", path)["raw_bytes"] > 0
