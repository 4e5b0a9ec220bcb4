"""`tidemill pack`: compresses a file or a folder into an archive."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tidemill import Error, _core
from tidemill._archive import members
from tidemill._archive.base import Base
from tidemill._archive.packing import Packing
from tidemill._cli import flags, output
from tidemill._cli.terminal import counting, note, print_json, say
from tidemill._cli.units import format_size, plural


def pack(
    source: Annotated[str, typer.Argument(metavar="IN", help="A file or a folder.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The archive, by custom NAME.tide.")],
    codec: Annotated[str, flags.choice("How to compress.", "auto", "ans", "zstd", "none")] = "auto",
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Store only the differences from the model that IN was fine-tuned from: a folder, a "
            "safetensors file or a cached Hugging Face name. unpack then needs it too.",
        ),
    ] = None,
) -> None:
    """Compress safetensors, PyTorch files or a whole folder, to come back byte for byte."""
    root, target = output.local_path(source), output.local_path(out)
    found = members.scan(root)
    files = [item for item in found if item.member.kind == "file"]
    if target in {item.source for item in files}:
        raise Error(f"cannot write {target}: that would replace the input")
    origin = None if base is None else Base(base)
    if origin:
        origin.protect_from(target)
        if origin.has_files_in(Path(os.path.realpath(root))):
            raise Error(
                f"cannot pack {root} against {origin.path}: the archive would need the very files that it "
                "stands for; give a base whose files are outside the input"
            )
    raw = sum(item.size for item in files)
    with (
        output.staged(target, source=root, folder=False, force=force) as new,
        origin.unchanged() if origin else nullcontext(),
    ):
        packer = _core.Packer(new, codec, threads or 0)
        packing = Packing(packer, origin)
        with counting("packing", raw) as advance:
            for item in files:
                packing.add(item, root, advance)
        for item in files:
            now = item.source.stat()
            if (now.st_size, now.st_mtime_ns) != (item.size, item.member.modified_ns):
                raise Error(f"cannot pack {item.source}: it changed meanwhile; wait until it is written")
        record = None
        if origin and packing.used:
            with counting(
                "hashing the base", sum(each.place.size for each in packing.used.values())
            ) as advance:
                record = origin.record(packing.used, threads or 0, advance)
        stored = packer.finish(members.to_text([item.member for item in found], record))
    ratio = raw / stored
    facts = {"path": target, "files": len(files), "raw_bytes": raw, "stored_bytes": stored, "ratio": ratio}
    if origin:
        _note_what_gained_nothing(packing)
        facts["base"] = record.path if record else None
        facts |= {"matched_tensors": packing.matched, "unmatched_tensors": len(packing.unmatched)}
    if json:
        print_json(facts)
    else:
        sizes = f"{format_size(raw)} to {format_size(stored)}"
        say(f"{target}: {plural(len(files), 'file')}, {sizes}, ratio {ratio:.3f}")
        if record:
            say(f"To unpack it you need its base, so keep {record.path}")


def _note_what_gained_nothing(packing: Packing) -> None:
    if packing.unmatched:
        first, total = packing.unmatched[0], packing.matched + len(packing.unmatched)
        note(
            "note: the base has no tensor of the same name, dtype and shape for "
            f"{len(packing.unmatched):,} of {plural(total, 'tensor')}, "
            f"such as {first.name}, {first.dtype}{first.shape}"
        )
    elif not packing.matched:
        note("note: only tensors in safetensors files are matched with a base, and the input has none")
    if not packing.used:
        note("note: the base saved nothing, so the archive does not need it")
