"""An `nn.Linear` that saves work when a layer is recomputed and differentiated.

Its products are operators that `torch.compile` cannot see into. So one compiled graph serves every layer,
whether or not it skips its last product, and wherever its gradients are summed.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn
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
        self.observed = False
        self._skipping = False
        self._skipped: int | None = None
        self._calls: Counter[int] = Counter()
        self._latest: int | None = None

    def recompute(self, forward: Callable[[], Result]) -> Result:
        """The first call must not be compiled."""
        if self.observed:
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
        self.observed = True
        return result

    def skips(self, linear: int) -> bool:
        return self._skipping and linear == self._skipped

    def note_call(self, linear: int) -> None:
        self._calls[linear] += 1
        # Without a gradient nothing is saved, whatever becomes of the result.
        self._latest = linear if torch.is_grad_enabled() else None

    def _note_save(self, tensor: torch.Tensor) -> torch.Tensor:
        self._latest = None
        return tensor.detach()


class AccumulatingLinear(nn.Linear):
    """Adds the weight's gradient straight into its sum, with no `.grad` in between."""

    total: GradientSum | None
    last: LastProduct
    # Names this module to the operators. As a tensor it is an input of a compiled graph, not a constant.
    ticket: torch.Tensor

    @classmethod
    def convert(cls, module: nn.Linear, total: GradientSum | None, last: LastProduct) -> None:
        number = next(_NUMBERS)
        module.__class__ = cls
        vars(module).update(total=total, last=last, ticket=torch.tensor([number], device="cpu"))
        assert isinstance(module, cls)
        _LINEARS[number] = module

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, input.shape[-1])
        output: torch.Tensor = _Product.apply(rows, self.weight, self.bias, self.ticket)
        if not torch.compiler.is_compiling():
            self.last.note_call(id(self))
        return output.view(*input.shape[:-1], output.shape[-1])


_NUMBERS = itertools.count()
_LINEARS: WeakValueDictionary[int, AccumulatingLinear] = WeakValueDictionary()


def _product(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, ticket: torch.Tensor
) -> torch.Tensor:
    linear = _LINEARS[int(ticket)]
    if linear.last.skips(id(linear)):
        return rows.new_full((len(rows), len(weight)), torch.nan)
    return functional.linear(rows, weight, bias)


def _product_backward(
    gradient: torch.Tensor, rows: torch.Tensor | None, weight: torch.Tensor, ticket: torch.Tensor
) -> torch.Tensor:
    """Returns the gradient of the rows, and given the rows, adds the weight's to its sum."""
    total = _LINEARS[int(ticket)].total
    if rows is not None and total is not None:
        total.add_product(gradient.T, rows)
    return gradient @ weight


_LIBRARY = torch.library.Library("tidemill", "DEF")
_LIBRARY.define("product(Tensor rows, Tensor weight, Tensor? bias, Tensor ticket) -> Tensor")
_LIBRARY.define("product_backward(Tensor gradient, Tensor? rows, Tensor weight, Tensor ticket) -> Tensor")
_LIBRARY.impl("product", _product, "CompositeExplicitAutograd")
_LIBRARY.impl("product_backward", _product_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tidemill::product", lambda rows, weight, *_: rows.new_empty(rows.shape[0], weight.shape[0])
)
torch.library.register_fake(
    "tidemill::product_backward",
    lambda gradient, _rows, weight, _ticket: gradient.new_empty(gradient.shape[0], weight.shape[1]),
)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        ticket: torch.Tensor,
    ) -> torch.Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight, ticket)
        context.wants_bias = bias is not None and bias.requires_grad
        output: torch.Tensor = torch.ops.tidemill.product(rows, weight, bias, ticket)
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_rows = torch.ops.tidemill.product_backward(gradient, *context.saved_tensors)
        return of_rows, None, gradient.sum(0) if context.wants_bias else None, None
