"""Ordinary PyTorch programs run on the simulated GPU, and get the CPU's results."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gpu_sim
from torchrun import torchrun

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_training_matches_the_cpu(kind):
    torch.manual_seed(0)
    on_cpu = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    on_gpu, inputs = copy.deepcopy(on_cpu).cuda(), torch.randn(5, 3, 8)
    for model, device in ((on_cpu, "cpu"), (on_gpu, "cuda")):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, **{kind: True})
        model(inputs.to(device)).sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)


def test_a_grad_scaler_skips_the_step_that_overflows_under_autocast():
    model = torch.nn.Linear(4, 4, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-38)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(torch.ones(2, 4, device="cuda")).log_softmax(1).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), optimizer.state[model.weight]["step"].item()) == (4, 1)


def test_a_non_blocking_download_arrives_only_when_waited_for():
    host = torch.zeros(2, 3, pin_memory=True)
    gpu_sim.reset()
    host.copy_(torch.ones(3, 2, device="cuda", dtype=torch.half).T, non_blocking=True)
    assert host.sum() == 0
    torch.cuda.synchronize()
    assert host.sum() == 6
    assert gpu_sim.counts()["bytes.runtime.to_host.pinned"] == host.nbytes


def test_pinning_can_be_refused():
    with gpu_sim.configured(runtime_pin_limit=0), pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("waits", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_sync_debug_mode_sees_waits(waits):
    torch.cuda.set_sync_debug_mode("error")
    try:
        value = torch.ones(1, device="cuda") * 2
        with pytest.raises(RuntimeError, match="synchronizing"):
            waits(value)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_operators_run_in_other_threads_in_inference_mode_and_when_printing():
    @torch.inference_mode()
    def compute():
        return repr(torch.arange(4, device="cuda").view(2, 2).T.reshape(4).float())

    with ThreadPoolExecutor() as pool:
        assert pool.submit(compute).result() == "tensor([0., 2., 1., 3.], device='cuda:0')"


def test_mixing_devices_is_an_error():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_ddp_and_fsdp_train_on_two_gpus():
    with gpu_sim.configured(devices=3):
        output = torchrun(2, Path(__file__).with_name("two_ranks.py"))
    assert "rank 0 used ['context.1']" in output
    assert "rank 1 used ['context.2']" in output
