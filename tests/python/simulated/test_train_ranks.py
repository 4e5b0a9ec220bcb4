"""`tidemill train` as two ranks on two simulated GPUs. Collectives go through gloo, not NCCL."""

import pytest
import torch.distributed as dist
from frameworks.train_ranks import assert_alike, train, usual_flags

import gpu_sim
from cli_support import as_flags

pytestmark = pytest.mark.gpu


def on_two_gpus(stack):
    stack.enter_context(gpu_sim.configured(devices=2))
    dist.is_nccl_available = lambda: False
    stack.callback(lambda: print("used", *(name for name in gpu_sim.counts() if name.startswith("context."))))


def test_each_rank_takes_its_own_gpu_and_they_equal_one_process(command, tmp_path):
    flags = usual_flags(tmp_path) | {"dtype": "float32"}
    printed = train(2, flags | {"device": None, "out": tmp_path / "run"}, prepare=on_two_gpus)
    assert "on 2 cuda ranks" in printed[0]
    # Gloo's own thread touches the first GPU in every rank.
    assert printed[0].endswith("used context.0\n") and printed[1].endswith("context.1\n")
    assert command("train", *as_flags(flags | {"out": tmp_path / "alone"})).code == 0
    assert_alike(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(
    ("ranks", "device", "cause"),
    [(3, None, "3 ranks needs a GPU, and PyTorch sees 2"), (2, "cuda:1", "2 ranks on one GPU")],
)
def test_ranks_may_not_share_a_gpu(tmp_path, ranks, device, cause):
    flags = usual_flags(tmp_path) | {"device": device, "out": tmp_path / "run"}
    assert cause in train(ranks, flags, prepare=on_two_gpus, codes=[1] * ranks)[0]
