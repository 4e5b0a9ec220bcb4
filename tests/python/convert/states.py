"""States to convert, and a comparison that also tells types, order, bits and ties apart."""

import argparse
import math
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool),
    *(torch.complex64, torch.complex128, torch.uint8, torch.int8, torch.uint16, torch.int64),
]


def tensors():
    """What all three formats hold."""
    torch.manual_seed(0)
    big = torch.randn(40, 300)
    return {
        "dtypes": {str(dtype)[6:]: (torch.rand(3, 5) * 9).round().to(dtype) for dtype in DTYPES},
        "scalar": torch.tensor(-0.0),
        "empty": [torch.zeros(0), torch.zeros(3, 0, 2, dtype=torch.bfloat16)],
        "transposed": torch.randn(70, 50).t(),
        "views": [big[3], big[10:30:2, 5:205]],
        "expanded": torch.randn(3).expand(2000, 3),
        "conjugated": torch.randn(3, dtype=torch.complex64).conj(),
        "plain": [1, 2**70, math.inf, None, True, "é", b"\xff", 1j, (torch.float16, torch.Size([2]))],
    }


def everything():
    """What DCP would change as well. torch.load(weights_only=True) reads it."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return tensors() | {
        "model": model.state_dict(),
        "parameters": (model[0].weight, nn.Parameter(torch.ones(2), requires_grad=False)),
        "keys": {1: "a", "1": "b", (2, 3): Counter({4: 1}), None: {}},
        "set": {1, 2},
        "sparse": torch.eye(3).to_sparse(),
    }


def harmless():
    """What needs weights_only=False in PyTorch."""
    return {
        "numpy": np.random.RandomState(3).get_state(),
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array(["ab"]), np.zeros(0, np.int8)],
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), device=torch.device("cuda:1")),
        "version": torch.__version__,
    }


def assert_identical(found, expected, path=""):
    assert type(found) is type(expected), path
    if isinstance(expected, torch.Tensor):
        labels = [(x.dtype, x.shape, x.layout, x.requires_grad) for x in (found, expected)]
        assert labels[0] == labels[1] and bits(found) == bits(expected), path
    elif isinstance(expected, np.ndarray):
        assert found.dtype == expected.dtype and np.array_equal(found, expected), path
    elif isinstance(expected, dict):
        assert list(found) == list(expected), path
        for key in expected:
            assert_identical(found[key], expected[key], f"{path}/{key}")
        if isinstance(expected, OrderedDict):
            assert vars(found) == vars(expected), path
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_identical(*pair, f"{path}/{index}")
    else:
        assert found == expected, path


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().contiguous()
    return dense.view(-1).view(torch.uint8).tolist() if dense.numel() else []


class Model(nn.Module):
    """Its embedding is tied, and its sizes do not divide among ranks."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(7, 6), nn.Linear(6, 7, bias=False)
        self.body = nn.Sequential(
            nn.Linear(6, 1), nn.Tanh(), nn.Linear(1, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        )
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def training(model):
    decayed = [each for each in model.parameters() if each.dim() > 1]
    others = [each for each in model.parameters() if each.dim() == 1]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0.0}], lr=0.05)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    """Returns the weights."""
    model, tokens = state["model"], torch.arange(7)
    for _ in range(steps):
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return [bits(getattr(each, "full_tensor", each.detach)()) for each in model.parameters()]
