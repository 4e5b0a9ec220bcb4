"""Every release must open what version 1 stored. Never write tests/fixtures/version-1 again."""

import collections
import re
from pathlib import Path

import numpy as np
import torch

import tidemill
from checkpoint.training import fingerprint
from released.version_1 import FIXTURES, noise

ROOT = Path(__file__).parents[3]


def values():
    """Each kind of node, and each method of chunk."""
    scale = (1 << torch.arange(64) % 13)[:, None] * (1 << torch.arange(96) % 7)
    tied = noise(5)
    return {
        "moment": noise(64, 96) * scale,
        "weight": torch.nn.Parameter(noise(40, 64).bfloat16()),
        "zeros": torch.zeros(600, 500),
        "repeats": torch.arange(4000) % 50,
        "tied": (tied, tied),
        "sparse": torch.eye(3).to_sparse(),
        "numpy": [np.arange(4, dtype="i2"), np.array(["a", "bc"]), np.float32(1.5)],
        "plain": [None, True, -7, 2**70, 0.1, float("-inf"), 1j, "é", b"\0", b"ab" * 600, torch.Size([2])],
        "keys": collections.OrderedDict({1: collections.Counter("aab"), (2, b"k"): {}}),
    }


def objects():
    model = torch.nn.BatchNorm1d(2)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)}


def test_a_file_loads():
    assert fingerprint(tidemill.load(FIXTURES / "values.tide")) == fingerprint(values())


def test_a_checkpoint_of_two_ranks_restores():
    state = objects() | {"sharded": torch.zeros(7, 3), "replicated": torch.zeros(4), "rank": None}
    assert tidemill.Checkpointer(FIXTURES / "run").restore(state) == 12
    assert state["model"].weight.tolist() == [0.5, 0.5]
    assert state["optimizer"].state[state["model"].bias]["momentum_buffer"].tolist() == [1, 1]
    assert torch.equal(state["sharded"], noise(7, 3))
    assert torch.equal(state["replicated"], noise(4))
    assert (state["rank"], tidemill.load(FIXTURES / "run", rank=1)["rank"]) == (0, 1)


def test_the_example_in_the_specification_loads(tmp_path):
    listing = (ROOT / "docs/format.md").read_text().split("### A file, byte by byte")[1].split("```")[1]
    (tmp_path / "f").write_bytes(
        bytes.fromhex(" ".join(re.findall(r"^((?:[0-9a-f]{2} ?)+)(?:  |$)", listing, re.M)))
    )
    assert fingerprint(tidemill.load(tmp_path / "f")) == fingerprint({"w": torch.ones(2, 3)})
