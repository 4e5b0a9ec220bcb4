"""All of the process's saves in flight, to fence, to wait for before a read, and to finish at exit."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from typing import NoReturn, Protocol

from tidemill import _core


class Queue(Protocol):
    def forget_if_settled(self) -> None: ...
    def fence(self, loop: bool) -> None: ...
    def join(self, place: str | None) -> None: ...
    def close(self) -> None: ...


class Follower(Protocol):
    """Work that comes after the saves. It reads no live tensor, and only the exit waits for it."""

    def forget_if_settled(self) -> None: ...
    def finish(self) -> None: ...
    def close(self) -> None: ...


# Keeps each queue alive until the outcome of all its saves has been seen.
unsettled: set[Queue] = set()
# Those that wait for the next fence even so, to learn what the loop has written by then.
on_probation: weakref.WeakSet[Queue] = weakref.WeakSet()
followers: set[Follower] = set()
_guarded: set[int] = set()


def track(queue: Queue) -> None:
    _forget_settled()
    unsettled.add(queue)
    _guard_exit()


def follow(follower: Follower) -> None:
    for each in tuple(followers):
        each.forget_if_settled()
    followers.add(follower)
    _guard_exit()


def _forget_settled() -> None:
    """Lets a Checkpointer that was dropped without `close` give up its staging memory."""
    for queue in tuple(unsettled):
        queue.forget_if_settled()


def fence_all(*, loop: bool = False) -> None:
    """`loop` says that this is where the training loop's own fence comes."""
    _forget_settled()
    for queue in {*unsettled, *on_probation}:
        queue.fence(loop)


def join_all(place: str | None = None) -> None:
    """Lets a read see every save that this process has begun."""
    for queue in tuple(unsettled):
        queue.join(place)


def _finish_all() -> None:
    join_all()
    for follower in tuple(followers):
        follower.finish()


def _settle_all() -> bool:
    """Closes every queue, and tells whether all was well."""
    well = True
    queues: list[Queue | Follower] = [*unsettled, *followers]
    for queue in queues:
        try:
            queue.close()
        except Exception as error:
            print(f"tidemill: {error}", file=sys.stderr, flush=True)
            well = False
        except BaseException:
            # Python must not shut down under the threads that are still saving.
            print("tidemill: interrupted before a checkpoint was saved", file=sys.stderr, flush=True)
            _exit_now()
    return well


def settle_at_exit() -> None:
    # An exception in an exit handler would leave the exit status at 0.
    if not _settle_all() and not _core.fail_at_exit():
        _exit_now()


def _exit_now() -> NoReturn:
    sys.stdout.flush()
    _core.remove_state_files()
    os._exit(1)


def _guard_exit() -> None:
    if os.getpid() in _guarded:
        return
    _guarded.add(os.getpid())
    atexit.register(settle_at_exit)
    if threading.main_thread().is_alive():
        # Runs before concurrent.futures shuts down, which the clients of object stores rely on.
        threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
    if multiprocessing.parent_process() is not None:
        # A child of multiprocessing may leave by os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, lambda: _settle_all() or _exit_now(), exitpriority=100)
