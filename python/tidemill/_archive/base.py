"""The model that an archive is stored against: where it is, and which of its tensors serves for which.

A base is known by the contents of its tensors, so it may be moved, renamed or sharded anew.
"""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tidemill import _core
from tidemill._archive import layout
from tidemill._archive.members import BaseRecord, Needed
from tidemill._core import Error
from tidemill._storage.location import is_url

Advance = Callable[[int], None]
_Key = tuple[str, str, tuple[int, ...]]


class BaseTensor(NamedTuple):
    file: Path
    place: layout.Placed

    def for_core(self) -> _core.BaseTensor:
        return _core.BaseTensor(self.file, self.place.start, self.place.size)


class Base:
    """A safetensors file, a folder of them, or the name of a model in the Hugging Face cache."""

    def __init__(self, name: str) -> None:
        self.path = _locate(name)
        self.files = list(_weight_files(self.path)) if self.path.is_dir() else [self.path]
        self._stamps = [_stamp(file) for file in self.files]
        self._by_name: dict[_Key, list[BaseTensor]] = defaultdict(list)
        self._by_short_name: dict[_Key, list[BaseTensor]] = defaultdict(list)
        for file in self.files:
            for place in _tensors_in(file):
                kind = place.dtype, tuple(place.shape)
                self._by_name[place.name, *kind].append(BaseTensor(file, place))
                self._by_short_name[_short(place.name), *kind].append(BaseTensor(file, place))
        if not self._by_name:
            cure = "" if self.path.is_dir() else "; if it is an archive, unpack it first"
            raise Error(f"the base {self.path} has no tensors in safetensors files{cure}")

    def match(self, tensor: layout.Placed, folder: str) -> BaseTensor | None:
        """For a tensor of a file in `folder`, which tells apart the models of a pipeline."""
        kind = tensor.dtype, tuple(tensor.shape)
        found = (
            self._by_name.get((tensor.name, *kind))
            or self._by_name.get((_short(tensor.name), *kind))
            or self._by_short_name.get((tensor.name, *kind), [])
        )
        return min(found, key=lambda each: each.file.parent != self.path / folder, default=None)

    def record(self, used: dict[int, BaseTensor], threads: int, advance: Advance) -> BaseRecord:
        """`used` goes by the positions of the archive's tensors."""
        hashes = _core.hash_tensors([each.for_core() for each in used.values()], threads, advance)
        pairs = zip(used.items(), hashes, strict=True)
        return BaseRecord(str(self.path), [Needed(at, each.place.name, hash) for (at, each), hash in pairs])

    def find(
        self, reader: _core.Reader, record: BaseRecord, threads: int, advance: Advance
    ) -> dict[int, _core.BaseTensor]:
        """Each tensor that the archive needs, by position. It reads them all, to check their hashes."""
        entries = reader.entries(0)
        candidates = {}
        for needed in record.tensors:
            _, dtype, shape, *_ = entries[needed.position]
            candidates[needed] = self._by_name.get((needed.name, dtype, tuple(shape)), [])
        if lacking := [needed for needed, found in candidates.items() if not found]:
            _, dtype, shape, *_ = entries[lacking[0].position]
            cause = f"it lacks {len(lacking):,} of the {len(candidates):,} tensors needed"
            raise self._wrong(reader, record, f"{cause}, such as {lacking[0].name}, {dtype}{list(shape)}")

        distinct = {(each.file, each.place.start): each for found in candidates.values() for each in found}
        tensors = {place: each.for_core() for place, each in distinct.items()}
        hashes = dict(zip(tensors, _core.hash_tensors([*tensors.values()], threads, advance), strict=True))
        right = {
            needed.position: tensors[each.file, each.place.start]
            for needed, found in candidates.items()
            for each in found
            if hashes[each.file, each.place.start] == needed.hash
        }
        if other := [needed.name for needed in record.tensors if needed.position not in right]:
            cause = f"it has other values in {len(other):,} of the {len(candidates):,} tensors needed"
            raise self._wrong(reader, record, f"{cause}, such as {other[0]}")
        return right

    def _wrong(self, reader: _core.Reader, record: BaseRecord, cause: str) -> Error:
        return Error(
            f"{self.path} is not the base of {reader.path}: {cause}; "
            f"give --base the model that was in {record.path} when it was packed"
        )

    def has_files_in(self, path: Path) -> bool:
        return any(
            file.is_relative_to(path) or Path(os.path.realpath(file)).is_relative_to(path)
            for file in self.files
        )

    def protect_from(self, out: Path) -> None:
        if self.has_files_in(out):
            raise Error(f"cannot write {out}: that would replace the base")

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A base that changes while it is read would otherwise pass for damage, or spoil a new archive."""
        try:
            yield
        finally:
            for file, stamp in zip(self.files, self._stamps, strict=True):
                if _stamp(file) != stamp:
                    raise Error(
                        f"cannot use {file} as a base: it changed meanwhile; wait until it is written"
                    )


def base_of(reader: _core.Reader, record: BaseRecord, given: str | None) -> Base:
    """The base that the user gave, or else the one where the archive says that it was."""
    if given is None and not os.path.exists(record.path):
        raise Error(
            f"{reader.path} needs its base, the model that was in {record.path} when it was packed; "
            "say where that is now with --base"
        )
    return Base(record.path if given is None else given)


def needed_bytes(reader: _core.Reader, record: BaseRecord) -> int:
    entries = reader.entries(0)
    return sum(entries[needed.position][3] for needed in record.tensors)


def _short(name: str) -> str:
    """transformers puts `transformer.` or the like before the names of a model that gains a head."""
    return name.partition(".")[2] or name


def _stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _locate(name: str) -> Path:
    if not name or is_url(name):
        raise Error(f"expected the base's local path, found {name!r}")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return Path(os.path.realpath(path))
    if path.is_file():  # In the Hugging Face cache, a link says more than the file that it leads to.
        return Path(os.path.realpath(path.parent), path.name)
    if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        with suppress(ImportError, ValueError):  # The latter for a name that no model can have.
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                return Path(os.path.realpath(Path(config).parent))
    raise Error(f"the base {name} is not a file, a folder or a model in the Hugging Face cache")


def _weight_files(root: Path) -> Iterator[Path]:
    """Those of a folder come before those of its subfolders."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            if name.endswith(".safetensors") and not name.startswith(".") and Path(folder, name).is_file():
                yield Path(folder, name)


def _tensors_in(file: Path) -> Sequence[layout.Placed]:
    try:
        return layout.named_tensors(file)
    except ValueError as error:
        warnings.warn(f"{file} is left out of the base: {str(error)[:100]}", stacklevel=1)
        return []
