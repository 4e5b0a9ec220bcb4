"""Sums each parameter's gradient over the micro-batches, in float32, at its place in a block's slot."""

from functools import cache
from itertools import pairwise

import torch
from torch import nn


@cache
def has_wide_products(device: torch.device) -> bool:
    """Whether a product of bfloat16 can add into float32, as from PyTorch 2.8 on Ampere and later GPUs."""
    ones = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
    total = torch.full_like(ones, torch.nan, dtype=torch.float32)
    try:
        for beta in (0, 1):
            torch.addmm(total, ones, ones, torch.float32, beta=beta, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 32).all())


class GradientSum:
    """The first term overwrites what was there, which saves a pass to clear it and one to read the zeros."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self.empty = True

    def add(self, term: torch.Tensor) -> None:
        if self.empty:
            self.values.copy_(term)
        else:
            self.values.add_(term)
        self.empty = False

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        beta = 0 if self.empty else 1  # With beta 0, old NaNs are not read.
        if left.dtype == self.values.dtype:
            self.values.addmm_(left, right, beta=beta)
        elif has_wide_products(left.device):
            torch.addmm(self.values, left, right, torch.float32, beta=beta, out=self.values)
        else:
            self.add(left @ right)
        self.empty = False

    def take_grad(self, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            self.add(gradient)


class BlockGradient:
    """`sums` is `slot` itself where that is float32, and otherwise is rounded into it at the end."""

    def __init__(self, slot: torch.Tensor, sums: torch.Tensor) -> None:
        self._slot = slot
        self._sums = sums
        self._members: list[tuple[nn.Parameter, GradientSum]] = []
        self._ends: dict[int, int] = {}

    def attach(self, parameter: nn.Parameter, start: int) -> GradientSum:
        end = self._ends[start] = start + parameter.numel()
        total = GradientSum(self._sums[start:end].view(parameter.shape).data)
        parameter.register_post_accumulate_grad_hook(total.take_grad)
        self._members.append((parameter, total))
        return total

    def begin(self) -> None:
        for parameter, total in self._members:
            total.empty = True
            parameter.grad = None  # An interrupt can come between autograd and our hook.

    def sums(self) -> list[torch.Tensor]:
        """Each parameter's sum so far, which is cleared if it has had no term."""
        return [total.values.zero_() if total.empty else total.values for _, total in self._members]

    def end(self) -> None:
        self.sums()
        # The padding after a tensor counts in the norm, and another layer's gradient may have been there.
        for start, following in pairwise([*sorted(self._ends), len(self._sums)]):
            if self._ends[start] < following:
                self._sums[self._ends[start] : following].zero_()
        if self._sums is not self._slot:
            self._slot.copy_(self._sums)


def block_gradients(slots: list[torch.Tensor]) -> list[BlockGradient]:
    """In bfloat16, what lies outside the layers gets float32 sums of its own, and the layers share theirs."""
    outer, *layers = slots
    if outer.dtype == torch.float32:
        return [BlockGradient(slot, slot) for slot in slots]
    has_wide_products(outer.device)  # Now, since in a step the lack of memory could pass for a no.
    shared = outer.new_empty(max(map(len, layers)), dtype=torch.float32)
    sums = [torch.empty_like(outer, dtype=torch.float32), *(shared[: len(layer)] for layer in layers)]
    return list(map(BlockGradient, slots, sums))
