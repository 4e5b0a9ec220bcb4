"""Which checkpoint a Trainer resumes from, and reading it. Trainer would skip whatever is missing."""

import warnings
from pathlib import Path
from typing import Any

from tidemill import _core
from tidemill._checkpoint import saver
from tidemill._core import CorruptionError, Error
from tidemill._state import tree
from tidemill._state.reader import is_checkpoint, open_reader, read_tree
from tidemill._state.restorer import Restorer
from tidemill._storage.location import locate
from tidemill.integrations._trainer_folder import DAMAGE_NOTE, TRAINER_STATE, TrainerFolder

_NO_OPTIMIZER = (
    "cannot resume from {}: it has no {}, so the optimizer would start afresh. "
    "To train on from its weights, load them into the model and do not resume"
)


def is_ours(path: str) -> bool:
    return is_checkpoint(locate(path))


def choose(folder: TrainerFolder, given: str | None) -> str:
    """`given` if it is complete, or else the newest checkpoint that is not damaged. Collective."""
    if given is not None:
        _check(folder, given, read_all=False)
        return given
    steps = folder.decide(lambda: [int(each.name.rpartition("-")[2]) for each in folder.checkpoints()])
    if not steps:
        raise Error(f"cannot resume: {folder.path} holds no finished checkpoint")
    while True:
        path = folder.path_of(steps.pop())
        try:
            # Trainer reads a checkpoint in stages and cannot turn back, so damage must be found first.
            _check(folder, path, read_all=bool(steps))
        except CorruptionError as error:
            if not steps:
                raise
            _note_damage(folder, path, str(error))
        else:
            return path


def _note_damage(folder: TrainerFolder, path: str, cause: str) -> None:
    warnings.warn(f"passing over the damaged checkpoint {path}: {cause}", stacklevel=4)
    folder.decide(lambda: Path(path, DAMAGE_NOTE).write_text(cause + "\n", encoding="utf-8"))


def _check(folder: TrainerFolder, path: str, read_all: bool) -> None:
    if folder.ranks is None:
        _check_share(path, read_all, 0, 1)
    else:
        ranks = folder.ranks
        ranks.together(lambda: _check_share(path, read_all, ranks.rank, ranks.size))


def _check_share(path: str, read_all: bool, rank: int, ranks: int) -> None:
    if not Path(path).is_dir():
        raise Error(f"cannot resume from {path}: there is no such folder")
    state_file = Path(path, TRAINER_STATE)
    if not is_ours(path):
        if not state_file.is_file():
            raise Error(
                f"cannot resume from {path}: it has no {TRAINER_STATE}, so it is not a whole checkpoint"
            )
        for name in ("optimizer.pt", "scheduler.pt"):
            if not Path(path, name).is_file():
                raise Error(_NO_OPTIMIZER.format(path, name))
        return
    reader = open_reader(path)
    parts = dict(tree.pairs(tree.select(read_tree(reader), ["trainer_state"], path)))
    # Trainer reads the file, which has no checksum of its own.
    if not state_file.is_file() or state_file.read_bytes() != parts["trainer_state"].encode():
        raise CorruptionError(f"{state_file} is missing, or is not as it was saved")
    if "optimizer" not in dict(tree.pairs(read_tree(reader))):
        raise Error(_NO_OPTIMIZER.format(path, "optimizer state (save_only_model was set)"))
    for saved_rank in range(rank, reader.ranks, ranks) if read_all else ():
        if damage := _core.verify(reader, saved_rank, lambda _: None):
            raise CorruptionError(damage[0])
    if reader.ranks != ranks and rank == 0:
        warnings.warn(
            f"{path} was saved by {reader.ranks} ranks and {ranks} are resuming, so batches and random "
            "draws will differ from the saved run's",
            stacklevel=2,
        )


def restore(path: str, state: dict[str, Any], rank: int) -> None:
    """Fills some of a checkpoint's top-level parts in place."""
    saver.fence_all()
    reader = open_reader(path)
    restorer = Restorer(reader, rank % reader.ranks, state, keep_rng=rank >= reader.ranks)
    restorer.read()
    restorer.apply()
