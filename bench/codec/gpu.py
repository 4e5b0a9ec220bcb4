"""The codec's speed on a GPU, from device memory to device memory, beside nvCOMP's ANS and zstd.

The data is synthetic: normal weights, and moments with a scale for each row and column.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

import tidemill
from bench import report
from bench.codec import nvcomp
from tidemill import _core
from tidemill._tensors import view

Measure = Callable[[torch.Tensor], tuple[int, float, float]]


def make_state(side: int) -> list[torch.Tensor]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda")

    scale = (normal(side, 1) + normal(1, side) - 14).exp2()
    square = scale.square() * (normal(side, side) / 2).exp2()
    return [(normal(side, side) / 50).bfloat16(), normal(side, side) * scale, square]


def kernels(tensor: torch.Tensor) -> tuple[int, float, float]:
    scratch = torch.empty(5 * tensor.nbytes + (8 << 20), dtype=torch.uint8, device="cuda")
    codec = _core.DeviceCodec(view(scratch), torch.cuda.current_stream().cuda_stream, "ans", 1)
    return codec.time_kernels(view(tensor))


def through_the_link(tensor: torch.Tensor) -> tuple[int, float, float]:
    start = time.perf_counter()
    blob = tidemill.compress(tensor)
    middle = time.perf_counter()
    restored = tidemill.decompress(blob, device=tensor.device)
    end = time.perf_counter()
    if not restored.equal(tensor):
        raise SystemExit("tidemill did not restore its input")
    return len(blob), middle - start, end - middle


def run(measure: Measure, state: list[torch.Tensor]) -> tuple[float, float, float]:
    """The ratio, and GB/s each way from each tensor's best of three."""
    best = [map(min, *(measure(tensor) for _ in range(3))) for tensor in state]
    stored, encode, decode = map(sum, zip(*best, strict=True))
    size = sum(tensor.nbytes for tensor in state)
    return size / stored, size / encode / 1e9, size / decode / 1e9


def main() -> None:
    small = report.gpu_parser(__doc__).parse_args().small
    if not report.has_gpu("gpu_codec"):
        return
    torch.manual_seed(0)
    state = make_state(256 if small else 16384)
    ratio, encode, decode = run(kernels, state)
    results = {
        "tidemill, checksums on": (ratio, encode, decode),
        "tidemill, each chunk also verified": (ratio, 1 / (1 / encode + 1 / decode), decode),
        "tidemill.compress, to and from unpinned host memory": run(through_the_link, state),
    }
    for peer in ("ANS", "Zstd") if nvcomp.library() else ():
        try:
            results[f"nvCOMP {peer}"] = run(partial(nvcomp.measure, peer), state)
        except RuntimeError as error:
            print(f"nvCOMP {peer} is left out: {error}")
    if not nvcomp.library():
        print("nvCOMP is not installed, so it is left out.")
    report.table(
        f"GPU codec on {torch.cuda.get_device_name()}",
        ["", "ratio", "encode GB/s", "decode GB/s"],
        [[name, *figures] for name, figures in results.items()],
    )
    report.target("GPU encode, GB/s", encode, at_least=200)
    report.target("GPU decode, GB/s", decode, at_least=200)
    report.record("gpu_codec", results)


if __name__ == "__main__":
    main()
