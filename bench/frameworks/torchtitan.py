"""torchtitan's Trainer with its own checkpoint manager and with tidemill's: scripts/test-torchtitan.sh bench

torchtitan runs only its own models, so this is its Llama at about SmolLM2-135M's size, from random weights.
"""

import functools
from contextlib import closing
from pathlib import Path

import titan_cpu

# isort: split
import torchtitan_recipe
from torchtitan.components.checkpointer import CheckpointManager

from bench.frameworks.compare import ROWS, SAVE_EVERY, STEPS, Clock, compare
from tidemill.integrations.torchtitan import TidemillCheckpointManager

SIZE = {"width": 576, "layers": 30, "heads": 9}


def train(mode: str | None, folder: Path, clock: Clock) -> None:
    """`mode` is the async_mode of torchtitan's manager, or None for tidemill's."""
    config = titan_cpu.fit(torchtitan_recipe.llama(), **SIZE)
    config.dump_folder, config.training.steps = str(folder), STEPS
    config.training.num_tokens_per_microbatch_per_dp_rank *= ROWS
    manager = CheckpointManager if mode else TidemillCheckpointManager
    config.checkpointer = manager.Config(
        interval=SAVE_EVERY, keep_latest_k=2, last_save_model_only=False, async_mode=mode or "disabled"
    )
    with closing(config.build()) as trainer:
        built = trainer.engine.checkpointer
        save, timed = built.save, clock.saving()(built.save)
        built.save = lambda step, last_step: (save if step % SAVE_EVERY else timed)(step, last_step)
        built.maybe_wait_for_staging = clock.waiting()(built.maybe_wait_for_staging)
        with clock.running():
            trainer.train()
            built.close()


if __name__ == "__main__":
    theirs = {f"torchtitan, {mode}": functools.partial(train, mode) for mode in ("disabled", "async")}
    compare("torchtitan with FSDP2", ["torchtitan"], theirs, functools.partial(train, None), ranks=2)
