"""numpy arrays as tensors of the core."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_NATIVE = {
    np.dtype(name): name
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


def stored_as(dtype: np.dtype[Any], shape: Sequence[int]) -> tuple[str, list[int]]:
    """The dtype and shape in the file: the array's own where the core knows them, or else its bytes."""
    name = _NATIVE.get(dtype)
    return (name, list(shape)) if name else ("uint8", [*shape, dtype.itemsize])


def describe(array: np.ndarray[Any, Any]) -> tuple[int, str, list[int], tuple[()], int]:
    """Of a contiguous array, as `_tensors.describe` is of a tensor."""
    return array.ctypes.data, *stored_as(array.dtype, array.shape), (), -1


def dtype_of(descr: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.hasobject:  # Its bytes would be taken for pointers.
        raise ValueError("an array holds Python objects")
    return dtype
