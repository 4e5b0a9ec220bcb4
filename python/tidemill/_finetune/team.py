"""The ranks of one `tidemill train`, and how they agree. A process alone is a team of one.

Every rank makes the same calls in the same order, and never from inside the action of another call.
"""

import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tidemill import Error
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.signals import StopSignals
from tidemill._cli.terminal import note, one_line
from tidemill._engine.host import Host

T = TypeVar("T")

_HEARTBEAT_SECONDS = 1.0
# A signal that nobody else uses, by which another thread raises an error in the main one.
_INTERRUPT = signal.SIGRTMAX - 1
_MOST_DIFFERENCES = 6


class ReportedElsewhere(Exception):
    """The run has failed, and another rank on this host prints why."""


class _Interrupted(BaseException):
    """Not an Exception, since no handler in the action may take it for a failure of its own."""


class _State(NamedTuple):
    done: bool
    failure: str | None


class Team:
    """The Engine and the Checkpointer take `collective` as keywords. One rank of each host `reports`."""

    def __init__(self, group: Any = None, timeout: float = 0, *, reports: bool = True) -> None:
        self._ranks, self._reports = Ranks(group, timeout), reports
        self.rank, self.size, self.leads = self._ranks.rank, self._ranks.size, self._ranks.rank == 0
        self.collective: dict[str, Any] = {}
        self._heartbeat = min(_HEARTBEAT_SECONDS, timeout / 4)
        # This rank's signals, and the first that any rank has told of.
        self._received: list[int] = []
        self._agreed: list[int] = []

    def survey(self) -> Host:
        return Host.survey(self._ranks)

    def each(self, mine: Any = None) -> list[Any]:
        """Every rank's value, which JSON can hold. The ranks also learn here of one another's signals."""
        if self.size == 1:
            return [mine]
        values, signals = zip(*self._ranks.each([mine, self._received[:1]]), strict=True)
        if not self._agreed and any(signals):
            rank = next(rank for rank, received in enumerate(signals) if received)
            self._agreed += signals[rank]
            if not self._received:
                note(f"stopping, since rank {rank} has had {signal.Signals(self._agreed[0]).name}")
        return list(values)

    @contextmanager
    def deferred_signals(self, work: str = "step") -> Iterator[list[int]]:
        """Collects SIGTERM and SIGINT in the list. With several ranks it is the same list on all of them, so
        it grows only in one of the team's calls."""

        def announce(number: int) -> None:
            again = "; Ctrl-C again stops now" if number == signal.SIGINT else ""
            # A handler can interrupt a print, and Python's streams refuse to be re-entered.
            with suppress(RuntimeError):
                note(f"stopping once this {work} is saved{again}")

        with closing(StopSignals([signal.SIGTERM, signal.SIGINT], announce)) as signals:
            # One that came after the last exchange of earlier work still counts.
            signals.received += self._received * (self.size > 1)
            self._received = signals.received
            yield signals.received if self.size == 1 else self._agreed

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action`, which may take any time, since a thread tells the others that this rank is alive.

        A failure on any rank, or its death, ends the action on all of them.
        """
        if self.size == 1:
            return action()
        done, working, caller = threading.Event(), True, threading.get_ident()
        failure: BaseException | None = None
        outcome: list[Any] = []

        def keep_in_touch() -> None:
            try:
                while not outcome:
                    ended = done.wait(self._heartbeat)
                    states = [_State(*each) for each in self.each([ended, ended and _text(failure)])]
                    if any(each.failure for each in states) or all(each.done for each in states):
                        outcome.append(
                            {rank: each.failure for rank, each in enumerate(states) if each.failure}
                        )
            except Error as lost:
                outcome.append(lost)
            if not done.is_set():
                signal.pthread_kill(caller, _INTERRUPT)

        def interrupt(*_: object) -> None:
            if working:
                raise _Interrupted

        signal.signal(_INTERRUPT, interrupt)
        thread = threading.Thread(target=keep_in_touch, name="tidemill-team", daemon=True)
        try:
            try:
                thread.start()
                result = action()
            finally:
                working = False
        except _Interrupted:
            pass
        except BaseException as error:
            failure = error
        done.set()
        thread.join()
        if outcome[0] or failure:
            raise self._failure(outcome[0], failure)
        return result

    def first(self, action: Callable[[], T]) -> T:
        """As `together`, but only rank 0 acts. All get its result, which JSON can hold."""
        result: T = self.each(self.together(action if self.leads else lambda: None))[0]
        return result

    def in_turn(self, action: Callable[[], T]) -> T:
        """Rank 0 goes first, so that the others find in a shared cache what it has made or downloaded."""
        results = self.together(lambda: [action()] if self.leads else [])
        return self.together(lambda: results or [action()])[0]

    def require_same(self, subject: str, mine: Mapping[str, Any], cure: str) -> None:
        """`mine` has values that JSON can hold, under the names by which the user knows them."""
        first, *others = self.each(mine)
        for rank, other in enumerate(others, 1):
            found = [
                f"{name} is {_shown(first.get(name))} on rank 0 and {_shown(other.get(name))} on rank {rank}"
                for name in first | other
                if first.get(name) != other.get(name)
            ]
            if found:
                listed = "; ".join(found[:_MOST_DIFFERENCES])
                raise self.failure(Error(f"the ranks disagree on {subject}: {listed}. {cure}"))

    def require_shared(self, folder: Path, flag: str) -> None:
        """Hosts may mount it under different names, so the ranks look for a file that rank 0 puts there."""
        if self.size == 1:
            return
        probe = folder / self.each(f".run.{secrets.token_hex(8)}.partial")[0]

        def look() -> None:
            if not probe.exists():
                raise Error(
                    f"{flag} {folder} is not the folder that rank 0 writes to; "
                    "give one on a file system that all hosts share"
                )

        try:
            self.first(probe.touch)
            self.together(look)
        finally:
            if self.leads:
                probe.unlink(missing_ok=True)

    def failure(self, error: Error) -> BaseException:
        """What to raise for an error that every rank has found, so that each host prints it once."""
        if self.size > 1:
            spare_from_torchrun()
        return error if self._reports else ReportedElsewhere()

    def _failure(self, shared: Error | dict[int, str], own: BaseException | None) -> BaseException:
        """What this rank raises. `shared` has the failures by rank, or says that contact is lost."""
        spare_from_torchrun()
        if isinstance(shared, Error):
            return own or shared  # The rank that reports may be the one that is gone.
        rank, message = min(shared.items())
        is_bug = own is not None and not isinstance(own, Error | OSError | MemoryError)
        if own and (is_bug or self._reports or _text(own) != message):
            if list(shared.values()) != [_text(own)] * self.size:
                own.add_note(f"That was on rank {self.rank} of {self.size}.")
            return own
        return Error(f"rank {rank}: {message}") if self._reports else ReportedElsewhere()


def spare_from_torchrun() -> None:
    """For a rank that is leaving. torchrun signals all as soon as one has left, before they can say why."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _text(failure: BaseException | None) -> str | None:
    return None if failure is None else one_line(failure) or type(failure).__name__


def _shown(value: object) -> str:
    return "not set" if value is None else f"{value!s:.40}"
