"""An engine's state under one key of a Checkpointer's, as the Trainer and Accelerate store it."""

from frameworks import deepspeed_cpu
from frameworks import deepspeed_state_jobs as jobs

import forked
import forked_ranks

forked.preload(*deepspeed_cpu.PRELOADED)


def test_an_engine_saves_lazily_resumes_and_consolidates_even_when_thinned(tmp_path):
    forked_ranks.run(2, jobs.save_under_a_key, tmp_path)
