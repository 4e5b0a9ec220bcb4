"""What the child processes of test_processes.py run."""

import hashlib
import os
import signal
import time

import torch

from checkpoint.training import fingerprint, make_state, train
from tidemill import Checkpointer, RngState, _core


def run(folder, steps, channel):
    torch.set_num_threads(1)
    state = make_state("fused", width=400)
    with Checkpointer(folder, keep=1) as ckpt:
        last = ckpt.restore(state)
        channel.send(last)
        handles = {}
        for step in range((last or 0) + 1, steps + 1):
            train(state, 3)
            handles[step] = ckpt.save(step, state)
            if step - 1 in handles:
                handles[step - 1].wait()
                channel.send(step - 1)
    del state["rng"]  # Python's and numpy's generators are seeded by each process.
    channel.send(hashlib.sha256(repr(fingerprint(state)).encode()).hexdigest())


def readme_loop_on_the_gpu(folder, killed_at, channel):
    torch.manual_seed(0)
    model = torch.nn.Linear(512, 512).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rng": RngState()}
    with Checkpointer(folder, keep=3) as ckpt:
        last = ckpt.restore(state)
        for step in range((last or 0) + 1, 13):
            model(torch.randn(8, 512, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 4 == 0:
                ckpt.wait()
                ckpt.save(step, state)
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
    channel.send((last, _core.kernel_record(0), fingerprint([model, optimizer])))


def leave_a_worker_behind(folder, channel):
    ckpt = Checkpointer(folder)
    ckpt.save(1, {}).wait()
    if (worker := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    channel.send(worker)
    os.kill(os.getpid(), signal.SIGKILL)


def save_and_return(folder, channel):
    Checkpointer(folder).save(1, {"w": torch.randn(5_000_000)})
