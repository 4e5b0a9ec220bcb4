"""Joins a reader to a writer. This is the module that imports torch."""

import os
import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tidemill import _core
from tidemill._cli import output
from tidemill._cli.terminal import counting
from tidemill._convert import dcp_reader, outputs, torch_reader, torch_writer
from tidemill._convert.files import Files
from tidemill._convert.formats import DCP, TIDEMILL_FILE, TORCH
from tidemill._convert.outputs import Output
from tidemill._convert.tidemill_reader import LIGHTNING_KEY, Source
from tidemill._convert.tidemill_writer import Mapped, WithDeferred
from tidemill._state.flatten import Leaf, Loadable
from tidemill._state.reader import sizes
from tidemill._storage import publish


@dataclass(frozen=True)
class Request:
    target: Output
    format: str
    step: int | None  # What a tidemill checkpoint is to be. Other formats have none.
    into_folder: bool  # Whether the target is a Checkpointer's folder, and not the checkpoint's own.
    keep_keys: bool


def from_pytorch(files: Files, kind: str, request: Request) -> dict[str, Any]:
    if kind == DCP:
        state = dcp_reader.load(files)
    else:
        keep_configs = request.format not in (TORCH, DCP)
        state = torch_reader.load(files.open(), files.path, files, keep_configs=keep_configs)
    return _write(state, None, files, files.path, request)


def from_tidemill(reader: _core.Reader, rank: int | None, files: Files, request: Request) -> dict[str, Any]:
    source = Source(reader, rank, files)
    if source.is_verbatim and request.format not in (TORCH, DCP):
        leaves = [Leaf(name, each) for name, each in source.tensors().items()]
        return _to_tidemill(Mapped(source.text(), leaves), files, reader.path, request)
    return _write(source.state(), source, files, reader.path, request)


def _write(state: Any, source: Source | None, files: Files, origin: str, request: Request) -> dict[str, Any]:
    if request.format == TORCH:
        return _to_torch(state, origin, request.target)
    if request.format == DCP:
        from tidemill._convert import dcp_names  # Importing DCP takes a second.

        if not request.keep_keys:
            dcp_names.rename(state, source.parameters if source else {})
        return _to_dcp(state, origin, request.target)
    flat = WithDeferred(Loadable(state) if isinstance(state, dict) and LIGHTNING_KEY in state else state)
    return _to_tidemill(Mapped(flat.text, flat.leaves), files, origin, request)


def _to_torch(state: Any, origin: str, target: Output) -> dict[str, Any]:
    pickled = torch_writer.Pickled(state)
    weights_only = torch_writer.warn_unless_weights_only(state, pickled)
    with (
        target.new(origin, folder=False) as new,
        counting("converting", pickled.tensor_bytes) as advance,
        target.creating(new)("", pickled.most_bytes) as stream,
    ):
        pickled.write(stream, advance)
    return {"raw_bytes": pickled.tensor_bytes, "stored_bytes": stream.size, "weights_only": weights_only}


def _to_dcp(state: Any, origin: str, target: Output) -> dict[str, Any]:
    from tidemill._convert.dcp_writer import Planned

    planned = Planned(state)
    with target.new(origin, folder=True) as new, counting("converting", planned.tensor_bytes) as advance:
        stored = planned.write(target.creating(new), advance)
    return {"raw_bytes": planned.tensor_bytes, "stored_bytes": stored}


def _to_tidemill(mapped: Mapped, files: Files, origin: str, request: Request) -> dict[str, Any]:
    target, step = request.target, request.step or 0
    storage, path = target.storage, target.path
    with counting("reading", mapped.tensor_bytes) as advance:
        mapped.read(files, advance, in_shards=request.format != TIDEMILL_FILE)
    if request.into_folder:
        later = [each for each in _core.Folder(storage, path).steps() if each > step]
        with output.exit_on_sigterm(), publish.naming(path):
            path = mapped.commit(storage, path, step, replace=target.force)
        if later:
            message = f"{target.path} also has step {max(later)}, but a restore now takes step {step}"
            warnings.warn(f"{message}, which was saved last", stacklevel=1)
    elif request.format == TIDEMILL_FILE:
        with target.new(origin, folder=False) as new:
            mapped.write(_core.Sink.file(storage, new))
    else:
        with target.new(origin, folder=True) as new, target.workspace(new) as workspace:
            local = _core.Storage.local()
            made = mapped.commit(local, workspace, step)
            if target.location.local:
                os.rename(made, new)
            else:
                with closing(_core.Reader.open_folder(local, made)) as reader:
                    outputs.copy_whole(reader, storage, new)
    opener = _core.Reader.open_file if request.format == TIDEMILL_FILE else _core.Reader.open_folder
    with closing(opener(storage, path)) as written:
        raw, stored = sizes(written)
        return {"path": path, "step": written.step, "raw_bytes": raw, "stored_bytes": stored}
