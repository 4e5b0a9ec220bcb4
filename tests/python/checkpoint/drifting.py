"""A state whose weights move a little at each step, as in a fine-tune."""

import torch


def state_at(step, rows=64):
    fixed, fresh = torch.Generator().manual_seed(0), torch.Generator().manual_seed(step + 1)
    weight = torch.randn(rows, 256, generator=fixed) + 1e-5 * torch.randn(rows, 256, generator=fresh)
    return {
        "model": {"weight": weight, "frozen": torch.randn(rows, 256, generator=fixed).bfloat16()},
        "optimizer": {"exp_avg": torch.randn(rows, 256, generator=fresh)},
        "step": step,
    }


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.tide"))
