"""AdamW on the host beside PyTorch's and DeepSpeed's, and against the memory's bandwidth.

The job is one step of mixed-precision training: take bf16 gradients, clip them by their global norm, update
float32 masters and moments, and give bf16 weights. DeepSpeed is measured if it is installed. It compiles its
kernel at first use, which needs ninja and a C++ compiler.
"""

import inspect
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

from bench import report
from bench.engine.workload import race, ratio
from tidemill import _core

BLOCKS = 3
LR, WEIGHT_DECAY, MAX_NORM = 1e-5, 0.1, 1.0
# For each parameter: the gradient is read twice, and the master and two moments are read and written.
BYTES_MOVED = 2 * 2 + 2 * 3 * 4

OURS = "tidemill"
PYTORCH = "PyTorch: upcast, clip, fused step, downcast"
DEEPSPEED = "DeepSpeed: norm, upcast, step with clipping and downcast"
DEEPSPEED_STEP = "DeepSpeed: the step alone, given float32 gradients and their norm"
STREAM = "stream"


class Ours:
    def __init__(self, gradient: torch.Tensor, per_block: int) -> None:
        self.optimizer = _core.HostOptimizer(
            [[(list(gradient.shape), True)] * per_block] * BLOCKS,
            bfloat16=True,
            betas=(0.9, 0.999),
            eps=1e-8,
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_NORM,
            streaming=False,
            threads=torch.get_num_threads(),
        )
        for block in range(BLOCKS):
            flat = torch.from_dlpack(self.optimizer.gradient(block)).view(torch.bfloat16)
            flat.view(-1, *gradient.shape).copy_(gradient)

    def step(self) -> None:
        self.optimizer.begin(LR)
        for block in range(BLOCKS):
            self.optimizer.land(block)
        self.optimizer.finish()
        self.optimizer.wait()


class Tensors:
    """What both peers work on: a flat tensor for each block, as ZeRO keeps them."""

    def __init__(self, gradient: torch.Tensor, per_block: int) -> None:
        self.gradients = [gradient.flatten().repeat(per_block) for _ in range(BLOCKS)]
        self.upcast = [flat.float() for flat in self.gradients]
        self.masters = [flat.float() for flat in self.gradients]
        self.weights = [torch.empty_like(flat) for flat in self.gradients]
        for master, upcast in zip(self.masters, self.upcast, strict=True):
            master.grad = upcast


class PyTorch:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.optimizer = torch.optim.AdamW(tensors.masters, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)

    def step(self) -> None:
        torch._foreach_copy_(self.tensors.upcast, self.tensors.gradients)
        torch.nn.utils.clip_grad_norm_(self.tensors.masters, MAX_NORM)
        self.optimizer.step()
        torch._foreach_copy_(self.tensors.weights, self.tensors.masters)


class DeepSpeed:
    """CPUAdam, with the clipping and the downcast fused into its kernel where its build offers that."""

    def __init__(self, tensors: Tensors) -> None:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        self.tensors = tensors
        self.optimizer = DeepSpeedCPUAdam(tensors.masters, lr=LR, weight_decay=WEIGHT_DECAY)
        offered = inspect.signature(self.optimizer.step).parameters
        self.fuses_clipping = "grad_scale" in offered
        self.fuses_downcast = "bf16_copy" in offered and self.optimizer.copy_supported()
        self.weights = dict(zip(tensors.masters, tensors.weights, strict=True))
        self.clip = 1.0

    def step(self) -> None:
        # From the bf16 gradients, which is less exact than from their float32 copies but faster.
        norm = math.hypot(*(torch.linalg.vector_norm(flat).item() for flat in self.tensors.gradients))
        self.clip = min(1.0, MAX_NORM / (norm + 1e-6))
        torch._foreach_copy_(self.tensors.upcast, self.tensors.gradients)
        self.step_alone()

    def step_alone(self) -> None:
        """What is left for the host in ZeRO-Offload, where the GPU upcasts and takes the norm."""
        fused: dict[str, Any] = {}
        if self.fuses_clipping:
            fused["grad_scale"] = self.clip
        else:
            torch._foreach_mul_(self.tensors.upcast, self.clip)
        if self.fuses_downcast:
            fused["bf16_copy"] = (self.tensors.masters[0].numel(), self._weights_of, lambda *_: None)
        self.optimizer.step(**fused)
        if not self.fuses_downcast:
            torch._foreach_copy_(self.tensors.weights, self.tensors.masters)

    def _weights_of(self, master: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return self.weights[master][start : start + count]


def load_deepspeed(tensors: Tensors) -> DeepSpeed | None:
    if find_spec("deepspeed") is None:
        print("DeepSpeed is not installed, so it was not measured.")
        return None
    try:
        peer = DeepSpeed(tensors)
    except (ImportError, RuntimeError) as error:
        print(f"DeepSpeed's CPUAdam did not load, so it was not measured: {error.__cause__ or error}")
        return None
    print(f"DeepSpeed fuses the clipping: {peer.fuses_clipping}, and the downcast: {peer.fuses_downcast}")
    return peer


def main() -> None:
    parser = report.gpu_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    # The peers get huge pages too, as tidemill's buffers do. PyTorch reads this at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    threads = torch.get_num_threads()
    print(f"{report.machine('torch', *['deepspeed'] * bool(find_spec('deepspeed')))}, {threads} threads")

    # The state is 1.4 GB, far more than any cache, and a block is large enough for 32 threads.
    shape, per_block = ((256, 256), 2) if arguments.small else ((2048, 2048), 8)
    gradient = (0.01 * torch.randn(shape)).bfloat16()
    count = gradient.numel() * per_block * BLOCKS
    tensors = Tensors(gradient, per_block)
    streamed = torch.ones(count * BYTES_MOVED // 8)

    contestants: dict[str, Callable[[], object]] = {OURS: Ours(gradient, per_block).step}
    contestants[PYTORCH] = PyTorch(tensors).step
    if deepspeed := load_deepspeed(tensors):
        contestants |= {DEEPSPEED: deepspeed.step, DEEPSPEED_STEP: deepspeed.step_alone}
    # It reads and writes 4 bytes an element, and so moves as many bytes as our step must.
    seconds = race(contestants | {STREAM: streamed.neg_}, arguments.rounds)

    report.table(
        f"Host AdamW, {count / 1e6:.0f}M parameters",
        ["", "billion parameters/s", "time / tidemill's"],
        [
            (name, count / median(seconds[name]) / 1e9, ratio(seconds[name], seconds[OURS]))
            for name in contestants
        ],
    )
    report.table(
        f"Memory traffic, at {BYTES_MOVED} bytes a parameter",
        ["", "GB/s"],
        [
            (title, count * BYTES_MOVED / median(seconds[name]) / 1e9)
            for name, title in ((OURS, OURS), (STREAM, "negating an array in place"))
        ],
    )
    report.figure("host AdamW's share of the memory bandwidth", ratio(seconds[STREAM], seconds[OURS]))
    if arguments.small:
        return
    report.target("host AdamW against PyTorch's chain", ratio(seconds[PYTORCH], seconds[OURS]), at_least=1.8)
    if deepspeed:
        report.target("host AdamW against DeepSpeed", ratio(seconds[DEEPSPEED], seconds[OURS]), at_least=1.6)


if __name__ == "__main__":
    main()
