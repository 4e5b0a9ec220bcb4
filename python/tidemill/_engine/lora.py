"""Low-rank adapters (LoRA): their factors, and how they enter a layer's computation, as they do in PEFT.

A linear layer gets a side path. Fused experts have no place for one, so their adapter is merged into a copy
of the weight before the layer runs, and the copy's gradient is projected back onto the factors.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Target(NamedTuple):
    """One adapted weight. Checkpoints store these fields, so docs/layouts.md specifies them."""

    weight: str
    rank: int
    scale: float
    dropout: float
    # Whether the weight is [..., in, out], and not [..., out, in].
    transposed: bool
    # Whether it is merged into the weight, as for PEFT's `target_parameters`.
    merged: bool

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def names(self) -> tuple[str, str]:
        """Of the factors A, [experts * rank, in], and B, [out, rank * experts]."""
        if self.merged:
            return f"{self.weight}_lora_A", f"{self.weight}_lora_B"
        return f"{self.module}.lora_A.weight", f"{self.module}.lora_B.weight"

    def factors(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Batches of matrices whose product has the weight's shape, with one expert if it has none."""
        a, b = a.view(-1, self.rank, a.shape[1]), b.view(len(b), self.rank, -1).permute(2, 0, 1)
        return (a.mT, b.mT) if self.transposed else (b, a)

    def merge(self, weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        (weight if weight.dim() == 3 else weight[None]).baddbmm_(*self.factors(a, b), alpha=self.scale)


def add_factors(model: nn.Module, target: Target) -> None:
    """As parameters on the meta device, under `target.names`."""
    weight, module = model.get_parameter(target.weight), model.get_submodule(target.module)
    outputs, inputs = weight.shape[-2:][:: -1 if target.transposed else 1]
    width = target.rank * weight.shape[:-2].numel()
    for name, sizes in zip(target.names, ((inputs, width), (width, outputs)), strict=True):
        factor = nn.Linear(*sizes, bias=False, device="meta", dtype=weight.dtype)
        attribute = name.removeprefix(f"{target.module}.").partition(".")[0]
        setattr(module, attribute, factor.weight if target.merged else factor)


def initial(shape: torch.Size, rank: int, how: bool | str, *, is_a: bool) -> torch.Tensor:
    """`how` is PEFT's `init_lora_weights`. The values follow `torch.manual_seed`."""
    values = torch.zeros(shape, dtype=torch.float32, device="cpu")
    if how and not is_a:
        return values
    if how == "gaussian":
        return values.normal_(std=1 / rank)
    return values.uniform_(-1 / math.sqrt(shape[1]), 1 / math.sqrt(shape[1]))


def activate(model: nn.Module, target: Target) -> None:
    """Changes the module's class, since `torch.compile` compiles again for each instance's own forward."""
    module: Any = model.get_submodule(target.module)
    if not target.merged:
        module.__class__ = _with_side_path(module.__class__)
        vars(module).update(lora_scale=target.scale, lora_dropout=target.dropout)
        return
    if "lora_targets" not in vars(module):
        module.__class__ = _with_merged_weights(module.__class__)
    vars(module).setdefault("lora_targets", []).append(target)


@cache
def _with_side_path(kind: type[nn.Module]) -> type[nn.Module]:
    def forward(self: Any, hidden: torch.Tensor) -> torch.Tensor:
        dropped = (
            functional.dropout(hidden, self.lora_dropout, self.training) if self.lora_dropout else hidden
        )
        change = self.lora_B(self.lora_A(dropped) * self.lora_scale)
        # The large product comes last, which is the one that a recomputation may skip.
        output: torch.Tensor = kind.forward(self, hidden) + change
        return output

    return type(kind.__name__, (kind,), {"forward": forward})


@cache
def _with_merged_weights(kind: type[nn.Module]) -> type[nn.Module]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An instance's attribute hides the parameter of that name.
        merged = {}
        for target in self.lora_targets:
            weight, a, b = (name.rpartition(".")[2] for name in (target.weight, *target.names))
            factors = target.factors(self._parameters[a], self._parameters[b])
            merged[weight] = _Merged.apply(self._parameters[weight], *factors, target.scale)
        try:
            vars(self).update(merged)
            return kind.forward(self, *args, **kwargs)
        finally:
            for weight in merged:
                vars(self).pop(weight, None)

    return type(kind.__name__, (kind,), {"forward": torch.compiler.disable(forward)})


class _Merged(torch.autograd.Function):
    """Stands for `base + scale * left @ right`, which `weight` holds already."""

    @staticmethod
    def forward(
        context: Any, weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float
    ) -> torch.Tensor:
        context.save_for_backward(left, right)
        context.scale = scale
        return weight.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        left, right = context.saved_tensors
        gradient = gradient if gradient.dim() == 3 else gradient[None]
        return None, (gradient @ right.mT).mul_(context.scale), (left.mT @ gradient).mul_(context.scale), None
