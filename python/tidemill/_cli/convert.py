"""`tidemill convert`: between tidemill, torch.save and DCP, or a copy of a checkpoint that stands alone."""

import re
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidemill import _core
from tidemill._cli import flags, saved
from tidemill._cli.terminal import note, print_json, say
from tidemill._cli.units import format_size
from tidemill._convert import formats
from tidemill._convert.files import Files
from tidemill._convert.formats import DCP, TIDEMILL
from tidemill._convert.outputs import Output, copy_whole
from tidemill._core import Error
from tidemill._state.reader import read, sizes
from tidemill._storage.location import Location, locate

if TYPE_CHECKING:
    from tidemill._convert.conversion import Request

# As `is_ours` in src/store/names.h.
_OURS = re.compile(
    r"(manifest|rank-\d+)(\.[0-9a-f]{16})?\.(tide|tide\.partial|failed)|base-of-\d+-step-\d+"
    r"|damaged\.txt|\.begun"
)


@dataclass(frozen=True)
class _Wanted:
    target: Output
    format: str
    as_step: int | None
    rank: int | None
    keep_keys: bool

    def step(self, found: int | None) -> int | None:
        """That of the output, given that of the input. A Checkpointer goes by the folder's name."""
        named = re.search(r"/\d+-step-(\d+)$", self.target.path) if self.format == TIDEMILL else None
        if named and found not in (None, int(named[1])):
            raise Error(f"cannot write {self.target.path}: the checkpoint is of step {found}; name it so")
        return self.as_step if self.as_step is not None else int(named[1]) if named else found

    def request(self, found: int | None) -> "Request":
        from tidemill._convert.conversion import Request

        return Request(self.target, self.format, self.step(found), self.as_step is not None, self.keep_keys)


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="IN", help="A torch.save file, a DCP folder, or any of tidemill's. It may be a URL."
        ),
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new file or folder, or its URL.")],
    step: Annotated[int | None, flags.count("Of a folder. [default: the newest]", at_least=0)] = None,
    to: Annotated[
        str | None,
        flags.choice("[default: by OUT's name]", *formats.ALL, aliases={"torch.save": formats.TORCH}),
    ] = None,
    as_step: Annotated[
        int | None, flags.count("Add it as this step to OUT, a Checkpointer's folder.", at_least=0)
    ] = None,
    rank: Annotated[
        int | None, flags.count("Take this rank's values where the ranks saved their own.", at_least=0)
    ] = None,
    keep_keys: Annotated[
        bool, typer.Option("--keep-keys", help="For DCP, do not rename keys as get_state_dict does.")
    ] = False,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Convert between tidemill, torch.save and DCP, or copy a checkpoint so that it stands alone.

    OUT is a torch.save file if it ends in .pt, .pth, .bin or .ckpt, a DCP folder for .dcp or .distcp, one
    tidemill file for .tide, and otherwise one tidemill checkpoint. To resume from it with a Checkpointer,
    give that Checkpointer's folder as OUT, and --as-step.
    """
    if as_step is not None and to not in (None, TIDEMILL):
        raise flags.UsageError("--as-step writes into a Checkpointer's folder, so leave out --to")
    chosen = to or (formats.named(out) if as_step is None else TIDEMILL)
    if keep_keys and chosen != DCP:
        raise flags.UsageError("--keep-keys goes only with --to dcp; no other output has its keys changed")
    origin, wanted = locate(source), _Wanted(Output(out, force=force), chosen, as_step, rank, keep_keys)
    if as_step is None:
        wanted.target.check_free()
    else:
        wanted.target.check_step(as_step)
    with (files := Files(source, wanted.target.scratch())).in_use():
        if (kind := formats.found(origin, files)) == TIDEMILL:
            done = read(lambda: saved.open_step(source, step), lambda x: _from_ours(x, origin, files, wanted))
        elif step is not None or rank is not None:
            raise Error(
                f"--step and --rank choose among tidemill's checkpoints, and {origin.path} is not one; "
                "--as-step gives the output a step"
            )
        else:
            from tidemill._convert.conversion import from_pytorch

            names = origin.storage.names(origin.path) if kind == DCP else []
            done = from_pytorch(files, kind, wanted.request(None))
            # Such as Lightning's meta.pt, which has its progress and its schedulers.
            done["not_copied"] = files.unopened(name for name in names if not name.endswith(".distcp"))
    usual = {"path": wanted.target.path, "source": origin.path, "step": None, "format": chosen}
    _report(usual | {"thinned": False, "not_copied": []} | done, json)


def _report(done: dict[str, Any], json: bool) -> None:
    if done["not_copied"]:
        note(f"note: not copied, since another program wrote them: {', '.join(done['not_copied'])}")
    if done["thinned"]:
        note("note: it was thinned to its weights, so an optimizer cannot resume from the copy either")
    if json:
        return print_json(done)
    step = "" if done["step"] is None else f"step {done['step']}, "
    kind = "" if done["format"] == TIDEMILL else f"{done['format']}, "
    return say(f"{done['path']}: {kind}{step}{format_size(done['stored_bytes'])}, from {done['source']}")


def _from_ours(reader: _core.Reader, origin: Location, files: Files, wanted: _Wanted) -> dict[str, Any]:
    names = [] if reader.step is None else origin.storage.names(reader.path)
    facts: dict[str, Any] = {
        "source": reader.path,
        "step": wanted.step(reader.step),
        "thinned": reader.thinned,
        "not_copied": sorted(name for name in names if not _OURS.fullmatch(name)),
    }
    if wanted.format != TIDEMILL or reader.step is None or (wanted.as_step, wanted.rank) != (None, None):
        from tidemill._convert.conversion import from_tidemill

        return facts | from_tidemill(reader, wanted.rank, files, wanted.request(reader.step))
    with wanted.target.new(reader.path, folder=True) as folder:
        copy_whole(reader, wanted.target.storage, folder)
        with closing(_core.Reader.open_folder(wanted.target.storage, folder)) as copy:
            raw, stored = sizes(copy)
    return facts | {"raw_bytes": raw, "stored_bytes": stored}
