"""A small training run, and comparisons to the bit."""

import threading
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

import tidemill
from tidemill import _core

OPTIMIZERS = {
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "foreach": lambda parameters: torch.optim.AdamW(parameters, foreach=True),
    "plain": lambda parameters: torch.optim.AdamW(parameters, foreach=False),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "nadam": lambda parameters: torch.optim.NAdam(parameters),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters),
}


def make_state(optimizer="plain", device="cpu", width=48, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 3))
    model.unused = nn.Parameter(torch.ones(5))
    opt = OPTIMIZERS[optimizer](model.to(device).parameters())
    return {
        "model": model,
        "optimizer": opt,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5]),
        "scaler": torch.amp.GradScaler(device, growth_interval=2),
        "gradients": tidemill.Gradients(model),
        "rng": tidemill.RngState(),
        "progress": {"batches": 0, "losses": []},
    }


def train(state, batches=2):
    """Each second batch ends with an optimizer step."""
    model, scaler, progress = state["model"], state["scaler"], state["progress"]
    for _ in range(batches):
        loss = model(torch.randn(8, model[0].in_features, device=model.unused.device)).square().mean()
        scaler.scale(loss).backward()
        progress["losses"].append(loss.item())
        progress["batches"] += 1
        if progress["batches"] % 2 == 0:
            scaler.step(state["optimizer"])
            scaler.update()
            state["optimizer"].zero_grad()
            state["scheduler"].step()


def fingerprint(value):
    """Equal for two values only if their types, keys and bits are."""
    if hasattr(value, "state_dict"):
        return fingerprint(value.state_dict())
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg().reshape(-1).clone()
        data = bytes(
            dense.contiguous().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        )
        return type(value), value.layout, value.dtype, tuple(value.shape), value.requires_grad, data
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [fingerprint(item) for item in value]
    return type(value), hex(value) if type(value) is int else repr(value)


class Stuck:
    """A group of one rank that holds up the writer, so that nothing is read before a test allows it."""

    rank = 0

    def __init__(self):
        self.go = threading.Event()

    def gather(self, message):
        return [message]

    def broadcast(self, message):
        self.go.wait(60)
        return message


@contextmanager
def held(ckpt):
    stuck = Stuck()
    ckpt._group = lambda: _core.Group(stuck)
    try:
        yield stuck.go.set
    finally:
        stuck.go.set()


def trusting(ckpt):
    """Skips probation, so that even the first save is lazy."""
    ckpt._saver._probation.cleared = lambda names: True
    return ckpt


def flip(path, at=60):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
