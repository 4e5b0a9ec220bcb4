"""What the ranks of test_deepspeed_state.py run."""

import pytest
import torch.distributed as dist
from frameworks.deepspeed_model import initialize, snapshot, train

import tidemill
from integration_support import assert_same
from tidemill.integrations import _deepspeed_state


def save_under_a_key(folder):
    for stage in (2, 3):
        engine = initialize(stage, "bf16")
        state = {"engine": _deepspeed_state.capture(engine, {"epoch": 3}), "rng": tidemill.RngState()}
        with tidemill.Checkpointer(
            folder / f"{stage}", keep=1, keep_weights=1, group=dist.group.WORLD
        ) as ckpt:
            train(engine)
            first, early = ckpt.save(1, state), snapshot(engine)
            engine.save_checkpoint(folder / f"{stage}-theirs")
            train(engine)
            second, late = ckpt.save(2, state), snapshot(engine)
            losses = train(engine, 2)
            assert (first.stats.lazy, second.stats.lazy) == (False, True)
            ckpt.wait()
        dist.barrier()

        resumed = initialize(stage, "bf16", seed=1)
        with pytest.raises(tidemill.Error, match="keep_weights has thinned"):
            _deepspeed_state.restore(resumed, thinned(folder, stage), "engine")
        with pytest.raises(tidemill.Error, match="no DeepSpeed engine's state under 'rng'"):
            _deepspeed_state.restore(resumed, folder / f"{stage}", "rng")
        _deepspeed_state.restore(resumed, thinned(folder, stage), "engine", load_module_only=True)
        assert_same(snapshot(resumed)["weights"], early["weights"])
        assert _deepspeed_state.restore(resumed, folder / f"{stage}", "engine")["epoch"] == 3
        assert_same(snapshot(resumed), late)
        assert train(resumed, 2) == losses

        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        theirs = get_fp32_state_dict_from_zero_checkpoint(folder / f"{stage}-theirs")
        ours = _deepspeed_state.consolidate(thinned(folder, stage), "engine")
        assert_same(ours, {name: each.float() if name != "calls" else each for name, each in theirs.items()})


def thinned(folder, stage):
    (found,) = (folder / f"{stage}").glob("*-step-*1")
    return found
