"""Reads a pickle with an allow-list. It imports nothing, and calls only what is listed here or by the caller.

torch.load(weights_only=True) does not serve: it cannot leave tensors unread, it reads only protocol 2, and
newer releases refuse the legacy format.
"""

import pickle
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta, timezone
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import numpy as np
import torch

from tidemill._core import CorruptionError, Error
from tidemill._state.tree import MAX_DEPTH

MAX_PICKLE_BYTES = 1 << 30
# A value that the pickle refers to twice counts twice, since it will be written twice.
MAX_VALUES = 50_000_000

_LAYOUTS = {str(each): each for each in vars(torch).values() if isinstance(each, torch.layout)}


class Refused(Error):
    """The input is sound, as far as is known, but holds something that convert does not take."""


class Internal:
    """What serves only to build a value, and must not end up in a state."""


class Record(Internal):
    """Stands for an instance of a class that is not to be made. It keeps the pickled `state`."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass


class _Version:
    def __new__(cls, text: str) -> Any:
        return torch.torch_version.TorchVersion("".join([text]))  # Only of text: str() of a list may be huge.


def _bytes(kind: Any, data: Any = b"") -> Any:
    return kind(memoryview(data))  # Not a number, which would ask for that much memory.


def _latin_1(text: str, encoding: str) -> bytes:
    return text.encode({"latin1": "latin-1", "latin-1": "latin-1"}[encoding])


def _numpy_dtype(code: str, *_: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSU]\d+", code):
        raise Refused(f"it holds a numpy array of {code[:20]!r}, which is neither numbers nor text")
    return np.dtype(code, copy=True)


def _numpy_array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype):
        raise TypeError("an array has no dtype")
    return np.ndarray(shape, dtype, _bytes(bytearray, data), order=order)


_ALLOWED: dict[str, Any] = {
    **{
        f"{kind.__module__}.{kind.__name__}": kind
        for kind in (
            *(bool, complex, dict, float, frozenset, int, list, set, slice),
            *(Counter, OrderedDict, defaultdict, deque, Namespace, SimpleNamespace),
            *(date, datetime, time, timedelta, timezone, torch.Size, torch.device),
        )
    },
    **{f"torch.{name}": each for name, each in vars(torch).items() if isinstance(each, torch.dtype)},
    **{
        f"{module}.{name}": kind
        for module in ("pathlib", "pathlib._local")
        for name, kind in {
            "PosixPath": Path,
            "PurePosixPath": PurePosixPath,
            "WindowsPath": PureWindowsPath,
            "PureWindowsPath": PureWindowsPath,
        }.items()
    },
    **{
        f"numpy.{core}.{name}": function
        for core in ("core", "_core")
        for name, function in {
            "multiarray._reconstruct": lambda *_: np.empty(0),
            "multiarray.scalar": lambda dtype, data: _numpy_array(data, dtype, ())[()],
            "numeric._frombuffer": _numpy_array,
        }.items()
    },
    "numpy.dtype": _numpy_dtype,
    "numpy.ndarray": Record,
    "builtins.bytes": partial(_bytes, bytes),
    "builtins.bytearray": partial(_bytes, bytearray),
    "_codecs.encode": _latin_1,
    "torch.serialization._get_layout": _LAYOUTS.__getitem__,
    "torch.torch_version.TorchVersion": _Version,
    # Lightning turns the hyperparameters back into this class when it loads them.
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
    "lightning.pytorch.utilities.parsing.AttributeDict": dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": dict,
}
# Protocol 2 uses Python 2's names.
_RENAMED = {"__builtin__": "builtins", "long": "int"}


class Unpickler(pickle._Unpickler):
    """The one written in Python, so that opcodes can be checked."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes], allowed: Mapping[str, Any]) -> None:
        super().__init__(file, encoding="utf-8")
        self._allowed = allowed
        self._tuples: dict[int, tuple[Any, int, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{_RENAMED.get(module, module)}.{_RENAMED.get(name, name)}"
        if (found := self._allowed.get(full, _ALLOWED.get(full))) is None:
            raise Refused(f"it needs {full[:200]}, which convert does not load, since a pickle can run code")
        if isinstance(found, Refused):
            raise Refused(*found.args)
        return found

    def _load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Record):
            target.state = state
        elif type(target) is np.ndarray:
            *_, shape, dtype, is_fortran, data = state
            checked = _numpy_array(data, dtype, shape, "F" if is_fortran else "C")
            target.__setstate__(checked.__reduce__()[2])
        elif isinstance(target, np.dtype):  # Only the byte order is taken: the rest could claim pointers.
            target.__setstate__(target.newbyteorder(state[1]).__reduce__()[2])  # type: ignore[attr-defined]
        elif type(target) in (Namespace, SimpleNamespace) or (
            type(target) is OrderedDict and [*state] == ["_metadata"]
        ):
            vars(target).update(state)
        elif state:
            raise Refused(f"it sets attributes of a {type(target).__name__}, which convert cannot keep")

    def _load_bytearray(self) -> None:
        """The usual one allocates whatever size the pickle claims."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _check_tuple(self) -> None:
        """Hashing a tuple has no limit on time or on the stack, and any tuple may become a key."""
        if type(made := self.stack[-1]) is tuple:
            inner = [self._tuples[id(each)] for each in made if id(each) in self._tuples]
            count = len(made) + sum(each[1] for each in inner)
            depth = 1 + max((each[2] for each in inner), default=0)
            check_size(count, depth)
            self._tuples[id(made)] = made, count, depth


def _then_check(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def checked(unpickler: Unpickler) -> None:
        load(unpickler)
        unpickler._check_tuple()

    return checked


Unpickler.dispatch[pickle.BUILD[0]] = Unpickler._load_build
Unpickler.dispatch[pickle.BYTEARRAY8[0]] = Unpickler._load_bytearray
for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
    Unpickler.dispatch[_code] = _then_check(Unpickler.dispatch[_code])
# Extension codes go around find_class, and the others are older than protocol 2.
for _code in pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.INST + pickle.OBJ:
    del Unpickler.dispatch[_code]


def check_size(count: int, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Refused(f"it is nested over {MAX_DEPTH} deep, or contains itself")
    if count > MAX_VALUES:
        raise Refused(f"it holds over {MAX_VALUES:,} values, counting each reference to one")


def check_state(state: Any) -> None:
    """Checks the limits, in time that goes by the pickle's size, even if it refers to one list very often."""
    known: dict[int, tuple[int, int]] = {}

    def measure(value: Any, depth: int) -> tuple[int, int]:
        """How many values it holds, and how deep."""
        if isinstance(value, str | bytes | bytearray):
            return 1 + len(value) // 64, 0
        if callable(value) or isinstance(value, Internal):
            raise Refused("it holds a class, a function or a bare storage as a value")
        if not isinstance(value, _CONTAINERS):
            return 1, 0
        if id(value) not in known:
            check_size(0, depth)
            below = [measure(each, depth + 1) for each in _held(value)]
            known[id(value)] = 1 + sum(each[0] for each in below), 1 + max((x[1] for x in below), default=0)
            check_size(*known[id(value)])
        return known[id(value)]

    measure(state, 1)


_CONTAINERS = (dict, list, tuple, set, frozenset, deque, slice, Namespace, SimpleNamespace)


def _held(value: Any) -> Iterator[Any]:
    yield from getattr(value, "__dict__", {}).values()
    if isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    elif not isinstance(value, Namespace | SimpleNamespace):
        yield from value
    if isinstance(value, dict):
        yield from value.values()


def check_length(size: int) -> None:
    if size > MAX_PICKLE_BYTES:
        raise Refused("its pickle, which holds all but the tensors, passes the limit of 1 GiB")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """A damaged pickle or archive can raise nearly anything, from any function that it may call."""
    try:
        yield
    except Refused as error:
        raise Error(f"cannot convert {what}: {error}") from None
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        cause = str(error)[:200] if type(error) is not KeyError else f"unexpected {str(error)[:40]}"
        raise CorruptionError(
            f"cannot read {what}: it is damaged or cut short ({cause or type(error).__name__}); "
            "copy it again, or take an earlier checkpoint"
        ) from None
