"""Ratio and speed of `tidemill.compress` and `decompress`, beside zstd, Blosc2, OpenZL, pcodec and ZipNN.

Each tensor is one call, which allocates its own output, and tidemill's checksums are on. Faulting in new
pages can cost more than decoding, and whether malloc returns new pages or old ones is otherwise chance, so
every coder is timed both ways: "fresh" and "reused". `decompress(out=)` is reported apart, with no target.
"""

import argparse
import ctypes
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import tidemill
from bench import report
from bench.codec import peers, states
from bench.codec.peers import Coder, as_bytes
from bench.codec.states import State
from tidemill import _core

COMPONENTS = ("weight", "grad", "exp_avg", "exp_avg_sq")
SPEEDS = [f"{way}, {memory}" for memory in ("fresh", "reused") for way in ("encode", "decode")]
LIBC = ctypes.CDLL(None)


@dataclass
class Result:
    ratios: dict[str, float]
    # GB/s of original bytes, in the fastest pass.
    speeds: dict[str, float]


def keep_freed_memory() -> None:
    trim_threshold, mmap_max = -1, -4  # From glibc's malloc.h.
    LIBC.mallopt(trim_threshold, -1)
    LIBC.mallopt(mmap_max, 0)


def timed(work: Callable[[Any], Any], items: Iterable[Any], memory: str) -> tuple[list[Any], float]:
    if memory == "fresh":
        LIBC.malloc_trim(0)
    start = time.perf_counter()
    results = [work(item) for item in items]
    return results, time.perf_counter() - start


def run_pass(coder: Coder, state: State, memory: str = "reused", check: bool = False) -> Result:
    _core.use_instruction_set("AVX2" if "AVX2" in coder.name else "")
    tensors = list(state.values())
    inputs = [t.clone() for t in tensors] if coder.overwrites_input else tensors
    blobs, encode = timed(coder.encode, inputs, memory)
    restored, decode = timed(coder.decode, blobs, memory)
    if check and not all(as_bytes(a).equal(as_bytes(b)) for a, b in zip(tensors, restored, strict=True)):
        raise SystemExit(f"{coder.name} did not restore its input")

    def ratio(prefix: str) -> float:
        chosen = [i for i, key in enumerate(state) if key.startswith(prefix)]
        return sum(tensors[i].nbytes for i in chosen) / sum(len(blobs[i]) for i in chosen)

    gigabytes = sum(t.nbytes for t in tensors) / 1e9
    ratios = {part: ratio(f"{part}/") for part in COMPONENTS} | {"all": ratio("")}
    return Result(ratios, {f"encode, {memory}": gigabytes / encode, f"decode, {memory}": gigabytes / decode})


def compare(title: str, coders: list[Coder], state: State, rounds: int) -> dict[str, Result]:
    """Coders take turns, so that a noisy moment does not fall on one alone."""
    best = {c.name: Result(run_pass(c, state, check=True).ratios, dict.fromkeys(SPEEDS, 0)) for c in coders}
    for coder in coders * rounds:
        speeds = best[coder.name].speeds
        # Twice running: a virtual machine hands idle memory back, and the first pass pays to reclaim it.
        for memory in ("fresh", "fresh", "reused", "reused"):
            for key, speed in run_pass(coder, state, memory).speeds.items():
                speeds[key] = max(speeds[key], speed)
    report.table(
        f"{title}, {sum(t.nbytes for t in state.values()) / 1e6:.0f} MB: ratios, and GB/s",
        ["", *COMPONENTS, "all", *SPEEDS],
        [
            [name, *(f"{x:.3f}" for x in r.ratios.values()), *(f"{x:.2f}" for x in r.speeds.values())]
            for name, r in best.items()
        ],
    )
    return best


def judge(results: dict[str, Result]) -> None:
    zipnn, blosc = results["ZipNN"], next(r for name, r in results.items() if name.startswith("Blosc2"))
    worst = min(results["tidemill"].ratios[part] / zipnn.ratios[part] for part in COMPONENTS)
    report.target("ratio over ZipNN's, on the closest component", worst, at_least=1)
    for name in (name for name in results if name.startswith("tidemill")):
        for key, speed in results[name].speeds.items():
            decoding = key.startswith("decode")
            report.target(
                f"{name}: {key}, over ZipNN", speed / zipnn.speeds[key], at_least=2 if decoding else 3
            )
            if decoding:
                report.target(f"{name}: {key}, over Blosc2", speed / blosc.speeds[key], at_least=1)


def select(state: State, word: str) -> State:
    return {key: tensor for key, tensor in state.items() if word in key}


def shapes(dense: State, mixture: State) -> None:
    head = select(dense, "lm_head")
    cases = {
        "output head": head,
        f"output head, transposed to {states.KEPT_TOKENS} wide": {
            k: t.T.contiguous() for k, t in head.items()
        },
        "input embedding": select(dense, "embed_tokens"),
        "3-D experts": {key: tensor for key, tensor in mixture.items() if tensor.ndim == 3},
    }
    coders = [peers.ours(), peers.zipnn()]
    ratios = {name: [run_pass(c, state, check=True).ratios for c in coders] for name, state in cases.items()}
    report.table(
        "Ratio by shape, tidemill / ZipNN",
        ["", *COMPONENTS, "all"],
        [
            [name, *(f"{ours[p]:.3f} / {theirs[p]:.3f}" for p in ours)]
            for name, (ours, theirs) in ratios.items()
        ],
    )
    for name, (ours, theirs) in ratios.items():
        report.target(f"{name}: ratio over ZipNN's", ours["all"] / theirs["all"], at_least=1)


def scaling(head: State) -> None:
    coders = [peers.ours("1 thread"), peers.ours("2 threads", threads=2)]
    one, two = compare("Threads, on the output head", coders, head, rounds=4).values()
    large = {key: tensor.repeat(10, 1) for key, tensor in head.items()}
    (tenfold,) = compare("Ten times as much", coders[:1], large, rounds=1).values()
    for key in SPEEDS:
        report.target(f"{key}: two threads over one", two.speeds[key] / one.speeds[key], at_least=1.7)
        report.target(
            f"{key}: time for ten times the data", 10 * one.speeds[key] / tenfold.speeds[key], at_most=11
        )


def into_existing(state: State) -> None:
    pairs = [(tidemill.compress(tensor), torch.zeros_like(tensor)) for tensor in state.values()]
    seconds = min(
        timed(lambda pair: tidemill.decompress(pair[0], out=pair[1], threads=1), pairs, "fresh")[1]
        for _ in range(8)
    )
    if not all(as_bytes(t).equal(as_bytes(out)) for t, (_, out) in zip(state.values(), pairs, strict=True)):
        raise SystemExit("decompress(out=) did not restore its input")
    report.figure("dense: decode with out=, GB/s", sum(t.nbytes for t in state.values()) / 1e9 / seconds)


def extremes() -> None:
    noise = torch.randint(256, (64 << 20,), dtype=torch.uint8).view(torch.float32).view(4096, -1)
    report.target(
        "growth of noise, percent", 100 * (len(tidemill.compress(noise)) / noise.nbytes - 1), at_most=0.1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sample", type=Path, help=f"a safetensors file with keys under {', '.join(COMPONENTS)}"
    )
    sample = parser.parse_args().sample
    dense, mixture = states.dense(), states.mixture()
    torch.set_num_threads(1)
    keep_freed_memory()
    print(report.machine("torch", "zstandard", "blosc2", "openzl", "pcodec", "zipnn"))

    coders = [peers.zstd(), peers.blosc(), peers.openzl(), peers.pcodec(), peers.zipnn(), peers.ours()]
    if "AVX2" in _core.instruction_sets()[1:]:
        coders.append(replace(coders[-1], name="tidemill, AVX2 only"))
    results = {}
    if sample:
        state = {key: tensor.clone() for key, tensor in load_file(sample).items()}
        results["sample"] = compare(sample.name, coders, state, rounds=6)
        report.target("ratio", results["sample"]["tidemill"].ratios["all"], at_least=1.325)
        judge(results["sample"])
    for name, title, state in (
        ("dense", states.DENSE, select(dense, "layers")),
        ("mixture", states.MIXTURE, mixture),
    ):
        results[name] = compare(title, coders, state, rounds=2)
        judge(results[name])
    report.record(
        "codec", {name: {k: asdict(r) for k, r in found.items()} for name, found in results.items()}
    )

    into_existing(select(dense, "layers"))
    shapes(dense, mixture)
    scaling(select(dense, "lm_head"))
    extremes()


if __name__ == "__main__":
    main()
