"""A forward for `nn.Linear` that saves work when a layer is recomputed and differentiated."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import functional

from tidemill._engine.gradients import GradientSum

Result = TypeVar("Result")


class LastProduct:
    """Skips a layer's last matrix product when recomputing, if backward has no use for its result.

    In most families that result is only added to the residual stream, and it is a quarter of the forward
    pass. The first recomputation shows whether anything is saved for backward after it. Later ones put NaNs
    in its place, so that if it were needed after all, the gradient would be refused as not finite.
    """

    def __init__(self) -> None:
        self._observed = False
        self._skipping = False
        self._skipped: int | None = None
        self._calls: Counter[int] = Counter()
        self._latest: int | None = None

    def recompute(self, forward: Callable[[], Result]) -> Result:
        if self._observed:
            try:
                self._skipping = True
                return forward()
            finally:
                self._skipping = False
        self._calls.clear()
        with torch.autograd.graph.saved_tensors_hooks(self._note_save, lambda tensor: tensor):
            result = forward()
        if self._latest is not None and self._calls[self._latest] == 1:
            self._skipped = self._latest
        self._observed = True
        return result

    def skips(self, linear: int) -> bool:
        return self._skipping and linear == self._skipped and torch.is_grad_enabled()

    def note_call(self, linear: int) -> None:
        self._calls[linear] += 1
        self._latest = linear

    def _note_save(self, tensor: torch.Tensor) -> torch.Tensor:
        self._latest = None
        return tensor.detach()


class AccumulatingLinear:
    """Adds the weight's gradient straight into its sum, with no `.grad` in between."""

    def __init__(self, module: torch.nn.Linear, total: GradientSum | None, last: LastProduct) -> None:
        self.weight = module.weight
        self.bias = module.bias
        self.total = total
        self._last = last

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, input.shape[-1])
        output: torch.Tensor = _Product.apply(
            rows, self.weight, self.bias, self.total, self._last.skips(id(self))
        )
        self._last.note_call(id(self))
        return output.view(*input.shape[:-1], output.shape[-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        total: GradientSum | None,
        skip: bool,
    ) -> torch.Tensor:
        context.save_for_backward(None if total is None else rows, weight)
        context.total = total
        if skip:
            return rows.new_full((len(rows), len(weight)), torch.nan)
        return functional.linear(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = context.saved_tensors
        if context.total is not None:
            context.total.add_product(gradient.T, rows)
        wants_rows, _, wants_bias = context.needs_input_grad[:3]
        return (
            gradient @ weight if wants_rows else None,
            None,
            gradient.sum(0) if wants_bias else None,
            None,
            None,
        )
