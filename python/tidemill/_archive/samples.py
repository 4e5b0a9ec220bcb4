"""Tells models apart by samples of their tensors, since reading them whole would take minutes."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

_SAMPLES = 4
_SAMPLE_BYTES = 4096


def sample_digests(files: Iterable[Path]) -> dict[str, str]:
    """For each tensor of valid safetensors files. Runs store these, so docs/layouts.md specifies them."""
    digests = {}
    for path in files:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            for name in header.keys() - {"__metadata__"}:
                start, end = header[name]["data_offsets"]
                digest = hashlib.sha256(f"{header[name]['dtype']} {header[name]['shape']}".encode())
                size = min(_SAMPLE_BYTES, end - start)
                for sample in range(_SAMPLES):
                    offset = start + (end - start - size) * sample // (_SAMPLES - 1)
                    digest.update(os.pread(file.fileno(), size, 8 + length + offset))
                digests[name] = digest.hexdigest()
    return digests
