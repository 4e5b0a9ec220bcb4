"""The list of what an archive holds: from a folder on disk, to the index's metadata, and back.

"Archives" in docs/format.md specifies it. Whatever `parse` returns is safe to create below one folder.
"""

import json
import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from tidemill import _core
from tidemill._core import CorruptionError, Error
from tidemill._state import tree

NEWEST_VERSION = 2  # Only for an archive that needs a base.
MAX_MEMBERS = 1_000_000
MAX_DEPTH = 100


@dataclass
class Member:
    kind: str  # "file", "folder" or "link".
    path: str  # Empty for the root.
    mode: int
    modified_ns: int
    tensors: int = 0  # How many of the archive's tensors a file is.
    target: str = ""  # The path of the file or folder that a link leads to.


@dataclass(frozen=True)
class Found:
    member: Member
    source: Path
    size: int


class Needed(NamedTuple):
    position: int  # Of the archive's tensor, which has the same dtype and shape.
    name: str  # In the base.
    hash: str


class BaseRecord(NamedTuple):
    path: str  # Where the base was.
    tensors: list[Needed]


class Contents(NamedTuple):
    members: list[Member]
    base: BaseRecord | None


def scan(root: Path) -> list[Found]:
    """Parents come before what they hold. A link that leaves `root` stands for what it leads to."""
    root = Path(os.path.realpath(root))
    status = root.stat()
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise Error(f"cannot pack {root}: it is neither a regular file nor a folder")
    found = []
    for item in _walk(root, root, "", ()):
        found.append(item)
        if len(found) > MAX_MEMBERS:
            raise Error(f"cannot pack {root}: it passes the limit of {MAX_MEMBERS:,} files and folders")
    return found


def _walk(root: Path, source: Path, path: str, above: tuple[Path, ...]) -> Iterator[Found]:
    if len(above) > MAX_DEPTH:
        raise Error(f"cannot pack {root}: its folders are nested over {MAX_DEPTH} deep")
    is_link = source.is_symlink()
    if is_link and not os.path.exists(source):
        warnings.warn(
            f"{source} is left out: it links to {os.readlink(source)}, which is absent", stacklevel=1
        )
        return
    status = source.stat()
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        warnings.warn(f"{source} is left out: it is a pipe, a socket or a device", stacklevel=1)
        return
    real = Path(os.path.realpath(source)) if is_link else source
    member = Member("file", path, status.st_mode & 0o777, status.st_mtime_ns)
    if is_link and real.is_relative_to(root):
        member.kind, member.target = "link", "/".join(real.relative_to(root).parts)
    elif stat.S_ISDIR(status.st_mode):
        if any(folder.is_relative_to(real) for folder in above):
            raise Error(f"cannot pack {source}: it links to {real}, which holds it; remove the link")
        member.kind = "folder"
    yield Found(member, real, status.st_size if member.kind == "file" else 0)
    if member.kind == "folder":
        for name in sorted(os.listdir(real)):
            yield from _walk(root, real / name, f"{path}/{name}" if path else name, (*above, real))


def _stored(path: str) -> str:
    """Names are bytes, so an archive must not depend on the locale that it was made in."""
    return os.fsencode(path).decode(errors="surrogateescape")


def _local(path: str) -> str:
    return os.fsdecode(path.encode(errors="surrogateescape"))


def to_text(members: Sequence[Member], base: BaseRecord | None = None) -> str:
    rows = [[_stored(cell) if isinstance(cell, str) else cell for cell in astuple(each)] for each in members]
    fields = [2, rows, [_stored(base.path), base.tensors]] if base else [1, rows]
    return json.dumps(["archive", *fields], separators=(",", ":"))


def parse(reader: _core.Reader) -> list[Member]:
    return read(reader).members


def read(reader: _core.Reader) -> Contents:
    where = reader.path
    text = reader.metadata(0)
    if not tree.is_archive(text):
        raise Error(f"{where} is saved state, not an archive; `tidemill export` writes out its weights")
    match tree.read_json(text, where):
        case [_, int(version), *_] if not 1 <= version <= NEWEST_VERSION:
            raise Error(
                f"{where} is an archive of version {version}, and this release reads versions up to "
                f"{NEWEST_VERSION}; upgrade tidemill"
            )
        case [_, int(version), list(rows), *rest] if 0 < len(rows) <= MAX_MEMBERS:
            try:
                members = [_parse_row(row) for row in rows]
                _check(members, len(reader.entries(0)))
                base = _parse_base(version, rest, _core.tensors_over_a_base(reader))
            except ValueError as error:
                raise CorruptionError(f"cannot read {where}: {error}") from None
            return Contents(members, base)
    raise CorruptionError(
        f"cannot read {where}: it does not list from 1 to {MAX_MEMBERS:,} files and folders"
    )


def _parse_row(row: object) -> Member:
    match row:
        case ["file" | "folder" | "link" as kind, str(path), int(mode), int(time), int(tensors), str(target)]:
            if 0 <= mode <= 0o777 and abs(time) < 2**63 and tensors >= 0 and (kind == "file" or not tensors):
                return Member(kind, _local(path), mode, time, tensors, _local(target))
    raise ValueError("its list of files is malformed")


def _parse_base(version: int, fields: list[object], positions: list[int]) -> BaseRecord | None:
    match version, fields:
        case 1, [] if not positions:
            return None
        case 2, [[str(path), list(rows)]] if positions and path.startswith("/") and "\0" not in path:
            tensors = [_parse_needed(row) for row in rows]
            if [needed.position for needed in tensors] == positions:
                return BaseRecord(_local(path), tensors)
    raise ValueError("what it says of its base does not fit its tensors")


def _parse_needed(row: object) -> Needed:
    match row:
        case [int(position), str(name), str(hash)] if re.fullmatch("[0-9a-f]{32}", hash):
            return Needed(position, name, hash)
    raise ValueError("its list of the base's tensors is malformed")


def _check(members: Sequence[Member], tensors: int) -> None:
    if members[0].path:
        raise ValueError("its list of files does not start with the root")
    kinds = {"": members[0].kind}
    for member in members[1:]:
        parts = member.path.split("/")
        if (
            "\0" in member.path
            or {"", ".", ".."} & set(parts)
            or len(parts) > MAX_DEPTH
            or kinds.get("/".join(parts[:-1])) != "folder"
        ):
            raise ValueError(f"{member.path[:200]!r} is not a name inside one of its folders")
        if member.path in kinds:
            raise ValueError(f"it lists {member.path[:200]!r} twice")
        kinds[member.path] = member.kind
    for member in members:
        if member.kind == "link" and kinds.get(member.target) not in ("file", "folder"):
            raise ValueError(f"the link {member.path[:200]!r} leads to nothing that it holds")
    if sum(member.tensors for member in members) != tensors:
        raise ValueError("its files do not add up to its tensors")
