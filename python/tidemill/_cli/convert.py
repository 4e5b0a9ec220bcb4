"""`tidemill convert`: a checkpoint in another form. So far that is only one that stands alone."""

import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import PurePosixPath
from typing import Annotated, Any

import typer

from tidemill import _core
from tidemill._cli import flags, output, saved
from tidemill._cli.terminal import note, print_json, say, warn
from tidemill._cli.units import format_size
from tidemill._core import Error
from tidemill._state.reader import read, sizes
from tidemill._storage.location import Location, is_url, locate

_TIDEMILL, _TORCH_SAVE, _DCP = "tidemill", "torch.save", "DCP"
_SUFFIXES = dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), _TORCH_SAVE) | {".distcp": _DCP, ".dcp": _DCP}
_WRITTEN = re.compile(r"manifest\.tide|rank-\d+\.tide")
# As `is_ours` in src/store/names.h.
_OURS = re.compile(
    r"(manifest|rank-\d+)(\.[0-9a-f]{16})?\.(tide|tide\.partial|failed)|base-of-\d+-step-\d+"
    r"|damaged\.txt|\.begun"
)


def convert(
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A checkpoint, a folder of them, or the URL of either.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, or its URL.")],
    step: Annotated[int | None, flags.count("Of a folder. [default: the newest]", at_least=0)] = None,
    json: flags.Json = False,
) -> None:
    """Copy a checkpoint so that it stands alone, even if it is stored as differences.

    tidemill.load(OUT) reads the copy. To resume from it, name OUT as a Checkpointer would: for step 400,
    NEW/checkpoints/000001-step-400. Then give a Checkpointer NEW/checkpoints, or `tidemill train` --out NEW.
    """
    origin = locate(source)
    formats = _format_found(origin), _format_named(out)
    if formats != (_TIDEMILL, _TIDEMILL):
        raise Error(
            f"cannot convert {origin.path} from {formats[0]} to {formats[1]}: convert reads and writes only "
            "tidemill's checkpoints so far. Load it in Python, and save it with the other library"
        )
    done = read(lambda: saved.open_step(source, step), lambda reader: _make_whole(reader, origin, out))
    if done["not_copied"]:
        note(f"note: not copied, since another program wrote them: {', '.join(done['not_copied'])}")
    if done["thinned"]:
        note("note: it was thinned to its weights, so an optimizer cannot resume from the copy either")
    if json:
        print_json(done)
    else:
        say(
            f"{done['path']}: step {done['step']}, {format_size(done['stored_bytes'])}, from {done['source']}"
        )


def _format_found(source: Location) -> str:
    if source.is_folder():
        is_dcp = ".metadata" in source.storage.names(source.path) and not source.is_checkpoint()
        return _DCP if is_dcp else _TIDEMILL
    # Under any other name, the reader's error says what the file is.
    return _SUFFIXES.get(PurePosixPath(source.path).suffix.lower(), _TIDEMILL)


def _format_named(out: str) -> str:
    suffix = "" if out.endswith("/") else PurePosixPath(out).suffix.lower()
    if suffix == ".safetensors":
        raise Error("convert writes no safetensors; `tidemill export` does")
    if suffix == ".tide":
        raise Error("convert writes a checkpoint's folder, and no single file; leave out the .tide")
    return _SUFFIXES.get(suffix, _TIDEMILL)


def _make_whole(reader: _core.Reader, origin: Location, out: str) -> dict[str, Any]:
    if reader.step is None:
        raise Error(f"{reader.path} is a single file; convert takes a checkpoint's folder, or the one above")
    target = locate(out)
    if (named := re.search(r"/\d+-step-(\d+)$", target.path)) and int(named[1]) != reader.step:
        raise Error(f"cannot write {target.path}: the checkpoint is of step {reader.step}; name it so")
    foreign = sorted(name for name in origin.storage.names(reader.path) if not _OURS.fullmatch(name))
    with _new_folder(target, reader.path, out) as folder:
        _copy(reader, target.storage, folder)
        with closing(_core.Reader.open_folder(target.storage, folder)) as copy:
            raw, stored = sizes(copy)
    return {
        "path": target.path,
        "source": reader.path,
        "step": reader.step,
        "format": _TIDEMILL,
        "thinned": reader.thinned,
        "raw_bytes": raw,
        "stored_bytes": stored,
        "not_copied": foreign,
    }


@contextmanager
def _new_folder(target: Location, source: str, out: str) -> Iterator[str]:
    """Yields where to write. An object store has no renames, so there the manifest commits the copy."""
    storage, path = target.storage, target.path
    taken = storage.names(path) if target.is_folder() else storage.exists(path)
    if taken or (not is_url(out) and os.path.islink(output.local_path(out))):
        raise Error(f"{path} exists, and convert replaces nothing; choose another name")
    if target.local:
        with output.staged(output.local_path(path), source=source, folder=True, force=False) as new:
            yield str(new)
        return
    if path.startswith(f"{source}/"):
        raise Error(f"cannot write {path}: it is inside the input")
    try:
        with output.exit_on_sigterm():
            yield path
    except BaseException:
        try:
            for name in sorted(filter(_WRITTEN.fullmatch, storage.names(path))):  # The manifest first.
                storage.remove_file(f"{path}/{name}")
        except Error as error:
            warn(f"part of the copy may be left in {path}: {error}")
        raise


def _copy(reader: _core.Reader, storage: _core.Storage, folder: str) -> None:
    """On another thread, so that this one is free to handle a signal."""
    stopped = threading.Event()

    def proceed() -> None:
        if stopped.is_set():
            raise Error("the copy was stopped")

    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(_core.copy_whole, reader, storage, folder, proceed).result()
        finally:
            stopped.set()
