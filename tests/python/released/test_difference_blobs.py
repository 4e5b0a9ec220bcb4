"""Blobs that were compressed against a base when differences were first released."""

from pathlib import Path

import torch

import tidemill
from released import difference_blobs

FIXTURES = Path(__file__).parents[2] / "fixtures" / "difference-blobs"


def test_blobs_decompress_over_their_bases():
    for name, (tensor, base) in difference_blobs.pairs().items():
        blob = (FIXTURES / f"{name}.blob").read_bytes()
        assert blob[4] == 2, name
        restored = tidemill.decompress(blob, base=base)
        assert torch.equal(restored.view(torch.uint8), tensor.view(torch.uint8)), name
