import os
import signal

import pytest
import transformers

from integration_support import assert_same
from tiny_trainer import BEST, AtStep, outcome, scripted_scores, tiny_trainer


class Terminating(transformers.TrainerCallback):
    """Between two batches of a step, where the plain Trainer would save the wrong random state."""

    def __init__(self, step):
        self._step = step

    def on_substep_end(self, args, state, control, **_):
        if state.global_step + 1 == self._step:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("step", [3, 6])  # In an epoch, and at its end, with a save before its evaluation.
def test_sigterm_saves_after_the_step_and_the_resume_is_exact(step, tmp_path):
    arguments = {"save_steps": 6, "eval_strategy": "epoch"}
    whole = tiny_trainer(tmp_path / "whole", kind=transformers.Trainer, **arguments)
    whole.train()
    before, arguments["enable_jit_checkpoint"] = signal.getsignal(signal.SIGTERM), True
    stopped = tiny_trainer(tmp_path, given={"callbacks": [Terminating(step)]}, **arguments)
    stopped.train()
    assert [each.name for each in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{step}"]
    assert signal.getsignal(signal.SIGTERM) == before
    resumed = tiny_trainer(tmp_path, seed=1, restore_callback_states_from_checkpoint=True, **arguments)
    resumed.train(resume_from_checkpoint=True)
    assert_same(outcome(resumed), outcome(whole))


def test_the_checkpoint_to_resume_from_stays_beside_the_best(tmp_path):
    terminate = AtStep({3: lambda: os.kill(os.getpid(), signal.SIGTERM)})
    given = {"callbacks": [terminate], "compute_metrics": scripted_scores([9])}
    tiny_trainer(tmp_path, given=given, enable_jit_checkpoint=True, save_total_limit=1, **BEST).train()
    assert sorted(each.name for each in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
