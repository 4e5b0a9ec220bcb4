"""`pack` and `unpack`. The bytes go from file to file inside the core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tidemill import _core
from tidemill._archive import layout, members
from tidemill._cli import output
from tidemill._cli.terminal import counting
from tidemill._core import Error
from tidemill._state.reader import sizes
from tidemill._storage import publish
from tidemill._storage.location import locate


@dataclass(frozen=True)
class Packed:
    path: str
    files: int
    raw_bytes: int
    stored_bytes: int


def pack(source: str, out: str, *, codec: str = "auto", threads: int = 0, force: bool = False) -> Packed:
    root, target = output.local_path(source), output.local_path(out)
    found = members.scan(root)
    files = [item for item in found if item.member.kind == "file"]
    if target in {item.source for item in files}:
        raise Error(f"cannot write {target}: that would replace the input")
    raw = sum(item.size for item in files)
    with (
        output.staged(target, source=root, folder=False, force=force) as new,
        counting("packing", raw) as advance,
        _any_names(),
    ):
        packer = _core.Packer(new, codec, threads)
        for item in files:
            spans = layout.spans(item.source, item.member.path or root.name, item.size)
            packer.add(item.source, spans, advance)
            item.member.tensors = len(spans)
        for item in files:
            now = item.source.stat()
            if (now.st_size, now.st_mtime_ns) != (item.size, item.member.modified_ns):
                raise Error(f"cannot pack {item.source}: it changed meanwhile; wait until it is written")
        stored = packer.finish(members.to_text([item.member for item in found]))
    return Packed(str(target), len(files), raw, stored)


def unpack(archive: str, out: str, *, threads: int = 0, force: bool = False) -> Packed:
    location, target = locate(archive), output.local_path(out)
    if location.is_folder():
        raise Error(f"{location.path} is a folder, not an archive")
    reader = _core.Reader.open_file(location.storage, location.path)
    listed = members.parse(reader)
    raw, stored = sizes(reader)
    with (
        output.staged(target, source=location.path, folder=listed[0].kind == "folder", force=force) as new,
        counting("unpacking", raw) as advance,
        _any_names(),
    ):
        unpacker = _core.Unpacker(reader, threads)
        first = 0
        for member in listed:
            if member.kind == "folder":
                (new / member.path).mkdir()
            elif member.kind == "file":
                unpacker.extract(first, member.tensors, new / member.path, advance)
                first += member.tensors
        _finish(new, listed)
    return Packed(str(target), sum(member.kind == "file" for member in listed), raw, stored)


def _finish(root: Path, listed: list[members.Member]) -> None:
    # Links come last, so that nothing is written through one even where names ignore case.
    for member in listed:
        if member.kind == "link":
            path = root / member.path
            path.symlink_to(os.path.relpath(root / member.target, path.parent))
    for member in listed:
        if member.kind == "link":
            continue
        path = root / member.path
        if member.kind == "folder":
            publish.sync(path)
        try:
            os.utime(path, ns=(member.modified_ns, member.modified_ns))
            path.chmod(member.mode | (0o700 if member.kind == "folder" else 0))
        except OSError:
            pass  # Mounted buckets and Windows shares have neither, and the bytes are what matters.


@contextmanager
def _any_names() -> Iterator[None]:
    """An error of the core that quotes a name which is not UTF-8 arrives as a failure to decode it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise Error(error.object.decode(errors="backslashreplace")) from None
