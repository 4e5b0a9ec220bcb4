"""A StorageWriter and a StorageReader for torch.distributed.checkpoint.

DCP plans who writes what and carries the ranks' messages. What reaches storage is an ordinary folder of
tidemill checkpoints, so commit, retention, `tidemill.load` and the commands all work as they do elsewhere.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, StorageReader, StorageWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tidemill import _core, _tensors
from tidemill._arguments import whole_number
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.request import save_now
from tidemill._core import Error, Gone
from tidemill._state.flatten import Leaf
from tidemill._state.loader import Loader
from tidemill._state.reader import open_checkpoint, read
from tidemill._storage.location import Location, PathLike, locate
from tidemill.integrations import _dcp_tree

__all__ = ["TidemillReader", "TidemillWriter"]

T = TypeVar("T")

# How much a load may set aside for tensors that it cannot read in place, beyond the last one.
_MOST_ASIDE_BYTES = 256 << 20


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


class _Placed:
    """Holds only plain values between uses, because DCP may pickle it for another process."""

    def __init__(self, path: PathLike | None, storage_options: Mapping[str, Any] | None) -> None:
        self._path = path
        self._storage_options = storage_options

    def reset(self, checkpoint_id: Any = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        try:
            locate(checkpoint_id)
        except Error:
            return False
        return True

    def _locate(self) -> Location:
        if self._path is None:
            raise Error(f"{type(self).__name__} has no folder; give it one, or pass checkpoint_id=")
        return locate(self._path, self._storage_options)


@dataclass(frozen=True)
class _Assignment:
    draft: str  # Within the folder, which hosts may mount in different places.
    rank: int
    tree: str


class TidemillWriter(_Placed, StorageWriter):
    """Saves `step` in the folder `path`. An earlier save of that step goes once this one is durable.

    `keep`, `codec`, `level`, `threads` and `storage_options` are the Checkpointer's. A failure commits
    nothing, and arrives inside DCP's CheckpointException.

    Example:
        dcp.save(state, storage_writer=TidemillWriter("runs/a", step=200, keep=3))
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        step: int = 0,
        keep: int | None = None,
        codec: str = "auto",
        level: int = 1,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._step = whole_number("step", step, least=0)
        self._keep = 0 if keep is None else whole_number("keep", keep, least=1)
        self._encoding = Encoding(codec, level, _core.BLOCKING_STAGING_BYTES, threads)
        self._begun: tuple[_core.Folder, str] | None = None

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise Error("cannot save with use_collectives=False: the ranks must agree on one commit")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        tree = _dcp_tree.from_plans(plans)
        location = self._locate()
        folder = _core.Folder(location.storage, location.path)
        try:
            draft = folder.begin(self._step)
        except Error:
            folder.unlock()
            raise
        self._begun = folder, draft
        name = draft.removeprefix(location.path)
        return [
            replace(plan, storage_data=_Assignment(name, rank, "" if rank else tree))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # A failure travels as a result. If it were raised DCP would skip `finish`, which has to clean up.
        outcome: bytes | str
        try:
            outcome = self._write(plan, planner)
        except Exception as error:
            outcome = str(error) if isinstance(error, Error) else repr(error)
        return _done([WriteResult(_dcp_tree.WHOLE_RANK, 0, outcome)])

    def _write(self, plan: SavePlan, planner: SavePlanner) -> bytes:
        if getattr(planner, "_enable_plan_caching", False):
            raise Error("enable_plan_caching is not supported: a cached plan names an earlier save's files")
        leaves = []
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                data = torch.from_numpy(np.frombuffer(data.getbuffer(), np.uint8))
            if not _tensors.is_plain(data):
                raise Error(f"cannot save {item.index.fqn}: it is a {type(data).__name__} in {data.layout}")
            shape = item.tensor_data.size if item.tensor_data else data.shape
            # An empty shard's offset may lie outside the tensor.
            offset = item.tensor_data.chunk.offsets if item.tensor_data and data.numel() else [0] * len(shape)
            leaves.append(Leaf(item.index.fqn, data, share=(shape, offset, True)))
        location = self._locate()
        draft = location.path + plan.storage_data.draft
        part = _core.RankPart(location.storage, draft, self._step, plan.storage_data.rank)
        save_now(plan.storage_data.tree, leaves, self._encoding, part.sink())
        return part.report()

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._begun is None:
            raise Error("no save was begun; a TidemillWriter serves one save at a time")
        (folder, draft), self._begun = self._begun, None
        try:
            reports = [result.storage_data for (result,) in results]
            for rank, report in enumerate(reports):
                if isinstance(report, str):
                    raise Error(f"nothing was saved in {self._locate().path}: rank {rank}: {report}")
            folder.commit(draft, reports)
        except Error:
            folder.abandon(draft)
            raise
        else:
            folder.prune(_core.Retention(self._keep))
        finally:
            folder.unlock()
        warn_all(folder.take_warnings())


class TidemillReader(_Placed, StorageReader):
    """Loads the checkpoint committed last in the folder `path`, or that of `step`.

    A URL's client gets `storage_options`. A missing or damaged one fails inside DCP's CheckpointException.

    Example:
        dcp.load(state, storage_reader=TidemillReader("runs/a"))
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        step: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._step = None if step is None else whole_number("step", step, least=0)
        # No file stays open between DCP's calls, since it does not tell a reader when a load has failed.
        self._found: tuple[str, Metadata] | Error = Error("read_metadata has not been called")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        try:
            self._found = read(self._open, lambda reader: (_name(reader), _dcp_tree.to_metadata(reader)))
            return replace(self._found[1])  # DCP may add to it.
        except Error as error:
            self._found = error
            # DCP swallows errors here, tries again with rank=, and then says only "metadata is None".
            if "rank" not in kwargs:
                raise
            return Metadata({})

    def _open(self) -> _core.Reader:
        location = self._locate()
        if not (reader := open_checkpoint(location, self._step)):
            raise Error(f"{location.path} holds no tidemill checkpoint")
        if self._step not in (None, reader.step):
            raise Error(f"{location.path} is the checkpoint of step {reader.step}, not {self._step}")
        return reader

    def _planned(self) -> tuple[str, Metadata]:
        """The name of the checkpoint for which this rank's plan is made, and what it holds."""
        if isinstance(self._found, Error):
            raise self._found
        return self._found

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._planned()

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Beside a running job the ranks may have found different checkpoints. All must read the same one."""
        chosen = None if len(plans) == 1 or self._locate().is_checkpoint() else read(self._open, _name)
        return [replace(plan, storage_data=chosen) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        def open_chosen() -> _core.Reader:
            location = self._locate()
            try:
                return _core.Reader.open_folder(location.storage, f"{location.path}/{plan.storage_data}")
            except Gone as error:  # DCP gives the ranks no way to agree on another.
                raise Error(f"{error}; load again, or let its writer keep more checkpoints") from None

        read(open_chosen if plan.storage_data else self._open, lambda each: self._read(each, plan, planner))
        return _done(None)

    def _read(self, reader: _core.Reader, plan: LoadPlan, planner: LoadPlanner) -> None:
        name, metadata = self._planned()
        if _name(reader) != name and _dcp_tree.to_metadata(reader) != metadata:
            raise Error(f"{reader.path} has taken the place of {name}, but holds other tensors; load again")
        # Another planner may hand out the same buffer for each item.
        alone = type(planner).resolve_tensor is not DefaultLoadPlanner.resolve_tensor
        batch = _Batch(Loader(reader, 0), planner)
        for item in plan.items:
            batch.add(item)
            if alone or batch.aside_bytes > _MOST_ASIDE_BYTES:
                batch.read()
        batch.read()


def _name(reader: _core.Reader) -> str:
    """Within the folder, which hosts may mount in different places."""
    return reader.path.rpartition("/")[2]


class _Batch:
    """Items that are read together, so that small ones share requests and threads."""

    def __init__(self, loader: Loader, planner: LoadPlanner) -> None:
        self._loader, self._planner = loader, planner
        self._items: list[tuple[Any, torch.Tensor | None, torch.Tensor]] = []
        self._storages: set[int] = set()
        self.aside_bytes = 0

    def add(self, item: Any) -> None:
        name = item.storage_index.fqn
        stored_dtype, shape = self._loader.stored(name)
        dtype, target, offset = _tensors.torch_dtype(stored_dtype), None, None
        if item.type != LoadItemType.BYTE_IO:
            # The metadata shows each tensor as one chunk, so this offset is in the whole tensor.
            target, offset = self._planner.resolve_tensor(item).detach(), item.storage_offsets
            if (shape := list(target.shape)) != list(item.lengths):
                raise Error(
                    f"cannot load {name}: the plan reads {list(item.lengths)} into a tensor of {shape}"
                )
        if type(target) is torch.Tensor and target.dtype == dtype and target.data_ptr():
            # Two threads must not decode into the same memory, as they would for tied weights.
            if (buffer := target).untyped_storage().data_ptr() in self._storages:
                self.read()
            self._storages.add(buffer.untyped_storage().data_ptr())
        else:  # DCP converts a dtype that differs.
            buffer = torch.empty(shape, dtype=dtype, device="cpu")
            self.aside_bytes += buffer.nbytes
        self._loader.into(name, buffer, offset)
        self._items.append((item, target, buffer))

    def read(self) -> None:
        items, self._items, self._storages, self.aside_bytes = self._items, [], set(), 0
        self._loader.read()
        for item, target, buffer in items:
            if target is None:
                self._planner.load_bytes(item, io.BytesIO(buffer.numpy().tobytes()))
            else:
                self._planner.commit_tensor(item, target if buffer is target else target.copy_(buffer))
