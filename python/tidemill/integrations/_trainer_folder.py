"""A Trainer's output folder. A `checkpoint-N` in it is whole, since scripts resume from any that they find.

Checkpoints are committed in a hidden folder. A thread on rank 0 then adds Trainer's small files, renames the
checkpoint into place, and only after that prunes.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tidemill._checkpoint.checkpointer import Checkpointer
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.saver import SaveHandle
from tidemill._core import Error
from tidemill._storage.publish import sync

T = TypeVar("T")

TRAINER_STATE = "trainer_state.json"
# Written last. It gives the order of saves, which after a rollback is not the order of steps.
ORDER = "tidemill.json"
DAMAGE_NOTE = "damaged.txt"

_HIDDEN = ".tidemill"
_PUBLISHED = re.compile(r"checkpoint-(\d+)")
_COMMITTED = re.compile(r"\d+-step-(\d+)")


class TrainerFolder:
    """With a group, construction, `save` and `wait` are collective."""

    def __init__(self, path: str, group: Any, options: dict[str, Any]) -> None:
        self._given = path
        self.path = Path(path).resolve()
        self._hidden = self.path / _HIDDEN
        self._checkpointer = Checkpointer(self._hidden, group=group, **options)
        # The Checkpointer's own channel is busy in the background.
        self.ranks = None if group is None else Ranks(group, options.get("timeout", 600.0))
        self._leads = self.ranks is None or self.ranks.rank == 0
        self._publisher = ThreadPoolExecutor(1, thread_name_prefix="tidemill-publish")
        self._pending: dict[int, Future[None]] = {}
        self._begun: set[int] = set()
        self._description: Path | None = None
        self._best: str | None = None
        try:
            self.decide(self._take_over)
        except BaseException:
            self._checkpointer.close()
            raise

    def decide(self, action: Callable[[], T]) -> T:
        """Rank 0 acts. Every rank gets the result, or the error."""
        if self.ranks is None:
            return action()
        result: Any = self.ranks.together(action if self._leads else lambda: None)
        return self.ranks.share(result)  # type: ignore[no-any-return]

    @property
    def has_saved(self) -> bool:
        return bool(self._begun)

    def path_of(self, step: int) -> str:
        return os.path.join(self._given, f"checkpoint-{step}")

    def expects(self, step: int) -> bool:
        """Whether this step's checkpoint is there or on its way."""
        return step in self._begun or os.path.isdir(self.path_of(step))

    def note_best(self, path: str | None) -> None:
        """Spares this checkpoint from pruning in place of the last best, provided that it exists."""
        if path is not None and os.path.isdir(path):
            self._best = path

    def best_stored(self) -> str | None:
        """The last checkpoint that was named best and also reached the disk."""
        return self.decide(lambda: self._best)

    def describe_once(self, write: Callable[[Path], None]) -> None:
        """Has `write` make the files that are the same in every checkpoint."""
        if self._leads and self._description is None:
            folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=self._hidden))
            write(folder)
            self._description = folder

    def save(self, step: int, state: dict[str, Any], limit: int | None, best: str | None) -> None:
        if step in self._begun:  # The Checkpointer would remove the first copy while it is being moved.
            self.wait()
        handle = self._checkpointer.save(step, state)
        self._begun.add(step)
        if self._leads:
            text = state["trainer_state"]
            self._pending[step] = self._publisher.submit(self._publish, handle, text, limit, best)
        self._collect(block=False)

    def wait(self) -> None:
        self._checkpointer.wait()
        self.decide(lambda: self._collect(block=True))

    def close(self) -> None:
        self._publisher.shutdown()
        if self._description is not None:
            shutil.rmtree(self._description, ignore_errors=True)
        self._checkpointer.close()
        self._collect(block=True)

    def checkpoints(self) -> list[Path]:
        """Those that are finished and not known to be damaged, the plain Trainer's too; oldest first."""
        ours, plain = [], []
        for folder in self.path.iterdir():
            match = _PUBLISHED.fullmatch(folder.name)
            if not match or not folder.is_dir() or (folder / DAMAGE_NOTE).exists():
                continue
            if (folder / ORDER).exists():
                ours.append((_sequence(folder), int(match[1]), folder))
            elif (folder / TRAINER_STATE).exists():  # The last file that the plain Trainer writes.
                plain.append((int(match[1]), folder))
        ours.sort()

        def carried_on(step: int, folder: Path) -> bool:
            """Whether the plain Trainer went on from our newest checkpoint."""
            _, last_step, last = ours[-1]
            return (
                step > last_step and (folder / TRAINER_STATE).stat().st_mtime > (last / ORDER).stat().st_mtime
            )

        after = [folder for step, folder in sorted(plain) if ours and carried_on(step, folder)]
        before = [folder for _, folder in sorted(plain) if folder not in after]
        return before + [folder for _, _, folder in ours] + after

    def _collect(self, block: bool) -> None:
        for step, future in list(self._pending.items()):
            if block or future.done():
                del self._pending[step]
                future.result()

    def _take_over(self) -> None:
        """Locks the folder, and finishes or clears what a killed run left."""
        self._checkpointer.lock()
        with _naming(f"cannot clear {self._hidden}"):
            for left in sorted(self._hidden.iterdir()):
                if _COMMITTED.fullmatch(left.name) and (left / ORDER).exists():
                    self._move_into_place(left)
                elif left.is_dir():
                    shutil.rmtree(left)

    def _publish(self, handle: SaveHandle, trainer_state: str, limit: int | None, best: str | None) -> None:
        handle._join()
        if handle._failure():  # The Checkpointer reports it.
            return
        committed = Path(handle.wait())
        with _naming(f"cannot move {committed} into {self.path}"):
            if self._description is not None:
                shutil.copytree(
                    self._description, committed, copy_function=shutil.copyfile, dirs_exist_ok=True
                )
                # copytree also copied the temporary folder's private mode.
                shutil.copymode(self._hidden, committed)
            (committed / TRAINER_STATE).write_text(trainer_state, encoding="utf-8")
            sequence = max(map(_sequence, self.path.glob("checkpoint-*")), default=0) + 1
            draft = committed / f"{ORDER}.partial"
            draft.write_text(json.dumps({"sequence": sequence}) + "\n", encoding="utf-8")
            sync(*committed.rglob("*"), committed)
            draft.rename(committed / ORDER)
            sync(committed)
            self._move_into_place(committed)
        self.note_best(best)
        if limit is not None and limit > 0:
            with _naming(f"cannot remove an old checkpoint in {self.path}"):
                self._prune(limit)

    def _move_into_place(self, committed: Path) -> None:
        target = self.path / f"checkpoint-{committed.name.rpartition('-')[2]}"
        with self._bin() as discard:
            if target.exists():
                discard(target)
            committed.rename(target)

    def _prune(self, limit: int) -> None:
        """Trainer's rule: the newest and the best stay, even past the limit."""
        checkpoints = self.checkpoints()
        best = self._best and Path(self._best).resolve()
        spare = [folder for folder in checkpoints[:-1] if folder.resolve() != best]
        with self._bin() as discard:
            for folder in spare[: max(0, len(checkpoints) - limit)]:
                discard(folder)

    @contextmanager
    def _bin(self) -> Iterator[Callable[[Path], object]]:
        """Folders leave by a rename, and their files go only once every rename is durable."""
        trash = Path(tempfile.mkdtemp(prefix="scratch-", dir=self._hidden))
        yield lambda folder: folder.rename(trash / folder.name)
        sync(self.path)
        shutil.rmtree(trash, ignore_errors=True)


def _sequence(folder: Path) -> int:
    """0 for a folder that has none, which so counts as the oldest."""
    try:
        return int(json.loads((folder / ORDER).read_bytes())["sequence"])
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return 0


@contextmanager
def _naming(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{failure}: {error}") from error
