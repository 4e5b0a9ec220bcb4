"""Lazy checkpoints for any PyTorch loop."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any, Self, SupportsFloat, TypeVar

import torch

from tidemill import _core
from tidemill._arguments import AcceptedChanges, accepted_changes, whole_number
from tidemill._checkpoint import pending
from tidemill._checkpoint.dynamo import untraced
from tidemill._checkpoint.files import loading
from tidemill._checkpoint.foreign import describe_other_checkpoints
from tidemill._checkpoint.handle import SaveHandle
from tidemill._checkpoint.keeping import Keeping, Upkeep, checked_metric
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.saver import Saver
from tidemill._checkpoint.signals import StopSignals
from tidemill._core import CorruptionError, Error, Gone, Unreadable
from tidemill._state import tree
from tidemill._state.restorer import Restorer
from tidemill._storage.location import PathLike, locate

T = TypeVar("T")


class Checkpointer:
    """A folder of checkpoints, written in the background while training goes on.

    Args:
        folder: A local folder or a URL, whose client gets `storage_options`.
        keep: How many of the newest checkpoints stay; None keeps all. So do the multiples of `keep_every`.
        keep_best: This many more stay, by the `metric` given to `save`: the lowest, unless `best` is "max".
        keep_weights: This many of those that would be deleted stay without optimizer state and gradients.
        differences: Whether all but the two newest are stored as differences from newer ones.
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
    ) -> None:
        self._location = locate(folder, storage_options)
        self._folder = _core.Folder(self._location.storage, self._location.path, self._FOR_TRAINER)
        self._keeping = Keeping.checked(keep, keep_every, keep_best, best, keep_weights, differences)
        self._retention = self._keeping.retention()
        self._attachments: list[_core.Attachment] = []
        encoding = Encoding(codec, level, staging_bytes, threads, check_on_device)
        self._ranks = Ranks(group, timeout)
        self._saver = Saver(encoding, lazy, self._ranks)
        self._upkeep = Upkeep(self._folder, self._keeping, encoding, self._ranks.rank, timeout)
        self._locked = self._closed = self._half_restored = self._stopping = False
        self._signals = StopSignals(stop_signals)

    @untraced
    def save(self, step: int, state: object, *, metric: SupportsFloat | None = None) -> SaveHandle:
        """Begins a checkpoint of `state`, which holds what `tidemill.save` takes, as `step` (0 or more).

        `metric` is stored with it, for `keep_best` and `best_step`. In a group, rank 0's counts.

        Raises:
            Error: If the state cannot be stored or is in the middle of an optimizer step, or the folder has
                another writer. Also if an earlier save failed, but this one has then begun.
        Example:
            path = ckpt.save(100, state).wait()  # Without wait(), training goes on at once.
        """
        step = whole_number("step", step, least=0)
        score = checked_metric(metric)
        self._saver.refuse_forked(f"step {step}")
        if self._half_restored:
            raise Error(
                f"cannot save step {step}: a restore has been interrupted, and has filled only part of the "
                "state; restore again first"
            )
        with self._saver.lock:
            if self._closed:
                raise Error(f"cannot save step {step}: this Checkpointer is closed")
            if self._ranks.alone:  # In a group, rank 0 locks in the background and tells the others.
                self.lock()
            messages = self._folder.take_warnings()
            extras = _core.Extras(self._attachments, score, self._upkeep.rewriter)
            sink = functools.partial(
                _core.Sink.checkpoint, self._folder, step, self._retention, self._group(), extras
            )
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
            Error: If the state does not match; it is then unchanged.
        Example:
            step = ckpt.restore({"model": model}, partial=True)
        """
        before = self._half_restored
        try:
            with ExitStack() as opened:
                return self._restore(state, step, partial, accepted_changes(accept_changes), opened)
        except Error:
            # The message tells what was overwritten, and the caller may go on with a new model.
            self._half_restored = before
            raise

    def _restore(
        self,
        state: object,
        step: int | None,
        partial: bool,
        accepted: bool | tuple[str, ...],
        opened: ExitStack,
    ) -> int | None:
        self._saver.join()
        pending.fence_all()
        if not self._ranks.alone:
            self._ranks.begin()
        together = self._ranks.together
        touched = False

        def attempt(path: str) -> Restorer:
            nonlocal touched
            opened.close()
            restorer = together(
                lambda: Restorer(opened.enter_context(self._open(path)), self._ranks.rank, state, accepted)
            )
            touched = self._half_restored = True
            together(restorer.read)
            return restorer

        try:
            restorer = self._newest(step, attempt, self._ranks)
        except Error as error:
            if touched:
                overwritten = "The state's tensors are partly overwritten; do not use them."
                raise type(error)(f"{error}\n{overwritten}") from None
            raise
        if restorer is None:
            if self._ranks.rank == 0 and (others := describe_other_checkpoints(self._location)):
                warnings.warn(others, stacklevel=3)
            return None
        reader = restorer.reader
        together(restorer.apply)
        self._half_restored = False
        for warning in restorer.warnings:
            warnings.warn(warning, stacklevel=3)
        if restorer.left_out and not partial:
            left_out = ", ".join(restorer.left_out[:20])
            warnings.warn(
                f"{left_out} in {reader.path} was not restored; pass partial=True if so meant", stacklevel=3
            )
        if not self._ranks.alone and self._ranks.size != reader.ranks:
            warnings.warn(
                f"{reader.path} was saved by {reader.ranks} ranks and {self._ranks.size} are restoring it: "
                f"rank r takes the per-rank values of rank r % {reader.ranks}, "
                "and new ranks keep their own RngState",
                stacklevel=3,
            )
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
        load = loading(device, only, rank)

        def attempt(path: str) -> Any:
            with self._open(path) as reader:
                return load(reader)

        return self._newest(step, attempt, Ranks())

    def steps(self) -> list[int]:
        """The steps that are durable now, oldest commit first."""
        return self._folder.steps()

    def best_step(self) -> int | None:
        """The step with the best `metric`, once pending saves have ended. None if no checkpoint has one.

        Example:
            ckpt.restore({"model": model}, ckpt.best_step(), partial=True)
        """
        self._saver.join()
        return next(iter(self._folder.ranking(self._keeping.highest)), None)

    @untraced
    def wait(self) -> None:
        """Returns once every save has ended, and older checkpoints are thinned or stored as differences.

        It raises the first failure, and warns of a discarded save. Once stopping, it waits for saves only.
        """
        self._saver.wait()
        self._await_upkeep()
        warn_all(self._folder.take_warnings())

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
        """Becomes the folder's one writer now, instead of at the first save. Raises if that cannot be."""
        with self._saver.lock:
            if not self._locked and self._ranks.rank == 0:
                pending.join_all(self._location.path)
                self._folder.lock()
                self._locked = True

    @untraced
    def close(self) -> None:
        """Waits as `wait` does, then frees the staging memory and the folder."""
        if self._saver.forked:
            return
        with self._saver.lock:
            self._saver.join()
            self._await_upkeep()
            self._upkeep.stop()
            self._closed, self._locked = True, False
            self._signals.close()
            self._folder.unlock()
            self._saver.close()
        warn_all(self._folder.take_warnings())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._stopping = self._stopping or any(each is not None for each in raised)
        self.close()

    def _await_upkeep(self) -> None:
        """Short waits let signals through."""
        while not (self._stopping or self._signals.received or self._upkeep.is_idle_within(0.1)):
            pass

    def _group(self) -> _core.Group | None:
        return None if self._ranks.alone else _core.Group(self._ranks.begin())

    def _open(self, path: str) -> closing[_core.Reader]:
        return closing(_core.Reader.open_folder(self._location.storage, path))

    def _newest(self, step: int | None, attempt: Callable[[str], T], ranks: Ranks) -> T | None:
        """Tries checkpoints until one is neither damaged nor pruned meanwhile. Rank 0 chooses for all."""
        pending.join_all(self._location.path)
        fallback = _core.Fallback(self._folder, None if step is None else whole_number("step", step, least=0))
        report: Callable[[], None] | None = None  # On the last attempt. It may raise, so `choose` calls it.

        def choose() -> str | None:
            if report:
                report()
                warn_all(self._folder.take_warnings())
            checkpoint = fallback.next()
            if checkpoint is None and self._location.is_checkpoint():
                raise Error(f"{self._location.path} is one checkpoint; give the folder above it, and step=")
            return checkpoint.path.removeprefix(self._location.path) if checkpoint else None

        while name := ranks.decide(choose):
            path = self._location.path + name
            try:
                with self._upkeep.paused():
                    return attempt(path)
            except CorruptionError as error:
                report = functools.partial(fallback.damaged, str(error))
            except Gone as error:
                report = functools.partial(fallback.gone, str(error))
            except Unreadable:
                self._folder.note_unreadable(path)
                raise
        return None
