"""The Engine's speed on the CPU: host AdamW, tokens a second, and overlap over a simulated slow link."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from bench import report
from bench.engine.workload import (
    TorchTrainer,
    checkpointed_model,
    llama,
    race,
    random_batches,
    ratio,
    whole_step,
)
from tidemill import Engine, _core
from tidemill._engine import sizes
from tidemill._engine.options import Simulation


def adamw(rounds: int) -> None:
    """Both sides take bf16 gradients, clip them by their global norm, and give bf16 weights."""
    blocks, per_block, shape = 6, 4, (2048, 2048)
    gradient = (0.01 * torch.randn(shape)).bfloat16()
    gradients = [gradient.clone() for _ in range(blocks * per_block)]
    weights = [torch.empty_like(gradient) for _ in gradients]
    masters = [gradient.float() for _ in gradients]
    upcast = [torch.empty(shape) for _ in gradients]
    for master, buffer in zip(masters, upcast, strict=True):
        master.grad = buffer
    peer = torch.optim.AdamW(masters, lr=1e-5, weight_decay=0.1, fused=True)

    def chain() -> None:
        torch._foreach_copy_(upcast, gradients)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        peer.step()
        torch._foreach_copy_(weights, masters)

    optimizer = _core.HostOptimizer(
        [[(shape, True)] * per_block] * blocks,
        bfloat16=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.1,
        max_grad_norm=1.0,
        streaming=False,
        threads=torch.get_num_threads(),
    )
    for block in range(blocks):
        torch.from_dlpack(optimizer.gradient(block)).view(torch.bfloat16).view(-1, *shape).copy_(gradient)

    def ours() -> None:
        optimizer.begin(1e-5)
        for block in range(blocks):
            optimizer.land(block)
        optimizer.finish()
        optimizer.wait()

    seconds = race({"PyTorch: upcast, clip, fused step, downcast": chain, "tidemill": ours}, 2 * rounds)
    count = gradient.numel() * len(gradients)
    rates = {name: count / median(times) / 1e9 for name, times in seconds.items()}
    report.table(f"Host AdamW, {count / 1e6:.0f}M parameters", ["", "billion parameters/s"], rates.items())
    report.target("host AdamW against PyTorch's chain", ratio(*seconds.values()), at_least=1.8)


def throughput(rounds: int, compile: bool = False) -> None:
    config = llama(512, 1376, 4, 4096)
    engine = Engine.from_config(config, device="cpu", compile=compile)
    peer = TorchTrainer(checkpointed_model(config, "cpu", torch.float32), "cpu")
    rows, ratios = [], []
    for count, per_batch in ((1, 2), (2, 2)):
        batches = random_batches(count, per_batch, 512, config.vocab_size)
        seconds = race(
            {"peer": partial(peer.step, batches), "ours": partial(whole_step, engine, batches)}, rounds
        )
        tokens = count * per_batch * 512
        rates = [tokens / median(times) for times in seconds.values()]
        rows.append((f"{count} x {per_batch * 512}", *rates))
        ratios.append(ratio(seconds["peer"], seconds["ours"]))
    report.table(
        f"Tokens/s in float32, Llama of {peer.model.num_parameters() / 1e6:.0f}M parameters"
        + (", tidemill with compile=True" if compile else ""),
        ["micro-batches x tokens", "resident PyTorch", "tidemill", "ratio"],
        [(*row, value) for row, value in zip(rows, ratios, strict=True)],
    )
    if not compile:
        report.target("tokens/s against resident PyTorch", min(ratios), at_least=0.97)


def overlap(rounds: int) -> None:
    """Compute is the time inside the layers and the loss alone, on a link at full speed."""
    config = llama(256, 704, 24, 2048, tie_word_embeddings=True)
    batches = random_batches(1, 2, 256, config.vocab_size)
    measured = sizes.measure(config)
    layer_trips = 3 * len(measured.layers) - 2
    moved = 4 * (2 * measured.outer.parameters + layer_trips * measured.layers[0].parameters)
    engines = {"link at full speed": Engine.from_config(config, device="cpu")}
    timings: dict[str, list[dict[str, float]]] = {}

    def step(name: str) -> None:
        timings.setdefault(name, []).append(whole_step(engines[name], batches))

    def run() -> dict[str, list[float]]:
        timings.clear()
        return race({name: partial(step, name) for name in engines}, rounds)

    def spent(name: str, *parts: str) -> list[float]:
        return [sum(times[part] for part in parts) for times in timings[name][1:]]

    computed = partial(spent, "link at full speed", "forward", "loss", "backward")
    run()
    # If the machine's speed has drifted, so that transfers are not near 0.8 of compute, set the link again.
    for _ in range(3):
        link = moved / (0.8 * median(computed()))
        for name, on in (("slow link", True), ("slow link, overlap off", False)):
            engines[name] = Engine.from_config(config, device="cpu", _simulation=Simulation(link, overlap=on))
        seconds = run()
        transfers = {name: ratio(spent(name, "upload", "download"), computed()) for name in engines}
        if abs(transfers["slow link"] - 0.8) < 0.04:
            break
    report.table(
        f"Simulation: the CPU device's link slowed to {link / 1e6:.0f} MB/s",
        ["", "transfers / compute", "step / compute"],
        [(name, transfers[name], ratio(seconds[name], computed())) for name in engines],
    )
    report.target("simulated step over compute", ratio(seconds["slow link"], computed()), at_most=1.15)


def main() -> None:
    parts: dict[str, Callable[[int], None]] = {
        "adamw": adamw,
        "throughput": throughput,
        "overlap": overlap,
        "compile": partial(throughput, compile=True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; compile runs only if named")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(report.machine("torch", "transformers"))
    for name in arguments.parts or ["adamw", "throughput", "overlap"]:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
