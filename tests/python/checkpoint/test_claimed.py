"""An integration that fences a framework's step says which tensors are saved lazily."""

import pytest
import torch

import tidemill
from integration_support import assert_same, slow_checkpoints
from tidemill._state import optimizers


@pytest.mark.parametrize("claimed", ["copy", "master"])
def test_only_what_is_claimed_is_read_after_the_save_has_returned(tmp_path, claimed):
    master = torch.nn.Parameter(torch.randn(4096))
    state = {"master": master, "copy": master.detach().bfloat16()}
    optimizer = torch.optim.SGD([master])
    optimizers.claimed[optimizer] = lambda: [state[claimed]]
    with slow_checkpoints() as disk, tidemill.Checkpointer(tmp_path) as ckpt:
        optimizer.step()
        ckpt.save(1, state).wait()
        optimizer.step()
        expected = {name: each.detach().clone() for name, each in state.items()}
        with disk.held():
            handle = ckpt.save(2, state)
            state["master" if claimed == "copy" else "copy"].detach().zero_()
        handle.wait()
        assert_same(ckpt.load(), expected)
        with disk.held():
            handle = ckpt.save(3, state)
            state[claimed].detach().add_(1)
        with pytest.raises(tidemill.Error, match=claimed):
            handle.wait()
        with pytest.warns(UserWarning, match="Later saves copy"):
            ckpt.wait()
        ckpt.save(4, state)
