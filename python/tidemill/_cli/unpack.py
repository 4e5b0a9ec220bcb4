"""`tidemill unpack`: gives back what `pack` was given."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tidemill import Error, _core
from tidemill._archive import members
from tidemill._archive.base import Advance, base_of, needed_bytes
from tidemill._cli import flags, output
from tidemill._cli.terminal import counting, note, print_json, say
from tidemill._cli.units import format_size, plural
from tidemill._state.reader import sizes
from tidemill._storage import publish
from tidemill._storage.location import locate


def unpack(
    archive: Annotated[str, typer.Argument(metavar="IN", help="An archive, or its URL.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="Becomes the file or folder that was packed.")],
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="What pack's --base was. [default: where it was then]"),
    ] = None,
) -> None:
    """Give back the file or folder in an archive."""
    location, target = locate(archive), output.local_path(out)
    if location.is_folder():
        raise Error(f"{location.path} is a folder, not an archive")
    reader = _core.Reader.open_file(location.storage, location.path)
    listed, record = members.read(reader)
    origin = base_of(reader, record, base) if record else None
    if origin:
        origin.protect_from(target)
    elif base is not None:
        note(f"note: {location.path} needs no base")
    raw, stored = sizes(reader)
    with (
        output.staged(target, source=location.path, folder=listed[0].kind == "folder", force=force) as new,
        origin.unchanged() if origin else nullcontext(),
    ):
        bases = {}
        if origin and record:
            with counting("checking the base", needed_bytes(reader, record)) as advance:
                bases = origin.find(reader, record, threads or 0, advance)
        with counting("unpacking", raw) as advance:
            _extract(_core.Unpacker(reader, threads or 0, bases), new, listed, advance)
        _finish(new, listed)
    files = sum(member.kind == "file" for member in listed)
    if json:
        print_json({"path": target, "files": files, "raw_bytes": raw, "stored_bytes": stored})
    else:
        say(f"{target}: {plural(files, 'file')}, {format_size(raw)}")


def _extract(unpacker: _core.Unpacker, root: Path, listed: list[members.Member], advance: Advance) -> None:
    first = 0
    for member in listed:
        if member.kind == "folder":
            (root / member.path).mkdir()
        elif member.kind == "file":
            unpacker.extract(first, member.tensors, root / member.path, advance)
            first += member.tensors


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
