"""`enable_jit_checkpoint`: one more checkpoint when SIGTERM comes.

Trainer's own may save after a step's batches have drawn their random numbers, and each rank decides alone.
"""

import signal
from typing import Any

from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.signals import StopSignals


class Preemption:
    """Takes over from Trainer's callback, and listens until `close`."""

    def __init__(self, trainer: Any) -> None:
        if (theirs := trainer.pop_callback(JITCheckpointCallback)) and theirs.jit_manager:
            signal.signal(signal.SIGTERM, theirs.jit_manager._original_sigterm_handler or signal.SIG_DFL)
        self._signals = StopSignals([signal.SIGTERM])
        self._last_step = -1
        self.cut_short = False  # Whether training has stopped before its end.

    def is_due(self, trainer: Any, ranks: Ranks) -> bool:
        """Every rank asks after each step's logging, evaluation and save, and again after an epoch's."""
        state = trainer.state
        epoch_has_ended, self._last_step = state.global_step == self._last_step, state.global_step
        # A resumed run would skip what is left to do at the epoch's end.
        ends_epoch = float(state.epoch or 0).is_integer() or trainer.control.should_training_stop
        return (epoch_has_ended or not ends_epoch) and ranks.any(bool(self._signals.received))

    def close(self) -> None:
        self._signals.close()
