"""Finds the tensors in a PyTorch pickle by reading its opcodes. Nothing is imported, called or built."""

import pickletools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "BoolStorage": "bool",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ByteStorage": "uint8",
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
}
_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
_TUPLES = ("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")


class View(NamedTuple):
    """A tensor in a storage, as the pickle gives it: nothing here has been checked."""

    dtype: str
    offset: Any
    shape: Any
    strides: Any


@dataclass
class Storage:
    dtype: str = "uint8"
    views: list[View] = field(default_factory=list)


@dataclass(frozen=True)
class _Global:
    name: str


def storages(pickle: IO[bytes]) -> dict[str, Storage]:
    """Reads one pickle to its end. Raises ValueError or LookupError if it is malformed."""
    found: dict[str, Storage] = defaultdict(Storage)
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickle):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        else:
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            else:
                start = len(stack) - len(before)
            operands = stack[start:]
            stack[start:] = [_result(name, argument, operands, found)] * len(opcode.stack_after)
    return dict(found)


def _result(opcode: str, argument: Any, operands: list[Any], found: dict[str, Storage]) -> object:
    """What an opcode leaves on the stack; None for whatever has no bearing on a tensor's place."""
    if opcode in _TUPLES:
        return tuple(operands)
    match opcode, operands:
        case "GLOBAL", _:
            return _Global(argument.rpartition(" ")[2])
        case "STACK_GLOBAL", [_, str(name)]:
            return _Global(name)
        case "BINPERSID", [("storage", _Global(kind), str(key), *_)]:
            found[key].dtype = STORAGE_DTYPES.get(kind, "uint8")
            return found[key]
        case "REDUCE", [_Global(name), (Storage() as storage, offset, shape, strides, *rest)]:
            if name in _REBUILDERS:
                # Newer dtypes have no storage class, and come as an argument.
                named = len(rest) > 2 and isinstance(rest[2], _Global)
                storage.views.append(View(rest[2].name if named else storage.dtype, offset, shape, strides))
    return argument if isinstance(argument, int | str) else None
