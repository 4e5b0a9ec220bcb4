"""`tidemill unpack`: gives back what `pack` was given."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tidemill import Error, _core
from tidemill._archive import members
from tidemill._cli import flags, output
from tidemill._cli.terminal import counting, print_json, say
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
) -> None:
    """Give back the file or folder in an archive."""
    location, target = locate(archive), output.local_path(out)
    if location.is_folder():
        raise Error(f"{location.path} is a folder, not an archive")
    reader = _core.Reader.open_file(location.storage, location.path)
    listed = members.parse(reader)
    raw, stored = sizes(reader)
    with (
        output.staged(target, source=location.path, folder=listed[0].kind == "folder", force=force) as new,
        counting("unpacking", raw) as advance,
    ):
        unpacker = _core.Unpacker(reader, threads or 0)
        first = 0
        for member in listed:
            if member.kind == "folder":
                (new / member.path).mkdir()
            elif member.kind == "file":
                unpacker.extract(first, member.tensors, new / member.path, advance)
                first += member.tensors
        _finish(new, listed)
    files = sum(member.kind == "file" for member in listed)
    if json:
        print_json({"path": target, "files": files, "raw_bytes": raw, "stored_bytes": stored})
    else:
        say(f"{target}: {plural(files, 'file')}, {format_size(raw)}")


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
