"""The Checkpointer on a Trainer's output folder, whose layout src/store/trainer_commit.cpp knows."""

import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidemill import _core
from tidemill._checkpoint.checkpointer import Checkpointer
from tidemill._checkpoint.options import warn_all
from tidemill._core import TRAINER_STATE_NAME, Attachment, CorruptionError, Error
from tidemill._state import tree
from tidemill._state.reader import read_at, read_tree
from tidemill._storage.location import Location, locate
from tidemill._storage.publish import publishing

_NO_OPTIMIZER = (
    "cannot resume from {}: it has no {}, so the optimizer would start afresh. "
    "To train on from its weights, load them into the model and do not resume"
)
# What the plain Trainer needs to resume: one name from each tuple.
_PLAIN_FILES: dict[str | None, list[tuple[str, ...]]] = {
    None: [("optimizer.pt",), ("scheduler.pt",)],
    "FSDP": [("optimizer.bin", "optimizer_0"), ("scheduler.pt",)],
    "DeepSpeed": [("global_step*",)],
}


class TrainerFolder(Checkpointer):
    """With a group, every rank makes the same calls."""

    _FOR_TRAINER = True

    def __init__(self, path: str, group: Any, options: dict[str, Any]) -> None:
        super().__init__(os.path.realpath(path), group=group, **options)
        self.ranks = self._ranks
        self._given = path
        self._plain_files = _PLAIN_FILES[None]
        self._begun: set[int] = set()
        self._description: list[Attachment] = []
        self._bests: dict[str, int] = {}  # Each path that was named best, with its step, or -1 if elsewhere.
        self._ranks.together(self.lock)

    def path_of(self, step: int) -> str:
        return os.path.join(self._given, f"checkpoint-{step}")

    def expects(self, step: int) -> bool:
        """Whether this step's checkpoint is there or on its way."""
        return step in self._begun or os.path.isdir(self.path_of(step))

    def note_best(self, path: str | None) -> None:
        if path is not None and path not in self._bests:
            step = int(digits) if (digits := Path(path).name.rpartition("-")[2]).isdecimal() else -1
            self._bests[path] = step if os.path.realpath(path) == os.path.realpath(self.path_of(step)) else -1

    def best_stored(self) -> str | None:
        """The last checkpoint that was named best and also reached the disk."""
        return self._ranks.decide(lambda: next(filter(os.path.isdir, reversed(self._bests)), None))

    def save_described(
        self, step: int, state: Any, limit: int | None, describe: Callable[[Path], None]
    ) -> None:
        """`describe` is called once, to write the files that are the same in every checkpoint."""
        if self._ranks.rank == 0:
            if not self._description:
                with tempfile.TemporaryDirectory() as scratch:
                    describe(folder := Path(scratch))
                    files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
                    self._description = [Attachment(name, file.read_bytes()) for name, file in files.items()]
            trainer_state = Attachment(TRAINER_STATE_NAME, state["trainer_state"].encode())
            self._attachments = [*self._description, trainer_state]
        self._retention = _core.Retention(max(limit or 0, 0), best=[*self._bests.values()])
        self.save(step, state)
        self._begun.add(step)

    def wait(self, *, mirror: bool = False) -> None:
        super().wait(mirror=mirror)
        self._ranks.together(lambda: None)  # Rank 0 prunes after the others' saves have ended.

    def choose(self, given: str | None, sharding: str | None = None) -> str:
        """`given` if it is complete, or else the newest checkpoint that is not damaged."""
        self._plain_files = _PLAIN_FILES[sharding]
        if given is not None:
            return self._ranks.together(lambda: self._check(given, read_all=False))
        # Trainer reads a checkpoint in stages and cannot turn back, so damage must be found first.
        has_older = self._ranks.decide(lambda: len(self._folder.checkpoints()) > 1)

        def attempt(place: Location) -> str:
            path = place.path
            try:
                return self._ranks.together(lambda: self._check(path, read_all=has_older))
            except CorruptionError as error:
                if self._ranks.rank and has_older:  # Rank 0 hears of it from the folder.
                    warn_all([f"passing over the damaged checkpoint {path}: {error}"])
                raise

        if (path := self._restoring.newest(None, attempt, self._ranks)) is None:
            raise Error(f"cannot resume: {self._location.path} holds no finished checkpoint")
        self._folder.record_damage()
        warn_all(self._folder.take_warnings())
        return os.path.join(self._given, os.path.basename(path))

    def _check(self, path: str, read_all: bool) -> str:
        """Trainer would skip whatever is missing."""
        if not os.path.isdir(path):
            raise Error(f"cannot resume from {path}: there is no such folder")
        state_file = Path(path, TRAINER_STATE_NAME)
        if not (location := locate(path)).is_checkpoint():
            if not state_file.is_file():
                raise Error(
                    f"cannot resume from {path}: it has no {state_file.name}, so it is not a whole checkpoint"
                )
            for names in self._plain_files:
                if not any(any(Path(path).glob(name)) for name in names):
                    raise Error(_NO_OPTIMIZER.format(path, names[0]))
            return path
        return read_at(location, lambda reader: self._check_ours(reader, path, read_all))

    def _check_ours(self, reader: _core.Reader, path: str, read_all: bool) -> str:
        state_file, rank, ranks = Path(path, TRAINER_STATE_NAME), self._ranks.rank, self._ranks.size
        root = read_tree(reader)
        saved_state = str(tree.children(tree.select(root, ["trainer_state"], path))["trainer_state"]).encode()
        if rank == 0 and not state_file.exists():
            with publishing(state_file) as new:
                new.write_bytes(saved_state)
        if rank == 0 and state_file.read_bytes() != saved_state:  # Trainer reads it, and it has no checksum.
            raise CorruptionError(f"{state_file} is not as it was saved")
        if tree.children(root).keys().isdisjoint(("optimizer", "deepspeed")):
            raise Error(_NO_OPTIMIZER.format(path, "optimizer state (save_only_model was set)"))
        for saved_rank in range(rank, reader.ranks, ranks) if read_all else ():
            if damage := _core.verify(reader, saved_rank, lambda _: None):
                raise CorruptionError(damage[0])
        if reader.ranks != ranks and rank == 0 and "deepspeed" not in tree.children(root):
            warnings.warn(
                f"{path} was saved by {reader.ranks} ranks and {ranks} are resuming, so batches and random "
                "draws will differ from the saved run's",
                stacklevel=2,
            )
        return path
