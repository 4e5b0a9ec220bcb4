"""Training speed on one GPU in bf16, on Llamas with random weights. Offloading peers recompute layers."""

import gc
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig

from bench import report
from bench.engine.workload import Batches, TorchTrainer, checkpointed_model, llama, packed, random_batches
from tidemill import Engine, _core
from tidemill._engine import gradients, sizes
from tidemill._engine.attention import cudnn
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.memory import Most
from tidemill._engine.options import Options

# For a 7B model on one H100, as its paper reports. It was not run here.
MEGATRAIN_TFLOPS = 272

Step = Callable[[Batches], object]
Make = Callable[[LlamaConfig, str], Step]


@dataclass(frozen=True)
class Scale:
    # Of a step. The targets are for the second.
    tokens: tuple[int, int, int]
    rows: int
    length: int
    fitting: LlamaConfig
    large: LlamaConfig
    collectives: str


FULL = Scale(
    (8192, 32768, 131072),
    4,
    2048,
    llama(2048, 5632, 22, 32000, num_attention_heads=16, num_key_value_heads=4),
    llama(4096, 11008, 32, 32000, num_attention_heads=32),
    "cuda:nccl,cpu:gloo",
)
SMALL = Scale((32, 64, 96), 2, 16, llama(64, 128, 2, 256), llama(64, 128, 3, 256), "gloo")


def random_engine(config: LlamaConfig, device: str) -> Engine:
    # from_config draws its weights on one CPU core, which takes over a minute for 7B.
    def draw(shape: torch.Size) -> torch.Tensor:
        return torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape, device=device)

    engine = Engine(config, Options(device=device, dtype="bfloat16"))
    engine._state.load_weights(((w.name, draw(w.shape)) for w in Skeleton(config).weights), fresh=True)
    return engine


def tidemill(config: LlamaConfig, device: str) -> Step:
    return random_engine(config, device).step


def resident(config: LlamaConfig, device: str, *, checkpointing: bool = True) -> Step:
    """All in bf16, which is eager PyTorch at its fastest, though it has no float32 masters."""
    model = checkpointed_model(config, device, torch.bfloat16)
    if not checkpointing:
        model.gradient_checkpointing_disable()
    return TorchTrainer(model, device).step


def fsdp2(config: LlamaConfig, device: str) -> Step:
    model = checkpointed_model(config, device, torch.float32)
    policies: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device != "cpu"),
    }
    for module in (*model.model.layers, model):
        fully_shard(module, **policies)
    return TorchTrainer(model, device).step


def zero3(config: LlamaConfig, device: str, rows: int) -> Step:
    import deepspeed

    offload = {"device": "cpu", "pin_memory": True}
    settings = {
        "train_micro_batch_size_per_gpu": rows,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, "offload_param": offload, "offload_optimizer": offload},
    }
    model = checkpointed_model(config, device, torch.bfloat16)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]

    def step(batches: Batches) -> None:
        for index, batch in enumerate(batches, 1):
            engine.set_gradient_accumulation_boundary(index == len(batches))
            inputs = {key: value.to(device) for key, value in batch.items()}
            engine.backward(engine(**inputs, use_cache=False).loss / len(batches))
            engine.step()

    return step


@contextmanager
def process_group(backend: str) -> Iterator[None]:
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def tokens_per_second(make: Make, config: LlamaConfig, scale: Scale) -> list[float]:
    """In the steady state: each timed step of the Engine also runs the update of the step before it."""
    gc.collect()
    torch.cuda.empty_cache()
    step = make(config, "cuda")
    work = [
        random_batches(tokens // (scale.rows * scale.length), scale.rows, scale.length, config.vocab_size)
        for tokens in scale.tokens
    ]
    for _ in range(2):  # Until an update has touched the moments' pages.
        step(work[0])
    rates = []
    for tokens, batches in zip(scale.tokens, work, strict=True):
        repeats = 1 if tokens == max(scale.tokens) else 3
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step(batches)
        torch.cuda.synchronize()
        rates.append(repeats * tokens / (time.perf_counter() - start))
    return rates


def parameters(config: LlamaConfig) -> int:
    measured = sizes.measure(config)
    return sum(block.parameters for block in (measured.outer, *measured.layers))


def show(title: str, scale: Scale, rows: Iterable[Sequence[object]]) -> None:
    report.table(title, ["", *(f"{tokens} tokens a step" for tokens in scale.tokens)], rows)


def against_peers(scale: Scale) -> None:
    offloading: dict[str, Make] = {"FSDP2, CPU offload": fsdp2}
    if importlib.util.find_spec("deepspeed"):
        offloading["DeepSpeed ZeRO-3, CPU offload"] = partial(zero3, rows=scale.rows)
    fitting: dict[str, Make] = {
        "resident PyTorch with checkpointing": resident,
        "resident PyTorch without it": partial(resident, checkpointing=False),
    }
    rates = {"tidemill": tokens_per_second(tidemill, scale.fitting, scale)}
    with process_group(scale.collectives):
        for name, make in {**fitting, **offloading}.items():
            try:
                rates[name] = tokens_per_second(make, scale.fitting, scale)
            except Exception as error:  # A peer that fails should not cost the other figures.
                report.unmeasured(name, repr(error))
    title = f"Tokens/s, {parameters(scale.fitting) / 1e9:.1f}B parameters"
    show(title, scale, [(name, *map(round, values)) for name, values in rates.items()])
    for name in list(rates)[1:]:
        bound = 1.84 if name in offloading else 1
        report.target(
            f"tokens/s at 32k against {name}", rates["tidemill"][1] / rates[name][1], at_least=bound
        )


def large_model(scale: Scale) -> None:
    count = parameters(scale.large)
    gc.collect()
    if _core.available_memory() < 15 * count:
        report.unmeasured("TFLOPS on 7B at 32k", f"it needs {15 * count / 2**30:.0f} GiB of host memory")
        return
    engine = random_engine(scale.large, "cuda")
    size = scale.rows * scale.length
    few, usual, many = (
        random_batches(tokens // size, scale.rows, scale.length, scale.large.vocab_size)
        for tokens in scale.tokens
    )
    runner, patch = engine._runner, mock.patch.object
    # Weights that have once made way do not come back, so the steps that keep the most run first.
    variants: dict[str, tuple[Batches, AbstractContextManager[Any]]] = {
        "a quarter of the tokens": (few, nullcontext()),
        "as it comes": (usual, nullcontext()),
        "nothing kept": (usual, patch(runner, "most", Most(0, 0))),
        "not fused": (usual, patch(engine._templates, "_fused_layer", None)),
        "gradients added after the product": (usual, patch(gradients, "has_wide_products", lambda _: False)),
        "without cuDNN's attention": (usual, cudnn(allowed=False)),
        "packed rows": (packed(usual), nullcontext()),
        "packed rows, under a mask": (
            packed(usual),
            patch(engine, "_limits", replace(engine._limits, takes_examples=False)),
        ),
        "four times the tokens": (many, nullcontext()),
    }
    engine.step(few)  # Its update touches the moments' pages.
    parts = ("forward", "backward", "transfer_wait", "update_wait")
    rows: dict[str, list[float]] = {}
    for name, (batches, switch) in variants.items():
        with switch:
            engine.step(batches)
            result = engine.step(batches)
        assert runner.latest and not result.skipped
        teraflops = 6 * count * result.tokens / result.timings["total"] / 1e12
        rows[name] = [
            teraflops,
            runner.latest.placement.kept,
            *(result.timings[part] for part in ("total", *parts)),
        ]
        print(f"{name}: {teraflops:.4g} TFLOPS", flush=True)
    report.table(
        f"TFLOPS as 6 x {count / 1e9:.2f}B parameters x {scale.tokens[1]} tokens, and seconds",
        ["", "TFLOPS", "layers kept", "step", *parts],
        [(name, *row) for name, row in rows.items()],
    )
    for name, (teraflops, *_) in rows.items():
        report.figure(f"{name}, against MegaTrain's published TFLOPS", teraflops / MEGATRAIN_TFLOPS)
    report.target("TFLOPS on 7B at 32k", rows["as it comes"][0], at_least=400)


def main() -> None:
    parts = {"peers": against_peers, "large": large_model}
    parser = report.gpu_parser(__doc__)
    parser.add_argument("--part", choices=parts)
    args = parser.parse_args()
    if report.has_gpu("gpu_engine"):
        for name in [args.part] if args.part else parts:
            parts[name](SMALL if args.small else FULL)


if __name__ == "__main__":
    main()
