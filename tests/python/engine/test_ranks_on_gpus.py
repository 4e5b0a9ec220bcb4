"""Two ranks of an Engine on GPUs: through gloo, which the simulated ones have too, and through NCCL."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import forked_ranks
import gpu_sim
from engine.on_ranks import world
from engine.test_rank_failures import fails, hang_in_a_step, on_rank, raising
from engine.test_ranks import LORA, assert_trains_alike
from engine.tiny import NOTHING, plain, tiny_engine
from tidemill._engine.nccl import NcclTransport
from tidemill._engine.options import Simulation

pytestmark = pytest.mark.gpu


def train(backend):
    rank = int(os.environ["RANK"])
    device = torch.device("cuda", rank % torch.cuda.device_count())
    dist.init_process_group(backend)
    bfloat16 = {"dtype": "bfloat16", "lr": 1e-3, "config": {"num_hidden_layers": 1}}
    for options, margins in ((bfloat16, {"rel": 2e-2, "atol": 2e-3}), ({"lora": LORA}, {}), ({}, {})):
        shared = tiny_engine(**options, **world(), device="auto", _simulation=Simulation(poison=True))
        assert shared.device == device
        assert isinstance(shared._ranks.transport, NcclTransport) == (backend == "nccl")
        with torch.cuda.device(device):
            assert_trains_alike(shared, tiny_engine(**options, device=device), **margins)

    head = shared._templates.model.lm_head
    with on_rank(1, head, raising(KeyError())), fails(1, KeyError, "KeyError"):
        shared.step(plain())
    hang_in_a_step(shared, plain(), dist.new_group(backend="gloo"))
    assert not shared.step(plain()).skipped and shared.steps == 4
    if gpu_sim.is_active():
        assert_half_the_traffic(device)


def assert_half_the_traffic(device):
    moved = []
    for own in (world(), {}):
        engine = tiny_engine(**own, device=device, most=NOTHING, config={"hidden_size": 128, "head_dim": 32})
        assert not gpu_sim.counts()["misuses"]
        gpu_sim.reset()
        engine.step(plain())
        moved.append([gpu_sim.counts()[f"bytes.driver.{way}.pinned"] for way in ("to_device", "to_host")])
    assert moved[0] == pytest.approx([each / 2 for each in moved[1]], rel=0.05) and all(moved[0])


def test_two_ranks_train_as_one_process_through_gloo():
    with gpu_sim.configured(devices=2) if gpu_sim.is_active() else nullcontext():
        forked_ranks.run(2, train, "gloo")


def require_real_gpus(count):
    if gpu_sim.is_active() or torch.cuda.device_count() < count:
        pytest.skip(f"NCCL WAS NOT TESTED HERE: this needs {count} real GPU{'s' * (count > 1)}")


def test_two_ranks_train_as_one_process_through_nccl():
    require_real_gpus(2)
    forked_ranks.run(2, train, "nccl")


def test_nccl_takes_the_transports_calls_on_one_gpu():
    require_real_gpus(1)
    transport = NcclTransport(0, 1, 60, torch.device("cuda", 0), torch.bfloat16)
    transport.reserve(4 * 100)
    transport.connect(dist.HashStore())
    given = torch.randn(256, device="cuda:0", dtype=torch.bfloat16).view(torch.uint8)
    whole, summed, stream = torch.zeros_like(given), torch.zeros_like(given), torch.cuda.Stream(0)
    torch.cuda.synchronize(0)
    transport.gather(given, whole, [(0, 128), (128, 384)], stream.cuda_stream)
    transport.reduce(summed, whole, [(0, 128), (128, 384)], stream.cuda_stream)
    stream.synchronize()
    transport.check()
    transport.close()
    assert torch.equal(summed, given)
