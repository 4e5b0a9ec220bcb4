"""Lazy checkpoints for any PyTorch loop."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

import torch

from tidemill import _core
from tidemill._arguments import whole_number
from tidemill._checkpoint import saver
from tidemill._checkpoint.files import load_from
from tidemill._checkpoint.options import Encoding, warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.saver import SaveHandle
from tidemill._core import CorruptionError, Error
from tidemill._state import tree
from tidemill._state.reader import is_checkpoint
from tidemill._state.restorer import Restorer
from tidemill._storage.location import PathLike, locate

T = TypeVar("T")


class Checkpointer:
    """A folder of checkpoints, written in the background. See docs/checkpointing.md.

    With `group`, construction, `save` and `restore` are collective: every rank makes the same calls.
    """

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
    ) -> None:
        self._location = locate(folder, storage_options)
        self._folder = _core.Folder(
            self._location.storage,
            self._location.path,
            0 if keep is None else whole_number("keep", keep, least=1),
            0 if keep_every is None else whole_number("keep_every", keep_every, least=1),
        )
        encoding = Encoding(codec, level, staging_bytes, threads, check_on_device)
        self._ranks = None if group is None else Ranks(group, timeout)
        self._group = _core.Group(self._ranks) if self._ranks else None
        self._saver = saver.Saver(encoding, lazy=lazy, ranks=self._ranks)
        self._locked = False
        self._closed = False

    def save(self, step: int, state: object) -> SaveHandle:
        """Begins a checkpoint and returns. Raises the failure of an earlier one."""
        step = whole_number("step", step, least=0)
        if self._closed:
            raise Error(f"cannot save step {step}: this Checkpointer is closed")
        if self._ranks is None:  # In a group, rank 0 locks in the background and tells the others.
            self.lock()
        warn_all(self._folder.take_warnings())
        return self._saver.save(
            state,
            lambda: _core.Sink.checkpoint(self._folder, step, self._group),
            self._location.path,
            f"step {step}",
        )

    def restore(self, state: object, step: int | None = None, *, partial: bool = False) -> int | None:
        """Fills `state` in place from the newest good checkpoint, or from `step`, and returns its step.

        Returns None if there are no checkpoints. `state` may leave out top-level keys: there is then a
        warning, unless `partial` says that this is intended.
        """
        self._saver.join()
        saver.fence_all()
        together: Callable[[Callable[[], Any]], Any] = (
            self._ranks.together if self._ranks else lambda act: act()
        )
        touched = False

        def attempt(path: str) -> tuple[_core.Reader, Restorer]:
            nonlocal touched
            reader, restorer = together(lambda: self._match(path, state))
            touched = True
            together(restorer.read)
            return reader, restorer

        try:
            found = self._newest(step, attempt, self._ranks)
        except Error as error:
            if touched:
                raise type(error)(
                    f"{error}\nThe state's tensors are partly overwritten; do not use them."
                ) from None
            raise
        if found is None:
            return None
        reader, restorer = found
        together(restorer.apply)
        if restorer.left_out and not partial:
            left_out = ", ".join(restorer.left_out[:20])
            warnings.warn(
                f"{left_out} in {reader.path} was not restored; pass partial=True if so meant", stacklevel=2
            )
        if self._ranks and self._ranks.size != reader.ranks:
            warnings.warn(
                f"{reader.path} was saved by {reader.ranks} ranks and {self._ranks.size} are restoring it: "
                f"rank r takes the per-rank values of rank r % {reader.ranks}, "
                "and new ranks keep their own RngState",
                stacklevel=2,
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
        """What `tidemill.load` gives for the newest good checkpoint, or for `step`. None if there is none."""
        parts = only if only is None or isinstance(only, str) else list(only)
        return self._newest(step, lambda path: load_from(self._open(path), device, parts, rank), None)

    def steps(self) -> list[int]:
        """The steps that are durable now, oldest commit first."""
        return self._folder.steps()

    def wait(self) -> None:
        """Returns once every save has ended. Raises the first failure, and warns of a discarded save."""
        self._saver.wait()
        warn_all(self._folder.take_warnings())

    def fence(self) -> None:
        """Returns once pending saves no longer read the live tensors. Each optimizer step does this."""
        self._saver.fence()

    def lock(self) -> None:
        """Becomes the folder's one writer now, instead of at the first save. Raises if that cannot be."""
        if not self._locked and (self._ranks is None or self._ranks.rank == 0):
            saver.join_all(self._location.path)
            self._folder.lock()
            self._locked = True

    def close(self) -> None:
        """Waits as `wait` does, then frees the staging memory and the folder."""
        if self._saver.forked:
            return
        self._saver.join()
        self._closed, self._locked = True, False
        self._folder.unlock()
        self._saver.close()
        warn_all(self._folder.take_warnings())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def _open(self, path: str) -> _core.Reader:
        return _core.Reader.open_folder(self._location.storage, path)

    def _match(self, path: str, state: object) -> tuple[_core.Reader, Restorer]:
        reader = self._open(path)
        rank = self._ranks.rank if self._ranks else 0
        return reader, Restorer(reader, rank % reader.ranks, state, keep_rng=rank >= reader.ranks)

    def _newest(self, step: int | None, attempt: Callable[[str], T], ranks: Ranks | None) -> T | None:
        """Tries checkpoints until one is not damaged. With `ranks`, rank 0 chooses for all."""
        saver.join_all(self._location.path)
        fallback = _core.Fallback(self._folder, None if step is None else whole_number("step", step, least=0))
        leads = ranks is None or ranks.rank == 0

        def choose() -> str | None:
            checkpoint = fallback.next() if leads else None
            if leads and checkpoint is None and is_checkpoint(self._location):
                raise Error(f"{self._location.path} is one checkpoint; give the folder above it, and step=")
            return checkpoint.path.removeprefix(self._location.path) if checkpoint else None

        while name := (ranks.share(ranks.together(choose)) if ranks else choose()):
            path = self._location.path + name
            try:
                return attempt(path)
            except CorruptionError as error:
                if leads:
                    fallback.damaged(str(error))
                    warn_all(self._folder.take_warnings())
            except Error as error:
                if not isinstance(error, tree.Mismatch):
                    self._folder.note_unreadable(path)
                raise
        return None
