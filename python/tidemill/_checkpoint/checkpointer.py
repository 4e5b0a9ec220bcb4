"""Lazy checkpoints for any PyTorch loop."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Self, SupportsFloat

import torch

from tidemill import _core
from tidemill._arguments import AcceptedChanges, accepted_changes, whole_number
from tidemill._checkpoint import pending
from tidemill._checkpoint.dynamo import untraced
from tidemill._checkpoint.files import loading
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.keeping import Keeping, Upkeep, checked_metric
from tidemill._checkpoint.mirror import Mirror, MirrorBehind, free_folder, locate_both
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.restoring import Restoring
from tidemill._checkpoint.saver import Saver
from tidemill._checkpoint.signals import StopSignals
from tidemill._core import Error
from tidemill._state import tree
from tidemill._storage.location import PathLike


class Checkpointer:
    """A folder of checkpoints, written in the background while training goes on.

    Args:
        folder: A local folder or a URL, whose client gets `storage_options`.
        keep: How many of the newest checkpoints stay; None keeps all. So do the multiples of `keep_every`.
        keep_best: This many more stay, by the `metric` given to `save`: the lowest, unless `best` is "max".
        keep_weights: This many of those that would be deleted stay without optimizer state and gradients.
        differences: Whether all but the two newest are stored as differences from newer ones.
        mirror: A second folder or URL, to which checkpoints are copied in the background, and from which they
            are restored when `folder` lacks them. A URL gets `mirror_options`, or else `storage_options` if
            `folder` is local. It counts as unreachable after `mirror_timeout` seconds without an answer.
        codec, level: As for `compress`. `threads` encode: by default the cores available, up to 8.
        lazy: False copies the whole state before `save` returns. It is still written in the background.
        staging_bytes: The most host memory for such copies. By default, half of what is available.
        check_on_device: Whether a GPU decodes and checks each chunk that it encodes.
        group: The process group that saves together. Every rank must then construct, `save` and `restore`
            in the same order, and each waits `timeout` seconds for the others.
        stop_signals: Signals that, until `close`, only make `should_stop` true. Pass them on the main thread.
    Raises:
        Error: If an option is not valid.
    Example:
        with tidemill.Checkpointer("runs/a", keep=3) as ckpt:
            for step in range((ckpt.restore(state) or 0) + 1, 1001):
                train_one_step()
                if step % 100 == 0:
                    ckpt.save(step, state)
    """

    _FOR_TRAINER = False

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        codec: str = "auto",
        level: int = 1,
        lazy: bool = True,
        staging_bytes: int | None = None,
        threads: int | None = None,
        check_on_device: bool = True,
        group: Any = None,
        timeout: float = 600.0,
        storage_options: Mapping[str, Any] | None = None,
        stop_signals: Iterable[int] = (),
        keep_best: int | None = None,
        best: str = "min",
        keep_weights: int | None = None,
        differences: bool = False,
        mirror: PathLike | None = None,
        mirror_options: Mapping[str, Any] | None = None,
        mirror_timeout: float = 60.0,
    ) -> None:
        if mirror is not None and self._FOR_TRAINER:
            raise Error("a Trainer's output folder cannot have a mirror; leave `mirror` out")
        self._location, far = locate_both(folder, storage_options, mirror, mirror_options)
        self._folder = _core.Folder(self._location.storage, self._location.path, self._FOR_TRAINER)
        self._keeping = Keeping.checked(keep, keep_every, keep_best, best, keep_weights, differences)
        self._retention = self._keeping.retention()
        self._attachments: list[_core.Attachment] = []
        encoding = Encoding(codec, level, staging_bytes, threads, check_on_device)
        self._ranks = Ranks(group, timeout)
        self._saver = Saver(encoding, lazy, self._ranks)
        self._upkeep = Upkeep(self._folder, self._keeping, encoding, self._ranks.rank, timeout)
        self._mirror: Mirror | None = None
        if far is not None:
            self._mirror = Mirror(
                self, far, self._folder, self._location, self._upkeep, self._retention, mirror_timeout
            )
        self._restoring = Restoring(self._location, self._folder, self._mirror, self._upkeep, self._ranks)
        self._last_metric: dict[int | None, float | None] = {}  # Of the step last saved or restored.
        self._locked = self._closed = self._stopping = False
        self._signals = StopSignals(stop_signals)

    @untraced
    def save(self, step: int, state: object, *, metric: SupportsFloat | None = None) -> SaveHandle:
        """Begins a checkpoint of `state`, which holds what `tidemill.save` takes, as `step` (0 or more).

        `metric` is stored with it, for `keep_best` and `best_step`. In a group, rank 0's counts. Without
        one, the step that was last saved or restored keeps the metric that it has.

        Raises:
            Error: If the state cannot be stored or is in the middle of an optimizer step, or the folder has
                another writer. Also if an earlier save failed, but this one has then begun.
        Example:
            path = ckpt.save(100, state).wait()  # Without wait(), training goes on at once.
        """
        step = whole_number("step", step, least=0)
        score = checked_metric(metric)
        self._saver.refuse_forked(f"step {step}")
        if self._restoring.is_half_done:
            raise Error(
                f"cannot save step {step}: a restore has been interrupted, and has filled only part of the "
                "state; restore again first"
            )
        with self._saver.lock:
            if self._closed:
                raise Error(f"cannot save step {step}: this Checkpointer is closed")
            if self._ranks.alone:  # In a group, rank 0 locks in the background and tells the others.
                self._lock()
            score = self._last_metric.get(step) if score is None else score
            messages = self._take_warnings()
            follower = self._mirror.for_a_save() if self._mirror and self._ranks.rank == 0 else None
            if self._mirror and follower is None:
                self._mirror.note_save_elsewhere()
            extras = _core.Extras(self._attachments, score, self._upkeep.rewriter, follower)
            sink = functools.partial(
                _core.Sink.checkpoint, self._folder, step, self._retention, self._group(), extras
            )
            self._last_metric = {step: score}
            try:
                return self._saver.save(state, sink, self._location.path, f"step {step}")
            finally:
                warn_all(messages)

    def restore(
        self,
        state: object,
        step: int | None = None,
        *,
        partial: bool = False,
        accept_changes: AcceptedChanges = False,
    ) -> int | None:
        """Fills `state` in place from the newest checkpoint that is not damaged, or from `step`.

        `state` may leave out top-level keys. That gives a warning, unless `partial` says that it is meant.
        `accept_changes` names the settings of an Engine's config that may differ from the saved ones, or is
        True for any.

        Returns:
            The checkpoint's step, or None if there are no checkpoints. Other tools' then give a warning.
        Raises:
            CorruptionError: If all are damaged.
            Error: If the state does not match; it is then unchanged. Also if the folder has no checkpoint
                and the mirror cannot be reached.
        Example:
            step = ckpt.restore({"model": model}, partial=True)
        """
        accepted = accepted_changes(accept_changes)
        self._saver.join()
        reader = self._restoring.restore(state, step, partial, accepted)
        if reader is None:
            return None
        self._last_metric = {reader.step: reader.metric}
        return reader.step

    def load(
        self,
        step: int | None = None,
        *,
        device: torch.device | str = "cpu",
        only: Iterable[tree.Part] | None = None,
        rank: int = 0,
    ) -> Any:
        """Reads the newest checkpoint that is not damaged, or that of `step`. None if there is none.

        `device`, `only`, `rank`, the result and the errors are those of `tidemill.load`.

        Example:
            weights = ckpt.load(only=["model"])["model"]
        """
        return self._restoring.load(step, loading(device, only, rank))

    def steps(self) -> list[int]:
        """The steps that are durable now, in the folder or its mirror, oldest commit first."""
        return self._mirror.steps() if self._mirror else self._folder.steps()

    def best_step(self) -> int | None:
        """The step with the best `metric`, once pending saves have ended. None if no checkpoint has one.

        Example:
            ckpt.restore({"model": model}, ckpt.best_step(), partial=True)
        """
        self._saver.join()
        return next(iter((self._mirror or self._folder).ranking(self._keeping.highest)), None)

    @untraced
    def wait(self, *, mirror: bool = False) -> None:
        """Returns once every save has ended, and older checkpoints are thinned or stored as differences.

        It raises the first failure, and warns of a discarded save. Once stopping, it waits for saves only.
        It waits for the mirror only if `mirror` is true, and then raises as `close` does.
        """
        self._saver.wait()
        self._await_upkeep()
        shortfall = self._mirror.drain(self._is_stopping) if mirror and self._mirror else None
        warn_all(self._take_warnings())
        if shortfall:
            raise shortfall

    def fence(self) -> None:
        """Returns once pending saves no longer read the live tensors. Each optimizer step does this."""
        self._saver.fence(loop=True)

    def should_stop(self) -> bool:
        """Whether one of `stop_signals` has come, to any rank. With a group, every rank asks, and all agree.

        Example:
            if ckpt.should_stop():  # Once a step, after the optimizer's.
                ckpt.save(step, state)
                break
        """
        self._stopping = self._ranks.any(bool(self._signals.received))
        return self._stopping

    def lock(self) -> None:
        """Becomes the folder's one writer now, instead of at the first save. Raises if that cannot be.

        The mirror then begins to get what it lacks.
        """
        with self._saver.lock:
            self._lock()
            if self._mirror and self._ranks.rank == 0 and not self._closed:
                self._mirror.catch_up()

    @untraced
    def close(self) -> None:
        """Waits as `wait` does, and for a mirror that answers. Then frees the staging memory and the folder.

        Raises:
            Error: If a save failed, or if steps did not reach the mirror. All is closed even so.
        """
        if self._saver.forked:
            return
        with self._saver.lock:
            self._saver.join()
            self._await_upkeep()
            self._upkeep.stop()
            shortfall = None
            try:
                shortfall = self._mirror.end(self._is_stopping) if self._mirror else None
            finally:
                self._release(shortfall)
        messages = self._take_warnings()
        if shortfall:
            for message in messages:
                shortfall.add_note(message)
            raise shortfall
        warn_all(messages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._stopping = self._stopping or any(each is not None for each in raised)
        leaving = next((each for each in raised if isinstance(each, BaseException)), None)
        try:
            self.close()
        except MirrorBehind as shortfall:
            if leaving is None:
                raise
            _report_beside(leaving, shortfall)

    def _release(self, shortfall: Error | None) -> None:
        self._closed, self._locked = True, False
        self._signals.close()
        self._folder.unlock()
        try:
            self._saver.close()
        except Error as failure:
            if shortfall:
                _report_beside(failure, shortfall)
            raise

    def _lock(self) -> None:
        if not self._locked and self._ranks.rank == 0:
            pending.join_all(self._location.path)
            free_folder(self._location.path)
            self._folder.lock()
            self._locked = True

    def _take_warnings(self) -> list[str]:
        return self._folder.take_warnings() + (self._mirror.take_warnings() if self._mirror else [])

    def _is_stopping(self) -> bool:
        return self._stopping or bool(self._signals.received)

    def _await_upkeep(self) -> None:
        """Short waits let signals through."""
        while not (self._is_stopping() or self._upkeep.is_idle_within(0.1)):
            pass

    def _group(self) -> _core.Group | None:
        return None if self._ranks.alone else _core.Group(self._ranks.begin())


def _report_beside(leaving: BaseException, shortfall: Error) -> None:
    """Not as a warning, which a filter could turn into an exception that takes the other's place."""
    leaving.add_note(f"tidemill: {shortfall}")
    logging.getLogger("tidemill").warning("tidemill: %s", shortfall)
