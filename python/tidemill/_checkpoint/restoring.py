"""Finds the checkpoint to read, in a Checkpointer's folder or its mirror, and restores a state from it."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import TypeVar

from tidemill import _core
from tidemill._arguments import whole_number
from tidemill._checkpoint import pending
from tidemill._checkpoint.foreign import describe_other_checkpoints
from tidemill._checkpoint.keeping import Upkeep
from tidemill._checkpoint.mirror import Mirror
from tidemill._checkpoint.options import warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import CorruptionError, Error, Gone, Unreadable
from tidemill._state.restorer import Restorer, is_rankless
from tidemill._storage.location import Location

T = TypeVar("T")


def opened(checkpoint: Location) -> closing[_core.Reader]:
    return closing(_core.Reader.open_folder(checkpoint.storage, checkpoint.path))


class Restoring:
    def __init__(
        self, location: Location, folder: _core.Folder, mirror: Mirror | None, upkeep: Upkeep, ranks: Ranks
    ) -> None:
        self._location, self._folder, self._mirror = location, folder, mirror
        self._upkeep, self._ranks = upkeep, ranks
        self.is_half_done = False  # A restore was interrupted, so the state must not be saved.

    def load(self, step: int | None, load: Callable[[_core.Reader], T]) -> T | None:
        def attempt(checkpoint: Location) -> T:
            with opened(checkpoint) as reader:
                return load(reader)

        return self.newest(step, attempt, Ranks())

    def restore(
        self, state: object, step: int | None, partial: bool, accepted: bool | tuple[str, ...]
    ) -> _core.Reader | None:
        """Returns the checkpoint's reader, which is closed."""
        before = self.is_half_done
        try:
            with ExitStack() as stack:
                restorer = self._read(state, step, accepted, stack)
                if restorer is not None:
                    self._ranks.together(restorer.apply)
                    self.is_half_done = False
                    restorer.warnings += self._of_other_ranks(restorer.reader, state)
        except Error:
            # The message tells what was overwritten, and the caller may go on with a new model.
            self.is_half_done = before
            raise
        for warning in self._remarks(restorer, partial):
            warnings.warn(warning, stacklevel=3)
        return restorer.reader if restorer else None

    def _read(
        self, state: object, step: int | None, accepted: bool | tuple[str, ...], stack: ExitStack
    ) -> Restorer | None:
        pending.fence_all()
        self._ranks.renew()
        together = self._ranks.together
        touched = False

        def attempt(checkpoint: Location) -> Restorer:
            nonlocal touched
            stack.close()
            restorer = together(
                lambda: Restorer(stack.enter_context(opened(checkpoint)), self._ranks.rank, state, accepted)
            )
            touched = self.is_half_done = True
            together(restorer.read)
            return restorer

        try:
            return self.newest(step, attempt, self._ranks, is_restore=True)
        except Error as error:
            if touched:
                overwritten = "The state's tensors are partly overwritten; do not use them."
                raise type(error)(f"{error}\n{overwritten}") from None
            raise

    def _remarks(self, restorer: Restorer | None, partial: bool) -> list[str]:
        if restorer is None:
            others = self._ranks.rank == 0 and describe_other_checkpoints(self._location)
            return [others] if others else []
        reader, remarks = restorer.reader, list(restorer.warnings)
        if restorer.left_out and not partial:
            left_out = ", ".join(restorer.left_out[:20])
            remarks.append(f"{left_out} in {reader.path} was not restored; pass partial=True if so meant")
        return remarks

    def _of_other_ranks(self, reader: _core.Reader, state: object) -> list[str]:
        if self._ranks.alone or self._ranks.size == reader.ranks:
            return []
        # An Engine has no per-rank values, whatever else the ranks have saved beside it.
        parts = state.values() if isinstance(state, dict) else [state]
        if all(hasattr(each, "_begin_restore") for each in parts) and is_rankless(state):
            return []
        with suppress(Error):  # A file that the restore did not need may be damaged.
            if is_rankless(state) and len({reader.metadata(rank) for rank in range(reader.ranks)}) == 1:
                return []
        return [
            f"{reader.path} was saved by {reader.ranks} ranks and {self._ranks.size} are restoring it: "
            f"rank r takes the per-rank values of rank r % {reader.ranks}, "
            "and new ranks keep their own RngState"
        ]

    def newest(
        self, step: int | None, attempt: Callable[[Location], T], ranks: Ranks, *, is_restore: bool = False
    ) -> T | None:
        """Tries checkpoints until one is neither damaged nor pruned meanwhile. Rank 0 chooses for all."""
        pending.join_all(self._location.path)
        wanted = None if step is None else whole_number("step", step, least=0)
        sources = self._mirror.sources(wanted) if self._mirror else None
        fallback = sources or _core.Fallback(self._folder, wanted)
        report: Callable[[], None] | None = None  # On the last attempt. It may raise, so `choose` calls it.

        def choose() -> tuple[bool, str] | None:
            if report:
                report()
                warn_all(self._folder.take_warnings())
            checkpoint = fallback.next()
            if sources:
                warn_all(self._folder.take_warnings())
            if checkpoint is None and self._location.is_checkpoint():
                raise Error(f"{self._location.path} is one checkpoint; give the folder above it, and step=")
            if checkpoint is None:
                return None
            is_mirrored = sources is not None and sources.is_mirrored()
            # Only the name travels, since hosts may mount a folder in different places.
            return is_mirrored, checkpoint.path.removeprefix(self._place(is_mirrored).path)

        while chosen := ranks.decide(choose):
            is_mirrored, name = chosen
            place = (
                ranks.together(functools.partial(self._place, is_mirrored)) if is_mirrored else self._location
            )
            try:
                with self._upkeep.paused():
                    result = attempt(replace(place, path=place.path + name))
            except CorruptionError as error:
                report = functools.partial(fallback.damaged, str(error))
            except Gone as error:
                report = functools.partial(fallback.gone, str(error))
            except Unreadable:
                self._folder.note_unreadable(place.path + name)
                raise
            else:
                if sources:
                    sources.accept(is_restore)
                return result
        if sources:
            sources.accept(is_restore)
        return None

    def _place(self, is_mirrored: bool) -> Location:
        if not is_mirrored:
            return self._location
        if self._mirror is None:
            raise Error("the checkpoint is in rank 0's mirror; give `mirror` on every rank")
        return self._mirror.location
