"""A Checkpointer's mirror: where it is, how long callers wait for it, and what becomes of it at exit.

src/mirror/ does the copying. See docs/mirrors.md.
"""

import atexit
import math
import os
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tidemill import _core
from tidemill._checkpoint import pending
from tidemill._checkpoint.keeping import Upkeep
from tidemill._checkpoint.options import warn_all
from tidemill._core import Error
from tidemill._state.reader import Form
from tidemill._storage.backend import T
from tidemill._storage.location import Location, PathLike, is_url, locate, path_text
from tidemill._storage.patient import PatientStore, Requests

# For a mount that may hang: to resolve its path, and for a thread to leave it.
_MOUNT_SECONDS = 1.0


class MirrorBehind(Error):
    """Steps did not reach the mirror."""


@dataclass(frozen=True)
class Far:
    location: Location
    requests: Requests = field(default_factory=Requests)


def locate_both(
    folder: PathLike,
    storage_options: Mapping[str, Any] | None,
    mirror: PathLike | None,
    mirror_options: Mapping[str, Any] | None,
) -> tuple[Location, Far | None]:
    near = locate(folder, storage_options)
    text = "" if mirror is None else path_text(mirror)
    if mirror_options is not None and not is_url(text):
        raise Error("mirror_options is for a mirror that is a URL; give such a `mirror`, or leave it out")
    if mirror is None:
        return near, None
    if is_url(text):
        options = storage_options if mirror_options is None and near.local else mirror_options
        store = PatientStore(text.rstrip("/"), {} if options is None else options)
        far = Far(Location(_core.Storage.objects(store), store.url, local=False), store.requests)
    else:
        absolute = os.path.abspath(os.path.expanduser(text))
        try:
            far = Far(Requests().run(lambda: locate(text), _MOUNT_SECONDS))
        except TimeoutError:
            far = Far(Location(_core.Storage.local(), absolute, local=True))

    paths = (f"{each.path.replace('s3a://', 's3://').rstrip('/')}/" for each in (near, far.location))
    outer, inner = sorted(paths, key=len)
    # Two servers may well have buckets of one name.
    elsewhere = not near.local and _server(mirror_options) != _server(storage_options)
    if inner.startswith(outer) and not elsewhere:
        raise Error(
            f"the mirror {far.location.path} and the folder {near.path} are the same, or one is inside the "
            "other; give a mirror somewhere else"
        )
    return near, far


def _server(options: Mapping[str, Any] | None) -> object:
    options = options or {}
    return options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")


class Mirror:
    """Once it has work, `pending` keeps it alive until that is done, or has been reported at exit."""

    def __init__(
        self,
        owner: object,
        far: Far,
        folder: _core.Folder,
        near: Location,
        upkeep: Upkeep,
        retention: _core.Retention,
        timeout: Any,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise Error(f"mirror_timeout must be a number of seconds above 0, not {timeout!r}")
        self.location, self._requests = far.location, far.requests
        far.requests.read_seconds = timeout
        self._owner, self._folder, self._near, self._upkeep = weakref.ref(owner), folder, near, upkeep
        self._make = lambda: _core.Mirror(
            folder, upkeep.rewriter, far.location.storage, far.location.path, retention, timeout
        )
        self._core, self._process = self._make(), os.getpid()
        self._may_have_work = self._was_waited_for = False
        _alive.add(self)

    def _here(self) -> _core.Mirror:
        """A forked child may read, but not through its parent's threads and locks."""
        if os.getpid() != self._process:
            self._core, self._process, self._may_have_work = self._make(), os.getpid(), False
        return self._core

    def sources(self, step: int | None) -> _core.Sources:
        return _core.Sources(self._here(), step)

    def steps(self) -> list[int]:
        return self._warning(self._here().steps())

    def ranking(self, highest: bool) -> list[int]:
        return self._warning(self._here().ranking(highest))

    def is_empty(self) -> bool:
        return not _core.Folder(self.location.storage, self.location.path).checkpoints()

    def forms(self) -> dict[int, Form]:
        return {each[0]: Form(*each[1:]) for each in self._warning(self._here().checkpoints())}

    def _warning(self, result: T) -> T:
        warn_all(self._folder.take_warnings())
        return result

    def take_warnings(self) -> list[str]:
        return self._here().take_warnings()

    def for_a_save(self) -> _core.Mirror:
        core = self._here()
        self._may_have_work, self._was_waited_for = True, False
        pending.follow(self)
        return core

    def note_save_elsewhere(self) -> None:
        self._here().note_save_elsewhere()

    def catch_up(self) -> None:
        self.for_a_save().catch_up()

    def drain(self, is_stopping: Callable[[], bool]) -> MirrorBehind | None:
        """Waits for as long as the mirror makes progress, and returns what it then lacks."""
        core, done = self._here(), None
        while done is None and self._may_have_work:
            with closing(core.hurry(last := is_stopping())):
                # Short waits let signals through.
                while (done := core.wait_for(0.1)) is None and is_stopping() == last:
                    pass
        return self._shortfall()

    def _shortfall(self) -> MirrorBehind | None:
        if not self._may_have_work or not (steps := self._core.shortfall()):
            return None
        return MirrorBehind(
            f"{steps}. {self._near.path} is as it was saved, and a Checkpointer with the same folder and "
            "mirror tries again after lock() or a save"
        )

    def end(self, is_stopping: Callable[[], bool]) -> MirrorBehind | None:
        try:
            return self.drain(is_stopping)
        finally:
            self._stop()

    def _stop(self) -> None:
        self._may_have_work = False
        pending.followers.discard(self)
        deadline = time.monotonic() + _MOUNT_SECONDS
        while not self._here().stop(0.01) and time.monotonic() < deadline:
            self._requests.let_go()

    def yield_folder(self, path: str) -> None:
        """A Checkpointer that was dropped without `close` leaves its folder to the next, which catches up."""
        if path == self._near.path and self._owner() is None and os.getpid() == self._process:
            self._upkeep.stop()
            self._stop()
            self._folder.unlock()

    # What `pending` asks of a follower.

    def forget_if_settled(self) -> None:
        if os.getpid() != self._process:
            pending.followers.discard(self)
        elif self._owner() is None and self._core.is_settled():
            self._stop()

    def finish(self) -> None:
        if not self._was_waited_for:
            self._was_waited_for = True
            self.drain(lambda: True)

    def close(self) -> None:
        self._here()
        self.finish()
        shortfall = self._shortfall()
        pending.followers.discard(self)
        if not self._core.is_settled():
            self._stop()
        if shortfall:
            raise shortfall


_alive: weakref.WeakSet[Mirror] = weakref.WeakSet()


def free_folder(path: str) -> None:
    """For a new writer, once the saves to that folder have ended."""
    for mirror in tuple(_alive):
        mirror.yield_folder(path)


@atexit.register
def _stop_all() -> None:
    """Python must not shut down under a thread that calls it, such as one whose question timed out."""
    for mirror in tuple(_alive):
        mirror._stop()
