"""`tidemill pack`: compresses a file or a folder into an archive."""

from typing import Annotated

import typer

from tidemill import Error, _core
from tidemill._archive import layout, members
from tidemill._cli import flags, output
from tidemill._cli.terminal import counting, print_json, say
from tidemill._cli.units import format_size, plural


def pack(
    source: Annotated[str, typer.Argument(metavar="IN", help="A file or a folder.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The archive, by custom NAME.tide.")],
    codec: Annotated[str, flags.choice("How to compress.", "auto", "ans", "zstd", "none")] = "auto",
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Compress safetensors, PyTorch files or a whole folder, to come back byte for byte."""
    root, target = output.local_path(source), output.local_path(out)
    found = members.scan(root)
    files = [item for item in found if item.member.kind == "file"]
    if target in {item.source for item in files}:
        raise Error(f"cannot write {target}: that would replace the input")
    raw = sum(item.size for item in files)
    with (
        output.staged(target, source=root, folder=False, force=force) as new,
        counting("packing", raw) as advance,
    ):
        packer = _core.Packer(new, codec, threads or 0)
        for item in files:
            spans = layout.spans(item.source, item.member.path or root.name, item.size)
            packer.add(item.source, spans, advance)
            item.member.tensors = len(spans)
        for item in files:
            now = item.source.stat()
            if (now.st_size, now.st_mtime_ns) != (item.size, item.member.modified_ns):
                raise Error(f"cannot pack {item.source}: it changed meanwhile; wait until it is written")
        stored = packer.finish(members.to_text([item.member for item in found]))
    ratio = raw / stored
    if json:
        print_json(
            {"path": target, "files": len(files), "raw_bytes": raw, "stored_bytes": stored, "ratio": ratio}
        )
    else:
        sizes = f"{format_size(raw)} to {format_size(stored)}"
        say(f"{target}: {plural(len(files), 'file')}, {sizes}, ratio {ratio:.3f}")
