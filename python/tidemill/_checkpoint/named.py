"""Checkpoints for frameworks that name a new folder for each save.

Each such folder is a Checkpointer's folder that keeps one checkpoint. One Saver writes them all, so
probation and the staging pool carry over from save to save, and the saves end in order.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from tidemill import _core
from tidemill._arguments import whole_number
from tidemill._checkpoint import pending
from tidemill._checkpoint.dynamo import untraced
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.keeping import Keeping, Upkeep
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.restoring import Restoring
from tidemill._checkpoint.saver import Saver
from tidemill._core import Error
from tidemill._storage.location import Location, PathLike, locate

LOCK = ".lock"
_KEEP_ONE = Keeping(keep=1, every=0, best=0, highest=False, weights=0, differences=False)


def is_finished(location: Location) -> bool:
    """Whether a checkpoint has been committed in the folder. It may have been damaged since."""
    return location.is_folder() and bool(_core.Folder(location.storage, location.path).checkpoints())


def holds_checkpoint(location: Location) -> bool:
    """As `is_finished`, but the folder may also be one checkpoint itself."""
    return location.is_folder() and (location.is_checkpoint() or is_finished(location))


def is_unfinished(location: Location) -> bool:
    """Whether a save has begun in the folder and none has been committed: it is running, or was cut off."""
    # A writer's first act is to lock the folder.
    return (
        location.is_folder() and LOCK in location.storage.names(location.path) and not is_finished(location)
    )


def remove_folder(location: Location) -> None:
    """Removes a folder with all that it holds. Of a link, it removes only the link."""
    storage = location.storage
    if not location.local:
        for name in storage.names(location.path):
            remove_folder(Location(storage, f"{location.path}/{name}", local=False))
        storage.remove_file(location.path)
    elif os.path.islink(location.path) or not os.path.isdir(location.path):
        storage.remove_file(location.path)
    else:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(location.path)


def remove_old(location: Location) -> None:
    try:
        remove_folder(location)
    except (OSError, Error) as error:
        raise Error(f"the old checkpoint {location.path} stays: {error}") from None


def once_durable(save: SaveHandle, action: Callable[[], object]) -> None:
    """As `NamedFolders.once_durable`, for any save and on any rank."""

    def run() -> str:
        action()
        return ""

    save._save.then(run, even_if_failed=False)
    warn_all(save._save.take_warnings())  # If it had ended, then nobody else will look.


def is_newer(location: Location, file: PathLike) -> bool:
    """Whether a local folder's checkpoint was committed after another tool wrote `file`."""
    newest = _core.Folder(location.storage, location.path).checkpoints()[-1]
    return max(each.stat().st_mtime_ns for each in os.scandir(newest.path)) >= os.stat(file).st_mtime_ns


class NamedFolders:
    """The options are the Checkpointer's. With a group, every rank constructs, saves and restores."""

    def __init__(
        self,
        group: Any = None,
        *,
        codec: str = "auto",
        level: int = 1,
        lazy: bool = True,
        staging_bytes: int | None = None,
        threads: int | None = None,
        check_on_device: bool = True,
        timeout: float = 600.0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._encoding = Encoding(codec, level, staging_bytes, threads, check_on_device)
        self._timeout, self._storage_options = timeout, storage_options
        self.ranks = Ranks(group, timeout)
        self.saver = Saver(self._encoding, lazy, self.ranks)
        self._is_half_restored = False

    def locate(self, path: PathLike | Location) -> Location:
        return path if isinstance(path, Location) else locate(path, self._storage_options)

    @untraced
    def save(
        self,
        path: PathLike | Location,
        state: object,
        step: int = 0,
        *,
        attachments: Mapping[str, bytes] | None = None,
        lazy: bool = True,
        once_begun: Callable[[SaveHandle], object] = lambda _: None,
    ) -> SaveHandle:
        """Begins the checkpoint of the folder `path`. One that is there stays until this one is durable.

        Rank 0's `attachments` are small files that are committed with it, beside its manifest. As with a
        Checkpointer, an earlier save's failure is raised once this one has begun, so what must follow this
        one belongs in `once_begun`.
        """
        location, step = self.locate(path), whole_number("step", step, least=0)
        self.saver.refuse_forked(location.path)
        if self._is_half_restored:
            raise Error(
                f"cannot save {location.path}: a restore has been interrupted, and has filled only part of "
                "the state; restore again first"
            )
        folder, upkeep = self._open(location)
        files = [_core.Attachment(name, contents) for name, contents in (attachments or {}).items()]
        extras = _core.Extras(files, None, upkeep.rewriter, None)
        with self.saver.lock:
            group = None if self.ranks.alone else _core.Group(self.ranks.begin())
            sink = functools.partial(
                _core.Sink.checkpoint, folder, step, _KEEP_ONE.retention(), group, extras
            )
            before = self.saver.newest
            try:
                return self.saver.save(state, sink, location.path, location.path, lazy=lazy)
            finally:
                if (begun := self.saver.newest) is not None and begun is not before:
                    begun._save.then(functools.partial(_release, folder), even_if_failed=True)
                    once_begun(begun)

    def once_durable(self, save: SaveHandle, action: Callable[[], object]) -> None:
        """Rank 0 calls `action` once `save` is durable, and never if it fails. What it raises is a warning.

        It runs on another thread, before the save counts as ended and before the next one is written. So it
        must not save, restore or wait.
        """
        if self.ranks.rank == 0:
            once_durable(save, action)

    def remove_after(self, save: SaveHandle, path: PathLike | Location) -> None:
        """Removes the folder `path`, with all that it holds, once `save` is durable."""
        location = self.locate(path)
        if location.local and not isinstance(path, Location) and os.path.islink(path):
            location = Location(location.storage, os.path.abspath(path), local=True)
        if f"{save._place}/".startswith(f"{location.path}/"):
            raise Error(f"cannot remove {location.path}: it holds the checkpoint that was to replace it")
        self.once_durable(save, functools.partial(remove_old, location))

    def decide(self, action: Callable[[], Any]) -> Any:
        """Once all saves have ended, rank 0 acts. Every rank gets the error, or the result, which is JSON."""
        self.saver.join()
        self.ranks.renew()
        return self.ranks.decide(action)

    def restore(self, path: PathLike | Location, state: object, *, partial: bool = False) -> _core.Reader:
        """Fills `state` in place, as a Checkpointer does. Returns the checkpoint's reader, which is closed.

        Raises:
            Error: Also if the folder has no finished checkpoint.
        """
        location = self.locate(path)
        self.decide(lambda: expect_finished(location))
        folder, upkeep = self._open(location)
        restoring = Restoring(location, folder, None, upkeep, self.ranks)
        restoring.is_half_done = self._is_half_restored
        try:
            reader = restoring.restore(state, None, partial, False)
        finally:
            self._is_half_restored = restoring.is_half_done
        if reader is None:
            raise Error(f"cannot restore {location.path}: its checkpoint has just been removed")
        return reader

    def wait(self) -> None:
        """Returns once every save has ended, or raises the first failure."""
        self.saver.wait()

    def close(self) -> None:
        """As `wait`, and frees the staging memory. Saving may go on afterwards."""
        self.saver.close()

    def _open(self, location: Location) -> tuple[_core.Folder, Upkeep]:
        folder = _core.Folder(location.storage, location.path)
        return folder, Upkeep(folder, _KEEP_ONE, self._encoding, self.ranks.rank, self._timeout)


def expect_finished(location: Location) -> None:
    """Waits for this process's saves to the folder, and raises unless it then has a checkpoint."""
    pending.join_all(location.path)
    if is_unfinished(location):
        raise Error(
            f"cannot restore {location.path}: its save never finished. Unless another job is still writing "
            "it, delete that folder, and resume from the one before it"
        )
    if not is_finished(location):
        why = "it holds no tidemill checkpoint" if location.is_folder() else "there is no such folder"
        raise Error(f"cannot restore {location.path}: {why}")


def _release(folder: _core.Folder) -> str:
    """The next save may go to the same folder, and takes the lock anew."""
    folder.unlock()
    return "\n".join(folder.take_warnings())
