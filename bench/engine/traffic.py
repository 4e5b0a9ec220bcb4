"""A count, not a speed: the bytes that a 7B step of 32k tokens moves outside products and attention.

It trains on the CPU in bf16, recomputing every layer, with each width and the tokens a sixteenth as large. A
kernel counts as reading each input and writing each output once. The CPU's compiler forms the fused kernels,
and a GPU's may group them differently.
"""

from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench import report
from bench.engine.workload import llama, random_batches
from tidemill import Engine
from tidemill._engine.gradients import GradientSum
from tidemill._engine.memory import Most

SHRINK = 16
LAYERS = 32
aten = torch.ops.aten
_LEFT_OUT = ("mm", "addmm", "linear", "matmul", "empty", "new_empty", "_unsafe_view", "_scaled_dot_product")
# These do not read their first argument.
_OVERWRITING = (aten.copy_, aten.new_full, aten.zeros_like, aten.zero_, aten.ones_like)


class Count(TorchDispatchMode):
    moved = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "tidemill":
            with Count():
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = func(*args, **kwargs or {})
        if func.namespace == "aten" and not func.is_view and not func.__name__.startswith(_LEFT_OUT):
            read = args[1:] if func.overloadpacket in _OVERWRITING else args
            tensors = (each for each in tree_leaves((read, result)) if isinstance(each, torch.Tensor))
            Count.moved += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        return result


def counted_codegen(scheduler: Scheduler, codegen: Any = Scheduler.codegen) -> None:
    """Makes each run of a compiled graph add its kernels' bytes."""
    moved = sum(node.get_read_write_buffers_sizes() for node in scheduler.nodes if not node.is_extern())
    V.graph.wrapper_code.writeline(f"__import__('sys').modules[{__name__!r}].Count.moved += {moved}")
    codegen(scheduler)


def step_bytes(layers: int, *, fused: bool) -> int:
    config = llama(4096 // SHRINK, 11008 // SHRINK, layers, 32000 // SHRINK, num_attention_heads=2)
    engine = Engine.from_config(config, device="cpu", dtype="bfloat16", compile=fused)
    engine._runner.most = Most(0, 0)
    batches = random_batches(4, 4, 2048 // SHRINK, config.vocab_size)
    for _ in range(2):  # Until all is compiled and compared.
        engine.step(batches)
    # A GPU adds to the sum inside the product, which the CPU cannot.
    inside = mock.patch.object(GradientSum, "add_product", lambda total, *_: setattr(total, "empty", False))
    Count.moved = 0
    with inside if fused else nullcontext(), Count():
        engine.step(batches)
    assert engine._templates.fused == fused
    return Count.moved


def terabytes(*, fused: bool) -> float:
    one, two = (step_bytes(layers, fused=fused) for layers in (1, 2))
    return (one + (LAYERS - 1) * (two - one)) * SHRINK**2 / 1e12


def main() -> None:
    # A cached graph would come without its count.
    with (
        mock.patch.object(Scheduler, "codegen", counted_codegen),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        eager, fused = terabytes(fused=False), terabytes(fused=True)
    report.table("Counted, not measured", ["", "TB a step"], [("eager", eager), ("fused", fused)])
    report.target("TB moved by the fused kernels, by count", fused, at_most=1.2)


if __name__ == "__main__":
    main()
