"""Runs a function through `torch.compile`, for as long as each compilation agrees with the eager function."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import torch
import torch._dynamo

from tidemill._engine.hf.source import first_line
from tidemill._engine.random_state import RandomState

Function = Callable[..., Any]
Result = TypeVar("Result")

_INDUCTOR = {
    # Inductor's own generator would not draw the dropout masks that eager code draws.
    "fallback_random": True,
    # Round wherever the model's code does, instead of only between kernels.
    "emulate_precision_casts": True,
}
# Of a tensor's norm. Sums in another order differ by far less.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_SAMPLE = 1 << 20
# In the whole process, since Engines share compiled graphs.
_compilations = 0
# The functions for which one of those graphs has given wrong results.
_disagreed: set[Function] = set()
_DIFFERENT = "its results differ from the eager code's"


def _lower(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torch._inductor.compile(graph, inputs, _INDUCTOR)


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    global _compilations
    _compilations += 1
    return _lower(graph, inputs)


def room_for_graphs() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(
        # PyTorch stops compiling a function after 8 variants, which one model's kinds of layer can reach.
        recompile_limit=64,
        # Or else a graph traced without the routers' hooks would serve an Engine that has them.
        skip_nnmodule_hook_guards=False,
    )
    return patch


@cache
def uncompiled(kind: type[torch.nn.Module]) -> type[torch.nn.Module]:
    """A subclass whose forward runs eagerly inside a compiled function."""
    return type(kind.__name__, (kind,), {"forward": torch.compiler.disable(kind.forward)})


def without_base(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, but not as a view, since a compiled graph is good only for views of one kind."""
    alias: torch.Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return alias


def direction(like: torch.Tensor) -> torch.Tensor:
    """A gradient to feed to a trial's backward pass: always the same, and drawn from no one's generator."""
    return torch.empty_like(like).normal_(generator=torch.Generator(like.device).manual_seed(0))


class Fused:
    def __init__(self, what: str, eager: Function, device: torch.device, dtype: torch.dtype) -> None:
        self._what, self._device, self._tolerance = what, device, _TOLERANCE[dtype]
        self.eager = eager
        self._compiled = torch.compile(eager, backend=_backend)
        self._checked_at = -1
        self.trusted = True

    @property
    def function(self) -> Function:
        """For repeating a call that `run` has made."""
        return self._compiled if self.trusted else self.eager

    def run(
        self, call: Callable[[Function], Result], trial: Callable[[Function], Sequence[torch.Tensor]]
    ) -> Result:
        """Returns `call(function)`. After any compilation, it first compares `trial` on both functions.

        `trial` makes the same call and its backward pass, and returns the outputs and gradients.
        """
        if not self.trusted:
            return call(self.eager)
        random = RandomState(self._device)
        try:
            if self.eager not in _disagreed:
                result = call(self._compiled)
                if self._checked_at == _compilations:
                    return result
                del result
                self._compare(*(self._sample(trial, f, random) for f in (self.eager, self._compiled)))
            problem = _DIFFERENT if self.eager in _disagreed else None
        except Exception as error:  # The compiler needs Triton and a C compiler, and may raise anything.
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            problem = f"{type(cause).__name__}: {first_line(cause)}"
        random.restore()
        # If the model's own code is at fault, this raises its error.
        result = call(self.eager if problem else self._compiled)
        if problem:
            self.trusted = False
            slower = f"tidemill runs {self._what} on {self._device} without torch.compile, which is slower"
            warnings.warn(f"{slower}: {problem}", RuntimeWarning, stacklevel=2)
        return result

    def _sample(
        self, trial: Callable[[Function], Sequence[torch.Tensor]], function: Function, random: RandomState
    ) -> list[torch.Tensor]:
        random.restore()
        # An odd stride reaches every column.
        flat = (tensor.detach().flatten() for tensor in trial(function))
        return [values[:: len(values) // _SAMPLE | 1].to(torch.float32, copy=True) for values in flat]

    def _compare(self, eager: list[torch.Tensor], compiled: list[torch.Tensor]) -> None:
        sizes = torch.stack([each.norm() for each in eager])
        errors = torch.stack([(ours - each).norm() for ours, each in zip(compiled, eager, strict=True)])
        if not sizes.isfinite().all():
            return  # The step will be skipped, and the next call is compared again.
        # A gradient that should be zero, such as a key bias's, is only rounding noise.
        if (errors <= self._tolerance * (sizes + 1e-3 * sizes[1:].max())).all():
            self._checked_at = _compilations
        else:
            _disagreed.add(self.eager)
