"""What users do with a GPU, for `machines.run_on`. Each program checks its own results."""

import contextlib
import ctypes
import io
import resource
import signal
from pathlib import Path

import pytest
import torch

import gpu_sim
import tidemill
from checkpoint.training import fingerprint, make_state, train, trusting
from engine.tiny import plain, tiny_engine
from tidemill import Checkpointer, _core
from tidemill._cli.main import main


def weights(values):
    """A state whose tensors are read lazily."""
    parameters = [torch.nn.Parameter(each, requires_grad=each.is_floating_point()) for each in values]
    return {"weights": parameters, "optimizer": torch.optim.SGD(parameters)}


def assert_stored(checkpointer, values, step=None):
    for stored, value in zip(checkpointer.load(step)["weights"], values, strict=True):
        assert torch.equal(stored, value.cpu())


def save_and_resume(folder):
    """Saves twice, resumes bit for bit, and compresses. Returns the counts from the second save on."""
    state = make_state(device="cuda", width=128)
    state["wide"] = torch.randn(20, 20_000, device="cuda")
    with Checkpointer(folder) as ckpt:
        for step in (1, 2):
            train(state)
            if step == 2:
                gpu_sim.reset()
            ckpt.save(step, state)
            ckpt.fence()
        train(state)
        resumed = make_state(device="cuda", width=128, seed=1)
        resumed["wide"] = torch.zeros_like(state["wide"])
        expected = fingerprint({key: value for key, value in state.items() if key != "rng"})
        assert ckpt.restore(resumed) == 2
    counts = gpu_sim.counts()
    train(resumed)
    assert fingerprint({key: value for key, value in resumed.items() if key != "rng"}) == expected

    tensor = state["model"][0].weight.detach()
    blob = tidemill.compress(tensor)
    assert blob == tidemill.compress(tensor.cpu())
    assert torch.equal(tidemill.decompress(blob, device="cuda"), tensor)
    return counts


def save_and_resume_on_rocm(folder):
    torch.version.hip = "7.0"
    save_and_resume(folder)
    return gpu_sim.counts()


def train_on_rocm(model, out):
    torch.version.hip = "7.0"
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        code = main(["train", f"--model={model}", f"--data={model}/data.txt", f"--out={out}"])
    return code, printed.getvalue()


def save_views(folder):
    """Returns how far PyTorch's memory on the GPU rose, and the counts."""
    base = torch.randn(300, 1100, device="cuda")
    image = torch.randn(20, 30, 5, 7, device="cuda").to(memory_format=torch.channels_last)
    waves = torch.randn(70, 90, dtype=torch.complex64, device="cuda")
    many = torch.randn([2] * 10, device="cuda").permute(*range(9, -1, -1))
    views = [base.T, base[5:, 3::2], base[0, :9].expand(40, -1), image, waves.T, waves.conj(), many]
    torch.cuda.reset_peak_memory_stats()
    with Checkpointer(folder, lazy=False) as ckpt:
        ckpt.save(1, {"weights": views[:5]})
    with trusting(Checkpointer(folder)) as ckpt:
        ckpt.save(2, weights(views[:5]))
        rise = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        ckpt.save(3, {"weights": views})
    tidemill.save({"weights": views}, folder / "file")
    for step in (1, 2, 3):
        assert_stored(ckpt, views[: 7 if step == 3 else 5], step)
    assert all(map(torch.equal, tidemill.load(folder / "file", "cuda")["weights"], views))
    return rise


def save_what_is_still_on_its_way(folder):
    """The copy is queued on a side stream, and the simulator runs it only when something waits for it."""
    values = torch.randn(64, 1024).pin_memory()
    state = weights([torch.zeros(64, 1024, device="cuda")])
    with trusting(Checkpointer(folder)) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        state["weights"][0].data.copy_(values, non_blocking=True)
        ckpt.save(1, state).wait()
        # A restore comes after such a copy too.
        state["weights"][0].data.copy_(torch.zeros(64, 1024).pin_memory(), non_blocking=True)
        ckpt.restore(state)
    assert_stored(ckpt, [values])
    torch.cuda.synchronize()
    return torch.equal(state["weights"][0].cpu(), values)


def break_a_kernel_between_saves(folder, kernel):
    """Returns the steps that were committed, and the error if there was one."""
    values = [torch.randn(256, 1024, device="cuda") for _ in range(8)]
    error = None
    with trusting(Checkpointer(folder)) as ckpt:
        ckpt.save(1, weights(values)).wait()
        with gpu_sim.configured(**kernel):
            try:
                ckpt.save(2, weights(values)).wait()
            except tidemill.Error as failure:
                error = str(failure)
        ckpt.save(3, weights(values))
    for step in ckpt.steps():
        assert_stored(ckpt, values, step)
    return ckpt.steps(), error


def code_with_a_broken_kernel(fault, first):
    tensor = torch.randn(1024, 1024, device="cuda")
    blob = tidemill.compress(tensor.cpu())
    tidemill.compress(tensor[0])
    with gpu_sim.configured(**fault):
        if first == "decompress":
            assert torch.equal(tidemill.decompress(blob, device="cuda"), tensor)
        assert tidemill.compress(tensor) == blob


def save_as_memory_comes_free(folder):
    """Returns the largest batch of each save."""
    values = [torch.randn(20 * 256, 1024, device="cuda")]
    batches = []
    with trusting(Checkpointer(folder, codec="none", check_on_device=False)) as ckpt:
        for step, free_mib in enumerate([60, 100, 1000]):
            with gpu_sim.configured(memory_bytes=gpu_sim.counts()["device_bytes"] + (free_mib << 20)):
                gpu_sim.reset()
                ckpt.save(step, weights(values)).wait()
                batches.append(gpu_sim.counts()["largest_grid.pack_kernel"])
    return batches


def save_columns(folder):
    base = torch.randn(6, 500, 400, device="cuda")
    views = [base[:, :, 7], base[::2, 10:13, 5:300:3].permute(2, 0, 1), base[0, 0].unfold(0, 8, 2)]
    gpu_sim.reset()
    with trusting(Checkpointer(folder)) as ckpt:
        ckpt.save(1, weights(views))
    assert_stored(ckpt, views)
    return sum(view.nbytes for view in views)


def save_to_a_full_disk(folder):
    values = [torch.randn(3072, 1024, device="cuda")]
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with trusting(Checkpointer(folder, staging_bytes=0, codec="none")) as ckpt:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
        with pytest.raises(tidemill.Error) as failure:
            ckpt.save(1, weights(values)).wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        ckpt.save(2, weights(values))
    assert_stored(ckpt, values)
    return str(failure.value)


def save_with_nvcomp(folder):
    """Returns how many tiles the GPU encoded and decoded."""
    ctypes.CDLL(Path(__file__).parents[3] / "build/gpu-sim/libnvcomp.so.6")
    values = [(torch.arange(2 * 256 * 1024) % 1000).float().cuda(), torch.randint(256, (999,)).byte().cuda()]
    blank = weights([torch.zeros_like(each) for each in values])
    with trusting(Checkpointer(folder, codec="zstd")) as ckpt:
        ckpt.save(1, weights(values))
        ckpt.restore(blank)
    assert_stored(ckpt, values)
    assert all(map(torch.equal, blank["weights"], values))
    return _core.kernel_record(0)[1:]


def save_from_two_gpus(folder):
    values = [torch.randn(300, 1024, device=f"cuda:{index}") for index in (1, 2, 1)]
    blank = weights([torch.zeros_like(each) for each in values])
    with trusting(Checkpointer(folder, staging_bytes=0)) as ckpt:
        ckpt.save(1, weights(values))
        ckpt.restore(blank)
    assert all(map(torch.equal, blank["weights"], values))
    return torch.cuda.current_device()


def save_in_batches(folder, tiles):
    """Returns the counts of the first save, and those of the second at its fence and at its end."""
    values = [torch.randn(256 * tiles, 1024).cuda()]
    state = weights(values)
    with trusting(Checkpointer(folder, check_on_device=False)) as ckpt:
        ckpt.save(1, state).wait()
        first = gpu_sim.counts()
        gpu_sim.reset()
        handle = ckpt.save(2, state)
        handle.wait()
    assert_stored(ckpt, values)
    return first, gpu_sim.counts(), handle.stats.stored_bytes


def train_an_engine():
    engine = tiny_engine(device="cuda", dtype="float32")
    return [engine.step([plain(seed=step)]).loss for step in range(3)]
