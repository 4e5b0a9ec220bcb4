"""The GPUs that `tidemill plan --gpu` knows. Every figure is an assumption: none was measured."""

import re
from dataclasses import dataclass

_GIB = 1 << 30
# What the driver and a process's CUDA context take before anything is allocated.
_CONTEXT_BYTES = _GIB // 2
_PCIE_4, _PCIE_5 = 20 * _GIB, 40 * _GIB
# Words of a product's name that do not tell two entries apart.
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\de?|gi?b|generation|[^a-z0-9]")


@dataclass(frozen=True)
class Gpu:
    name: str
    # As the driver reports it, which for some cards is less than their name says.
    memory_gib: float
    # Sustained in bfloat16: 40 to 70% of the data sheet's dense peak, and the larger share for slower cards.
    tflops: float
    link_speed: float
    # What one GPU receives in an all-gather within a host, on the boards that have NVLink.
    nvlink_speed: float | None = None

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * _GIB)

    @property
    def free_bytes(self) -> int:
        return self.memory_bytes - _CONTEXT_BYTES


# By memory, so that the first that fits is the smallest.
GPUS = (
    Gpu("3060", 12, 18, _PCIE_4),
    Gpu("4080", 16, 65, _PCIE_4),
    Gpu("5080", 16, 75, _PCIE_5),
    Gpu("L4", 22.5, 50, _PCIE_4),
    Gpu("A10", 22.5, 60, _PCIE_4),
    Gpu("4090", 24, 110, _PCIE_4),
    Gpu("3090", 24, 50, _PCIE_4),
    Gpu("5090", 32, 145, _PCIE_5),
    Gpu("A100-40GB", 40, 170, _PCIE_4, 200 * _GIB),
    Gpu("L40S", 45, 160, _PCIE_4),
    Gpu("A40", 45, 80, _PCIE_4),
    Gpu("A6000", 48, 85, _PCIE_4),
    Gpu("6000-Ada", 48, 160, _PCIE_4),
    Gpu("H100", 79.6, 400, _PCIE_5, 300 * _GIB),
    Gpu("H100-PCIe", 79.6, 300, _PCIE_5),
    Gpu("A100-80GB", 80, 170, _PCIE_4, 200 * _GIB),
    Gpu("PRO-6000", 95.5, 250, _PCIE_5),
    Gpu("H200", 140, 400, _PCIE_5, 300 * _GIB),
    Gpu("B200", 179, 900, _PCIE_5, 600 * _GIB),
)
_ALIASES = {
    "a100": "a10080",
    "h10080": "h100",
    "h200141": "h200",
    "a10g": "a10",
    "pro6000blackwell": "pro6000",
}


def _key(name: str) -> str:
    key = _FILLER.sub("", name.lower())
    # Only the H100's two forms differ in speed.
    key = key if key.startswith("h100") else key.replace("pcie", "")
    return _ALIASES.get(key, key)


def parse_gpu(text: str) -> Gpu:
    """Takes a name as people or `nvidia-smi` write it, such as "rtx-4090" or "NVIDIA A100-SXM4-40GB"."""
    for gpu in GPUS:
        if _key(gpu.name) == _key(text):
            return gpu
    raise ValueError(
        f"expected one of {', '.join(gpu.name for gpu in GPUS)}, found {text!r}; "
        "for another GPU, give --device cuda, --device-memory and --tflops"
    )
