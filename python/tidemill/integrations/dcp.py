"""A StorageWriter and a StorageReader for torch.distributed.checkpoint.

DCP plans who writes what and carries the ranks' messages. What reaches storage is an ordinary folder of
tidemill checkpoints, so commit, retention, `tidemill.load` and the commands all work as they do elsewhere.
"""

import io
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import StorageReader, StorageWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tidemill import _core, _tensors
from tidemill._arguments import whole_number
from tidemill._checkpoint import pending
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.request import save_now
from tidemill._core import Error, Gone
from tidemill._state.flatten import Leaf
from tidemill._state.reader import open_checkpoint, read
from tidemill._storage.location import Location, PathLike, locate, path_text
from tidemill.integrations import _dcp_caching, _dcp_tree, _torchtitan_mark
from tidemill.integrations._dcp_contents import Contents
from tidemill.integrations._dcp_reading import read_items

__all__ = ["TidemillReader", "TidemillWriter"]

T = TypeVar("T")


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
    draft: str | None  # Within the folder, which hosts may mount in different places. None after a failure.
    rank: int
    tree: str | None  # None if DCP has left out cached plans, so that only its planner has them all.
    is_cached: bool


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
        self._begun: tuple[_core.Folder, str] | Error | None = None
        self._cache: _dcp_caching.Cache = {}
        # Other programs may take a .metadata for DCP's own. Asked now, as `finish` may run in a subprocess.
        self._under_torchtitan = "torchtitan" in sys.modules

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise Error("cannot save with use_collectives=False: the ranks must agree on one commit")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._cache = _dcp_caching.remember()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        name = tree = None
        try:
            tree = _dcp_tree.from_plans(plans) if all(plan.usable for plan in plans) else None
            name = self._begin()
        except Error as error:
            # `finish` raises it. The ranks must still get their plans, which DCP now takes them to have.
            self._begun = error
        # A plan that is not usable would give way to the cached one, which names an earlier save's files.
        return [
            replace(
                plan, usable=True, storage_data=_Assignment(name, rank, "" if rank else tree, not plan.usable)
            )
            for rank, plan in enumerate(plans)
        ]

    def _begin(self) -> str:
        location = self._locate()
        folder = _core.Folder(location.storage, location.path)
        try:
            draft = folder.begin(self._step)
        except Error:
            folder.unlock()
            raise
        self._begun = folder, draft
        return draft.removeprefix(location.path)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # A failure travels as a result. If it were raised DCP would skip `finish`, which has to clean up.
        outcome: bytes | str
        try:
            outcome = self._write(plan, planner)
        except Exception as error:
            outcome = str(error) if isinstance(error, Error) else repr(error)
        return _done([WriteResult(_dcp_tree.WHOLE_RANK, 0, outcome)])

    def _write(self, plan: SavePlan, planner: SavePlanner) -> bytes:
        assignment, cache, self._cache = plan.storage_data, self._cache, {}
        if assignment.is_cached:
            plan = _dcp_caching.recall(cache, planner)
        if assignment.draft is None:
            return b""
        if (tree := assignment.tree) is None:
            tree = _dcp_tree.from_plans(_dcp_caching.all_plans(planner))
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
        part = _core.RankPart(location.storage, location.path + assignment.draft, self._step, assignment.rank)
        save_now(tree, leaves, self._encoding, part.sink())
        return part.report()

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._begun is None:
            raise Error("no save was begun; a TidemillWriter serves one save at a time")
        begun, self._begun = self._begun, None
        if isinstance(begun, Error):
            raise begun
        folder, draft = begun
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
            if self._path and self._under_torchtitan:
                _torchtitan_mark.mark_step(path_text(self._path), self._storage_options)
            folder.prune(_core.Retention(self._keep))
        finally:
            folder.unlock()
        warn_all(folder.take_warnings())


@dataclass(frozen=True)
class _Source:
    name: str | None  # Of the checkpoint that all ranks read, if the path leaves a choice.
    rank: int
    ranks: int


class TidemillReader(_Placed, StorageReader):
    """Loads the checkpoint committed last in the folder `path`, or that of `step`, or one file.

    It may be a TidemillWriter's, a Checkpointer's, another integration's or `tidemill.save`'s. Of values
    that each rank saved for itself, each rank gets its own, or those of `rank`. A URL's client gets
    `storage_options`. A missing or damaged checkpoint fails inside DCP's CheckpointException.

    Example:
        dcp.load(state, storage_reader=TidemillReader("runs/a"))
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        step: int | None = None,
        rank: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._step = None if step is None else whole_number("step", step, least=0)
        self._rank = None if rank is None else whole_number("rank", rank, least=0)
        # No file stays open between DCP's calls, since it does not tell a reader when a load has failed.
        self._found: tuple[str, Metadata] | Error = Error("read_metadata has not been called")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # DCP tells a reader its rank only with the plan.
        rank = dist.get_rank() if dist.is_initialized() else 0
        try:
            pending.join_all(self._locate().path)
            self._found = read(self._open, lambda each: (_name(each), self._contents(each, rank).metadata()))
            return replace(self._found[1])  # DCP may add to it.
        except Error as error:
            self._found = error
            # DCP swallows errors here, tries again with rank=, and then says only "metadata is None".
            if "rank" not in kwargs:
                raise
            return Metadata({})

    def _open(self) -> _core.Reader:
        location = self._locate()
        if self._is_file(location):
            if self._step is not None:
                raise Error(f"{location.path} is one file, which has no step; leave out step=")
            return _core.Reader.open_file(location.storage, location.path)
        if not (reader := open_checkpoint(location, self._step)):
            raise Error(f"{location.path} holds no tidemill checkpoint")
        if self._step not in (None, reader.step):
            raise Error(f"{location.path} is the checkpoint of step {reader.step}, not {self._step}")
        return reader

    @staticmethod
    def _is_file(location: Location) -> bool:
        return not location.is_folder() and location.storage.exists(location.path)

    def _contents(self, reader: _core.Reader, rank: int) -> Contents:
        if self._rank is not None and self._rank >= reader.ranks:
            raise Error(f"{reader.path} was saved by {reader.ranks} ranks, so it has no rank {self._rank}")
        return Contents(reader, rank % reader.ranks if self._rank is None else self._rank)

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
        location = self._locate()
        is_fixed = len(plans) == 1 or self._is_file(location) or location.is_checkpoint()
        chosen = None if is_fixed else read(self._open, _name)
        return [
            replace(plan, storage_data=_Source(chosen, rank, len(plans))) for rank, plan in enumerate(plans)
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        def open_chosen() -> _core.Reader:
            location = self._locate()
            try:
                return _core.Reader.open_folder(location.storage, f"{location.path}/{plan.storage_data.name}")
            except Gone as error:  # DCP gives the ranks no way to agree on another.
                raise Error(f"{error}; load again, or let its writer keep more checkpoints") from None

        pending.fence_all()  # A lazy save may still be reading the tensors that are about to be filled.
        opener = open_chosen if plan.storage_data.name else self._open
        for remark in read(opener, lambda each: self._read(each, plan, planner)):
            warnings.warn(remark, stacklevel=1)
        return _done(None)

    def _read(self, reader: _core.Reader, plan: LoadPlan, planner: LoadPlanner) -> list[str]:
        """Gives the warnings."""
        (name, metadata), source = self._planned(), plan.storage_data
        contents, items, borrowed = self._contents(reader, source.rank), [], set()
        for item in plan.items:
            entry = contents.entry(key := item.storage_index.fqn)
            if entry is None or contents.described(entry) != metadata.state_dict_metadata[key]:
                if _name(reader) == name and key in contents.per_rank:
                    raise Error(f"each rank of {reader.path} has its own {key}; give TidemillReader a rank=")
                raise Error(
                    f"{reader.path} has taken the place of {name}, but holds other tensors; load again"
                )
            contents.refuse_if_thinned(key, entry)
            items.append((item, entry))
            is_own = (entry.rank, reader.ranks) == (source.rank, source.ranks)
            if key in contents.per_rank and not is_own and entry.rank != self._rank:
                borrowed.add(f"{key} of rank {entry.rank}")
        read_items(reader, items, planner, is_dcps=contents.is_dcps)
        if not borrowed:
            return []
        listed = ", ".join(sorted(borrowed)[:10]) + (" and more" if len(borrowed) > 10 else "")
        return [
            f"each of the {reader.ranks} ranks that saved {reader.path} had values of its own, and rank "
            f"{source.rank} of {source.ranks} has taken {listed}; give TidemillReader a rank= if so meant"
        ]


def _name(reader: _core.Reader) -> str:
    """Within the folder, which hosts may mount in different places."""
    return reader.path.rpartition("/")[2]
