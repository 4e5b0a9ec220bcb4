"""numpy arrays as tensors of the core."""

from typing import Any

import numpy as np

_NATIVE = {
    np.dtype(name): name
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


def stored_as(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, list[int]]:
    """The dtype and shape in the file: the array's own where the core knows them, or else its bytes."""
    name = _NATIVE.get(dtype)
    return (name, list(shape)) if name else ("uint8", [*shape, dtype.itemsize])
