"""Writes a tidemill checkpoint or file. The core needs every tensor at an address, so they are all mapped."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tidemill import _core, _tensors
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.request import Prepared
from tidemill._convert import deferred
from tidemill._convert.configs import Config
from tidemill._convert.deferred import Deferred, Piece, Values
from tidemill._convert.files import Files
from tidemill._convert.outputs import check_step
from tidemill._state.flatten import Flattened, Json, Leaf

_SECONDS_BETWEEN_SIGNALS = 0.05


class WithDeferred(Flattened):
    def _other(self, value: Any, path: str, depth: int) -> Json:
        if type(value) is Config:
            return ["omegaconf", self._node([value.flags, value.content], path, depth)]
        if type(value) is not Deferred:
            return super()._other(value, path, depth)
        if (name := self._tied.get(value.values)) is None:
            name = self._tied[value.values] = self._add(path, value.values)
        if value.is_parameter or not value.values.sharded or value.requires_grad:
            return ["parameter" if value.is_parameter else "tensor", name, value.requires_grad]
        # So that a restore does not give it whole to an object that had only a shard.
        return ["sharded", name, False]


class Mapped:
    """A state that is ready to be written."""

    def __init__(self, text: str, leaves: list[Leaf]) -> None:
        self._text = text
        self._tensors = {leaf.name: leaf.value for leaf in leaves if isinstance(leaf.value, Values)}
        self._others = [leaf for leaf in leaves if leaf.name not in self._tensors]
        self._pieces: dict[str, list[Piece]] = {}
        self.tensor_bytes = sum(each.nbytes for each in self._tensors.values())

    def read(self, spool: Files, advance: Callable[[int], None], *, in_shards: bool) -> None:
        """Checks the tensors that are mapped, and maps a temporary copy of the others.

        Only a checkpoint's folder can hold a tensor `in_shards`. For a single file they are put together.
        """
        unmapped = {
            name: each
            for name, each in self._tensors.items()
            if each.nbytes and (not each.mapped or (each.sharded and not in_shards))
        }

        def contents() -> Iterator[memoryview]:
            for each in unmapped.values():
                yield each.read()
                advance(each.nbytes)

        copy, start = spool.spool(contents()) if unmapped else None, 0
        for name, each in self._tensors.items():
            kind = deferred.opaque(each.dtype)
            if name in unmapped:
                self._pieces[name] = deferred.single(np.ndarray(each.shape, kind, copy, start))
                start += each.nbytes
            else:
                self._pieces[name] = (
                    each.pieces() if each.nbytes else deferred.single(np.empty(each.shape, kind))
                )
                advance(each.nbytes)

    def write(self, sink: _core.Sink) -> None:
        prepared = Prepared(self._text, self._others, blocking=True)
        for name, pieces in self._pieces.items():
            whole = self._tensors[name]
            for offset, elements in pieces:
                steps = () if elements.flags.c_contiguous else elements.strides
                strides = [step // elements.itemsize for step in steps]
                dtype = _tensors.dtype_name(whole.dtype)
                prepared.request.add(name, elements.ctypes.data, dtype, elements.shape, strides, -1, True)
                if len(pieces) > 1:
                    prepared.request.share_last(whole.shape, offset, True)
        snapshotter, started = (
            Encoding(staging_bytes=_core.BLOCKING_STAGING_BYTES).snapshotter(),
            list[_core.Save](),
        )
        try:
            prepared.start(snapshotter, sink, started, eager=False)
            while not started[0].wait_for(_SECONDS_BETWEEN_SIGNALS):
                pass
        except BaseException:
            for save in started:
                save.cancel()
            raise
        finally:
            del snapshotter  # Waits, since the core reads the mappings.
        started[0].result()

    def commit(self, storage: _core.Storage, path: str, step: int, *, replace: bool = False) -> str:
        """Adds a checkpoint to a Checkpointer's folder, and returns its path."""
        folder = _core.Folder(storage, path)
        try:
            folder.lock()
            check_step(folder, path, step, replace=replace)
            draft = folder.begin(step)
            try:
                part = _core.RankPart(storage, draft, step, 0)
                self.write(part.sink())
                committed = folder.commit(draft, [part.report()])
            except BaseException:
                folder.abandon(draft)
                raise
            if replace:
                folder.prune(_core.Retention(0))  # Keeps all but an earlier save of this step.
        finally:
            folder.unlock()
        warn_all(folder.take_warnings())
        return committed
