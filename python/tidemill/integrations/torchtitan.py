"""A checkpoint manager for torchtitan, whose saves are lazy and compressed.

The Checkpointer stores all that a run resumes from. What torchtitan hands to other tools stays torchtitan's
own work: a seed checkpoint, the last step's weights, and weights in Hugging Face's format.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import tidemill.integrations._torchtitan_version  # noqa: F401 (before an import that another version lacks)

# isort: split
from torchtitan.components.checkpointer import EMA, MODEL, BaseCheckpointManager, CheckpointManager
from torchtitan.config.override import derive, override
from torchtitan.observability import structured_logger

from tidemill._checkpoint import named
from tidemill._checkpoint.checkpointer import Checkpointer
from tidemill._checkpoint.handle import SaveHandle
from tidemill._core import CorruptionError, Error
from tidemill._state.extras import RngState
from tidemill._state.tree import Mismatch
from tidemill._storage.location import Location, locate
from tidemill.integrations import _torchtitan_mark
from tidemill.integrations.dcp import TidemillReader

__all__ = ["TidemillCheckpointManager", "use_tidemill"]

_log = logging.getLogger("tidemill")
# Above any real step, so that it is the one that torchtitan's own manager would resume from.
_MARKED = "step-999999999999"


class TidemillCheckpointManager(CheckpointManager):
    """Takes the place of torchtitan's CheckpointManager, whose config it honours.

    torchtitan builds it from `config`, and passes the things to save in `parts`. `latest` is the SaveHandle
    of the last save, or None.

    Raises:
        Error: If the config asks for `purge_exempt`, or another job is writing to the folder.
    Example:
        config.checkpointer = TidemillCheckpointManager.Config(interval=500, keep_latest_k=3)
    """

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        """torchtitan's options, and these of the Checkpointer."""

        keep_every: int | None = None
        keep_weights: int | None = None
        differences: bool = False
        codec: str = "auto"
        level: int = 1
        lazy: bool = True
        staging_bytes: int | None = None
        threads: int | None = None
        timeout: float = 600.0

    def __init__(self, config: Config, **parts: Any) -> None:
        self._checkpointer: Checkpointer | None = None
        self.latest: SaveHandle | None = None
        if config.purge_exempt is not None:
            raise Error("purge_exempt is not supported; set keep_every=N to keep every Nth step for good")
        if dist.get_backend() == "fake":
            raise Error("the ranks of a fake backend cannot agree on a checkpoint; set checkpointer=None")
        # Without torchtitan's thread for purging, and its process group for saving in the background.
        super().__init__(
            derive(config, CheckpointManager.Config, keep_latest_k=0, async_mode="disabled"), **parts
        )
        options = {name: getattr(config, name) for name in TidemillCheckpointManager.Config.__annotations__}
        self._checkpointer = Checkpointer(
            self.folder, keep=config.keep_latest_k or None, group=dist.group.WORLD, **options
        )
        if not self.load_only:
            self._decide(self._claim_folder)

    @property
    def _ckpt(self) -> Checkpointer:
        assert self._checkpointer is not None
        return self._checkpointer

    def _decide(self, action: Any) -> Any:
        self._ckpt._ranks.begin()
        return self._ckpt._ranks.decide(action)

    def _claim_folder(self) -> None:
        self._ckpt.lock()
        _torchtitan_mark.mark(f"{self.folder.rstrip('/')}/{_MARKED}", None)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        structured_logger.add_step_tag("checkpoint_save")
        if last_step and (self.last_save_model_only or curr_step == 0):
            self._save_last_step(curr_step)
        else:
            self.latest = self._ckpt.save(curr_step, self._state_to_save())
        if last_step:
            self._ckpt.wait()
        return True

    def _state_to_save(self) -> dict[str, Any]:
        """Under torchtitan's own names, so that the checkpoint converts to one that it can resume from."""
        state = {key: value for key, value in self.states.items() if key != MODEL} | _random_state()
        # Not the wrapper's state_dict(), which may hold copies. Only the live weights can be read lazily.
        for part in self.states[MODEL].model:
            state |= part.state_dict()
        return state

    def _maybe_wait_for_staging(self) -> None:
        # An optimizer's step that is replayed from a CUDA graph runs no hook, so this is its only fence.
        if self._checkpointer is not None:
            self._checkpointer.fence()

    def maybe_wait_for_saving(self) -> None:
        """Returns once every save is durable, or raises the first failure."""
        if self._checkpointer is not None:
            self._checkpointer.wait()

    def close(self) -> None:
        """Waits for the saves and frees the folder. Raises if one has failed."""
        if self._checkpointer is not None:
            self._checkpointer.close()

    def __del__(self) -> None:
        """Not torchtitan's, which would swallow a failure that tidemill reports at exit."""

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Resumes from `step`, or with -1 from the last checkpoint. Tells whether anything was loaded."""
        if (ranks := self._decide(lambda: self._choose(step))) is None:
            return bool(super().load(step))
        with structured_logger.log_trace_span("checkpoint_load"):
            states = self._states_to_load(model_only=False)
            self._resume(states, None if step == -1 else step, ranks)
        if EMA in self.states and EMA not in states:
            self.states[EMA].load_state_dict({})  # It starts again from the restored weights.
        return True

    def _choose(self, step: int) -> int | None:
        """How many ranks saved the checkpoint to resume from. None if that is not one of the Checkpointer."""
        steps = self._ckpt.steps()
        if step == -1 and steps and self._find_load_step() > steps[-1]:
            return None
        if step != -1 and step not in steps:
            return None
        ranks: int | None = self._ckpt._restoring.load(None if step == -1 else step, lambda each: each.ranks)
        return ranks

    def _resume(self, states: dict[str, Any], step: int | None, ranks: int) -> None:
        if ranks == dist.get_world_size():
            state = self._flattened_model_states_sd(states) | _random_state()
            try:
                restored = self._ckpt.restore(state, step, partial=bool(self.exclude_from_loading))
            except Mismatch as mismatch:  # Nothing is written yet, and every rank has got this.
                _log.info("tidemill: loading by name, since %s", str(mismatch).partition("\n")[0])
            else:
                if restored is None:
                    raise Error(f"the checkpoints in {self.folder} have gone while they were being read")
                states[MODEL].load_state_dict(state)
                return _log.info("tidemill: resumed from step %d in %s", restored, self.folder)

        def attempt(checkpoint: Location) -> str:
            self._load_by_name(states, checkpoint.path)
            return checkpoint.path

        self._ckpt._ranks.begin()
        if (path := self._ckpt._restoring.newest(step, attempt, self._ckpt._ranks)) is None:
            raise Error(f"the checkpoints in {self.folder} have gone while they were being read")
        _log.warning("tidemill: resumed from %s in another layout, so without its random state", path)

    def _load_by_name(self, states: dict[str, Any], path: str) -> None:
        """As torchtitan loads its own: each value from whichever rank saved it."""
        state = self._flattened_model_states_sd(states)
        try:
            dcp.load(state, storage_reader=TidemillReader(path))
        except dcp.CheckpointException as failed:
            errors = [error for error, _ in failed.failures.values()]
            kind = CorruptionError if all(isinstance(each, CorruptionError) for each in errors) else Error
            raise kind(f"cannot load {path}: {errors[0]}") from failed
        states[MODEL].load_state_dict(state)

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **formats: bool) -> None:
        """For `initial_load_path`, and for a folder `step-N`, which a TidemillWriter may have written."""
        if not formats["from_hf"] and named.holds_checkpoint(locate(checkpoint_id)):
            self._load_by_name(states, checkpoint_id)
        else:
            super()._load_checkpoint(states, checkpoint_id, **formats)

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        if checkpoint_dir.endswith(f"/{_MARKED}"):
            return False
        is_theirs = bool(super()._is_resumable_checkpoint(checkpoint_dir))
        return is_theirs or named.holds_checkpoint(locate(checkpoint_dir))


def _random_state() -> dict[str, RngState]:
    """Under a key for each rank, since DCP's format has room for only one value under a key."""
    return {f"tidemill_rng_{dist.get_rank()}": RngState()}


def use_tidemill(config: Any, **options: Any) -> TidemillCheckpointManager.Config:
    """An override that gives a recipe tidemill's manager, with the checkpoint `config` that it has.

    `options` are further fields of `TidemillCheckpointManager.Config`.

    Raises:
        Error: If the recipe has a manager other than torchtitan's default one.
    Example:
        torchrun -m torchtitan.train ... --override tidemill.integrations.torchtitan.use_tidemill
    """
    if type(config) not in (CheckpointManager.Config, TidemillCheckpointManager.Config):
        raise Error(f"tidemill cannot take the place of a {type(config).__qualname__}; drop this override")
    derived: TidemillCheckpointManager.Config = derive(config, TidemillCheckpointManager.Config, **options)
    return derived


override(target=BaseCheckpointManager.Config, description="tidemill's lazy checkpoints")(use_tidemill)
