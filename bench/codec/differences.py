"""Ratio and speed of `compress(tensor, base=)` on real training, beside XOR with zstd and ZipNN's delta mode.

Each tensor is one call on one thread, checksums on, and its base is the same tensor some steps earlier.
Speeds are GB/s of original bytes by the thread's CPU time, in the fastest pass, into memory that is reused.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

import tidemill
from bench import report
from bench.codec import histories
from bench.codec.cpu import keep_freed_memory
from bench.codec.peers import as_bytes
from bench.codec.states import State

ALONE, OURS = "tidemill, no base", "tidemill"
STATE, WEIGHTS = "float32 state", "bf16 weights"


@dataclass(frozen=True)
class Coder:
    name: str
    # Both take the base second.
    encode: Callable[[torch.Tensor, torch.Tensor], Any]
    decode: Callable[[Any, torch.Tensor], Any]
    passes: int = 1


@dataclass
class Result:
    ratio: float = 0
    encode: float = 0
    decode: float = 0


def xor_with_zstd() -> Coder:
    """The XOR's bytes are put in planes, which zstd does much better on."""
    import zstandard

    encoder, decoder = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()

    def encode(tensor: torch.Tensor, base: torch.Tensor) -> bytes:
        planes = (as_bytes(tensor) ^ as_bytes(base)).view(-1, tensor.itemsize).T.contiguous()
        return bytes(encoder.compress(planes.view(-1).numpy().data))

    def decode(blob: bytes, base: torch.Tensor) -> torch.Tensor:
        planes = as_bytes(decoder.decompress(blob)).view(base.itemsize, -1)
        return torch.stack(planes.unbind(), 1).view(-1) ^ as_bytes(base)

    return Coder("XOR, byte planes, zstd 1", encode, decode)


def zipnn_delta() -> Coder:
    from zipnn import ZipNN

    coders = {
        size: ZipNN(input_format="byte", bytearray_dtype=name, delta_compressed_type="byte", threads=1)
        for size, name in ((2, "bfloat16"), (4, "float32"))
    }

    def raw(tensor: torch.Tensor) -> memoryview:
        return as_bytes(tensor).numpy().data

    return Coder(
        "ZipNN, delta mode",
        lambda tensor, base: coders[base.itemsize].compress(raw(tensor), delta_second_data=raw(base)),
        lambda blob, base: coders[base.itemsize].decompress(blob, delta_second_data=raw(base)),
    )


def ours() -> list[Coder]:
    return [
        Coder(
            ALONE,
            lambda tensor, _: tidemill.compress(tensor, threads=1),
            lambda blob, _: tidemill.decompress(blob, threads=1),
            passes=8,
        ),
        Coder(
            OURS,
            lambda tensor, base: tidemill.compress(tensor, base=base, threads=1),
            lambda blob, base: tidemill.decompress(blob, base=base, threads=1),
            passes=8,
        ),
    ]


def timed(work: Callable[..., Any], items: list[Any], bases: list[torch.Tensor]) -> tuple[list[Any], float]:
    start = time.thread_time()
    results = [work(item, base) for item, base in zip(items, bases, strict=True)]
    return results, time.thread_time() - start


def compare(coders: list[Coder], later: State, earlier: State) -> dict[str, Result]:
    """Coders take turns, so that a noisy moment does not fall on one alone."""
    tensors, bases = list(later.values()), [earlier[key] for key in later]
    size = sum(tensor.nbytes for tensor in tensors)
    best = {coder.name: Result() for coder in coders}
    for turn in range(max(coder.passes for coder in coders)):
        for coder in (coder for coder in coders if turn < coder.passes):
            blobs, encode = timed(coder.encode, tensors, bases)
            restored, decode = timed(coder.decode, blobs, bases)
            pairs = zip(tensors, restored, strict=True)
            if turn == 0 and not all(as_bytes(a).equal(as_bytes(b)) for a, b in pairs):
                raise SystemExit(f"{coder.name} did not restore its input")
            result = best[coder.name]
            result.ratio = size / sum(map(len, blobs))
            result.encode = max(result.encode, size / encode / 1e9)
            result.decode = max(result.decode, size / decode / 1e9)
    return best


def parts(history: State, step: int) -> dict[str, State]:
    state = histories.snapshot(history, step)
    weights = {key: tensor.bfloat16() for key, tensor in state.items() if key.startswith("weight/")}
    return {STATE: state, "float32 weights": {key: state[key] for key in weights}, WEIGHTS: weights}


def measure(title: str, coders: list[Coder], history: State) -> dict[tuple[str, int], dict[str, Result]]:
    earlier = parts(history, histories.FIRST)
    results = {
        (part, gap): compare(coders, parts(history, histories.FIRST + gap)[part], earlier[part])
        for part in earlier
        for gap in histories.GAPS
    }
    report.table(
        f"{title}, from step {histories.FIRST}: ratio (GB/s to encode, to decode)",
        ["", "steps apart", *(coder.name for coder in coders)],
        [
            [*case, *(f"{r.ratio:.3f} ({r.encode:.2f}, {r.decode:.2f})" for r in found.values())]
            for case, found in results.items()
        ],
    )
    return results


def judge(results: dict[tuple[str, int], dict[str, Result]]) -> None:
    for (part, gap), least in {(STATE, 100): 1.42, (WEIGHTS, 100): 7, (WEIGHTS, 1): 60}.items():
        found, case = results[part, gap], f"{part}, {gap} apart"
        report.target(f"{case}: ratio", found[OURS].ratio, at_least=least)
        report.target(f"{case}: encode, over no base", found[OURS].encode / found[ALONE].encode, at_least=0.7)
        report.target(f"{case}: decode, over no base", found[OURS].decode / found[ALONE].decode, at_least=0.7)


def main() -> None:
    fine_tune, pretraining = histories.fine_tune(), histories.pretraining()
    torch.set_num_threads(1)
    keep_freed_memory()
    print(report.machine("torch", "zstandard", "zipnn"))
    coders = [xor_with_zstd(), zipnn_delta(), *ours()]
    runs = {
        "fine-tune": measure(f"Fine-tuning {histories.PRETRAINED} at 2e-5", coders, fine_tune),
        "pretraining": measure("Pretraining a small GPT-2 at 6e-4", coders, pretraining),
    }
    judge(runs["fine-tune"])
    figures = {
        f"{run}, {part}, {gap}": {name: asdict(result) for name, result in found.items()}
        for run, results in runs.items()
        for (part, gap), found in results.items()
    }
    report.record("differences", figures)


if __name__ == "__main__":
    main()
