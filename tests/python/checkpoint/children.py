"""What the child processes of test_processes.py run."""

import hashlib
import multiprocessing
import os
import resource
import signal
import subprocess
import time

import torch

from checkpoint.training import fingerprint, held, make_state, train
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


def save_and_be_terminated(folder, pending, channel):
    ckpt = Checkpointer(folder / "run")
    with held(ckpt) as release:
        ckpt.save(1, {"w": torch.ones(9)})
        if not pending:
            release()
            ckpt.wait()
        channel.send("saving")
        while not (folder / "go").exists():
            time.sleep(0.01)
    time.sleep(60)


def stop_signals_in_a_fork(folder, channel):
    def terminated_child():
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    ends = []
    for signals in ([], [signal.SIGTERM]):
        with Checkpointer(folder, stop_signals=signals) as ckpt, held(ckpt):
            ckpt.save(1, {})
            ends.append(terminated_child())
    channel.send(ends)


def step_in_one_graph(channel):
    class Increment(torch.optim.Optimizer):
        def step(self):
            weight.detach().add_(1)

    weight = torch.zeros(1, requires_grad=True)
    torch.compile(Increment([weight], {}).step, backend="eager", fullgraph=True)()
    channel.send(weight.item() == 1)


def signal_data_workers(folder, number, channel):
    multiprocessing.current_process().daemon = False
    with Checkpointer(folder, stop_signals=[number]) as ckpt:
        loader = torch.utils.data.DataLoader(range(20), num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        next(batches)
        (worker,) = batches._workers
        subprocess.run(["sh", "-c", f"kill -{int(number)} {worker.pid} {os.getpid()}"], check=True)
        rest = [int(next(batches)) for _ in range(10)]
        channel.send((rest, ckpt.should_stop()))
        worker.terminate()
        worker.join()
        channel.send(worker.exitcode)


def save_with_little_address_space(folder, staging_bytes, channel):
    state = {"w": torch.ones(100_000_000)}
    with open("/proc/self/statm") as file:
        size = int(file.read().split()[0]) * os.sysconf("SC_PAGESIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + (350 << 20), -1))
    with Checkpointer(folder, staging_bytes=staging_bytes, threads=1) as ckpt:
        ckpt.save(1, state)
    channel.send(ckpt.steps())
