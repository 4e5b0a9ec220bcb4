"""What `Checkpointer.save` returns."""

from dataclasses import dataclass

from tidemill._checkpoint.dynamo import untraced
from tidemill._core import Discarded, Error, Save


@dataclass(frozen=True)
class SaveStats:
    """One save on this rank. `stored_bytes` and `durable_seconds` are 0 until it is durable. `lazy` is
    whether tensors could be left to be read after `save` had returned."""

    raw_bytes: int
    stall_seconds: float
    stored_bytes: int
    durable_seconds: float
    lazy: bool = False

    @property
    def ratio(self) -> float:
        return self.raw_bytes / self.stored_bytes if self.stored_bytes else 0.0


class SaveHandle:
    def __init__(self, save: Save, place: str, what: str, setup_seconds: float, lazy: bool) -> None:
        self._save, self._place, self._what, self._setup_seconds = save, place, what, setup_seconds
        self._lazy, self._reported = lazy, False
        self._probation_seconds = 0.0

    def done(self) -> bool:
        """Whether the save has ended, well or not."""
        return self._save.wait_for(0)

    @untraced
    def wait(self) -> str:
        """Returns the path once it is durable, or raises the reason why it will not be."""
        self._join()
        if failure := self._failure():
            self._reported = True
            raise failure
        return self._save.result()

    @property
    def stats(self) -> SaveStats:
        stats, setup = self._save.stats(), self._setup_seconds
        durable = stats.durable_seconds and stats.durable_seconds + setup
        stall = stats.stall_seconds + setup + self._probation_seconds
        return SaveStats(stats.raw_bytes, stall, stats.stored_bytes, durable, self._lazy)

    def _join(self) -> None:
        while not self._save.wait_for(0.1):  # Short waits let Ctrl-C through.
            pass

    def _failure(self) -> Error | None:
        try:
            self._save.result()
        except Exception as error:
            return (Discarded if isinstance(error, Discarded) else Error)(
                f"{self._what} was not saved: {error}"
            )
        return None
