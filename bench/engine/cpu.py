"""The Engine's speed on the CPU: tokens/s, packed rows, fusion, and overlap over a simulated slow link."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import report
from bench.checkpoint.workload import MODEL
from bench.engine.workload import (
    Batches,
    TorchTrainer,
    llama,
    race,
    random_batches,
    ratio,
    whole_step,
)
from tidemill import Engine
from tidemill._engine import sizes
from tidemill._engine.memory import Budget, Footprint, Load, MemoryModel, Most
from tidemill._engine.options import Simulation


def throughput(rounds: int) -> None:
    """Each Engine races the PyTorch that a user would choose with that much memory."""
    rows: list[tuple[Any, ...]] = []
    batches = random_batches(1, 2, 512, 49152)
    for name, checkpointing in (("memory to spare", False), ("a tight cap", True)):
        model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        cap = least_device_memory(model.config, batches) if checkpointing else None
        engine = Engine.from_pretrained(MODEL, device="cpu", device_memory=cap)
        contestants: dict[str, Callable[[], object]] = {
            "peer": partial(TorchTrainer(model, "cpu").step, batches),
            "ours": partial(whole_step, engine, batches),
        }
        seconds = race(contestants, rounds)
        assert engine._runner.latest
        rates = [1024 / median(times) for times in seconds.values()]
        rows.append((name, engine._runner.latest.placement.kept, *rates, ratio(*seconds.values())))
        del contestants, model, engine
    header = ["", "layers kept", "resident PyTorch", "tidemill", "ratio"]
    report.table(f"Tokens/s in float32, {MODEL}, 2 rows of 512 tokens", header, rows)
    for name, *_, speed in rows:
        report.target(f"tokens/s against resident PyTorch, with {name}", speed, at_least=1)


def least_device_memory(config: LlamaConfig, batches: Batches) -> int:
    """Room for every layer's input, and for nothing more."""
    tokens = batches[0]["input_ids"].numel()
    model = MemoryModel(sizes.measure(config), 4, "cpu")
    return Footprint(model, Load(tokens, tokens, 0, False), Budget(0, None, 0, 0), "deferred").device_bytes


def packing(rounds: int) -> None:
    config = llama(256, 704, 4, 2048)
    engine = Engine.from_config(config, device="cpu")
    rows: list[tuple[Any, ...]] = []
    for name, lengths in (("32 of 128", [128] * 32), ("16 of 96 and 16 of 160, in turn", [96, 160] * 16)):
        examples = random_batches(1, 1, 4096, config.vocab_size)[0]["input_ids"][0].split(lengths)
        groups = [torch.stack([each for each in examples if len(each) == n]) for n in sorted(set(lengths))]
        ids, positions = torch.cat(examples), torch.cat([torch.arange(n) for n in lengths])
        layouts = {
            "one row": [{"input_ids": ids, "labels": ids, "position_ids": positions}],
            "apart": [{"input_ids": group, "labels": group} for group in groups],
        }
        seconds = race({key: partial(whole_step, engine, each) for key, each in layouts.items()}, rounds)
        rows.append((name, *map(median, seconds.values()), ratio(*seconds.values())))
    report.table("Seconds a step, for examples of these lengths", ["", "in one row", "apart", "ratio"], rows)
    report.target("packed against apart", max(row[-1] for row in rows), at_most=1.15)


def fusion(rounds: int) -> None:
    config = llama(512, 1376, 4, 4096)
    batches = random_batches(1, 2, 512, config.vocab_size)
    engines = {str(on): Engine.from_config(config, device="cpu", compile=on) for on in (False, True)}
    seconds = race({name: partial(whole_step, engine, batches) for name, engine in engines.items()}, rounds)
    assert engines["True"]._templates.fused
    report.figure("speed with compile=True / without", ratio(*seconds.values()))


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
        for engine in engines.values():
            engine._runner.most = Most(0, 0)  # So that every layer makes all its trips.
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
        "throughput": throughput,
        "packing": packing,
        "overlap": overlap,
        "compile": fusion,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; compile runs only if named")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(report.machine("torch", "transformers"))
    for name in arguments.parts or ["throughput", "packing", "overlap"]:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
