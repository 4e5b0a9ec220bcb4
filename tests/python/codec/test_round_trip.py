import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tidemill
from tidemill import _core
from tidemill._tensors import view

CODECS = ["auto", "ans", "zstd", "none"]
QUANTISED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTISED, key=str
)
EMPTY = [pytest.param(shape, marks=pytest.mark.encodes_nothing) for shape in [(0,), (3, 0, 5)]]

pytestmark = [
    pytest.mark.filterwarnings("ignore:ComplexHalf"),
    # A GPU that falls back to the host would otherwise pass.
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


def bits(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8).cpu()


def patterned(dtype, shape, seed=0, device="cpu"):
    """Bytes that are part skewed and part noise, so that every dtype has something to code."""
    count = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).geometric(0.3, count).astype(np.uint8)
    data[::2] *= 37
    return (
        torch.empty(count, dtype=torch.uint8).copy_(torch.from_numpy(data)).to(device).view(dtype).view(shape)
    )


def assert_round_trip(tensor, **options):
    before = bits(tensor).clone()
    blob = tidemill.compress(tensor, **options)
    on_gpu = tensor.is_cuda and tensor.numel() and options.get("codec") in ("ans", "none")
    decoded = on_gpu and _core.kernel_record(0)[2]
    restored = tidemill.decompress(blob, device=tensor.device)
    assert not on_gpu or _core.kernel_record(0)[2] > decoded
    assert (restored.dtype, restored.shape, restored.device) == (tensor.dtype, tensor.shape, tensor.device)
    assert torch.equal(bits(restored), before)
    assert torch.equal(bits(tensor), before)
    return blob


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(dtype, device):
    tensor = patterned(dtype, (50, 130), device=device)
    sizes = {codec: len(assert_round_trip(tensor, codec=codec)) for codec in CODECS}
    assert sizes["ans"] < sizes["none"]
    strided = tidemill.decompress(tidemill.compress(tensor[::2]))
    assert torch.equal(bits(strided), bits(tensor).view(50, -1)[::2].reshape(-1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_nan_payloads_infinities_signed_zeros_and_denormals_survive(dtype, device):
    tensor = torch.randn(2048, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    limbs = tensor.view(torch.int16).view(-1, dtype.itemsize // 2)
    # Every sign, exponent and leading mantissa, under a zero tail and under a random one.
    limbs[::16, -1] = limbs[1::16, -1] = torch.arange(-(1 << 15), 1 << 15)
    limbs[::16, :-1] = 0
    assert len(assert_round_trip(tensor.to(device), codec="ans")) < tensor.nbytes


@pytest.mark.parametrize("shape", [(), *EMPTY, (1,) * 64, (700_001,), (300_000, 3), (5, 70_001), (70, 9000)])
def test_any_shape(shape, device):
    assert_round_trip(patterned(torch.float32, shape, device=device))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 40), max_size=3),
    st.sampled_from(CODECS),
    st.integers(0, 99),
)
def test_random_tensors(dtype, shape, codec, seed):
    assert_round_trip(patterned(dtype, shape, seed), codec=codec)


def test_views_give_their_values(device):
    base = torch.randn(64, 300, dtype=torch.complex64, device=device)
    half = base.real.bfloat16().reshape(-1)
    parameter = torch.nn.Parameter(base.real.clone())
    for tensor in (
        base.T,
        base[3:5, 7],
        base.conj(),
        base.conj().imag,
        base[0].expand(9, -1),
        half[1:],
        parameter,
    ):
        assert torch.equal(tidemill.decompress(tidemill.compress(tensor), device=device), tensor)


def test_the_bytes_do_not_depend_on_threads_or_device(device):
    tensor = torch.randn(1500, 1100)
    expected = tidemill.compress(tensor, threads=1)
    assert tidemill.compress(tensor.to(device), threads=5) == expected
    assert torch.equal(tidemill.decompress(expected, threads=5, device=device).cpu(), tensor)


@pytest.mark.parametrize("codec", CODECS)
def test_the_cpu_device_takes_the_gpus_path(codec):
    tensor = torch.randn(1500, 1100)
    memory = torch.empty(7 << 20, dtype=torch.uint8)
    scratch = memory[-memory.data_ptr() % 256 :]
    on_device = _core.DeviceCodec(view(scratch), 0, codec, 1)
    blob = on_device.compress(view(tensor), 2)
    assert blob == tidemill.compress(tensor, codec=codec)
    restored = torch.empty_like(tensor)
    on_device.decompress(memoryview(blob), view(restored))
    assert torch.equal(restored, tensor)
    assert on_device.time_kernels(view(tensor))[0] == pytest.approx(len(tidemill.compress(tensor)), rel=1e-3)


def test_calls_from_several_threads_do_not_mix(device):
    tensors = [patterned(torch.bfloat16, (600, 1000), seed, device) for seed in range(4)]
    blobs = {}
    workers = [
        threading.Thread(target=lambda i=i: blobs.update({i: assert_round_trip(tensors[i])}))
        for i in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(set(blobs.values())) == 4


def test_any_bytes_like_blob_is_read():
    tensor = torch.randn(1000)
    blob = tidemill.compress(tensor)
    spaced = np.repeat(np.frombuffer(blob, np.uint8), 2)[::2]
    for form in (bytearray(blob), memoryview(b"x" + blob)[1:], np.frombuffer(blob, np.int8), spaced):
        assert torch.equal(tidemill.decompress(form), tensor)


@pytest.mark.gpu
def test_work_queued_on_the_current_stream_comes_first():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(200_000_000)
        tensor += 1
        assert tidemill.decompress(tidemill.compress(tensor)).eq(1).all()


@pytest.mark.gpu
@pytest.mark.encodes_nothing
def test_the_host_and_the_gpu_read_each_others_zstd():
    tensor = torch.arange(3_000_000) % 1000
    blob = tidemill.compress(tensor.cuda(), codec="zstd")
    assert len(blob) < tensor.nbytes / 4
    assert torch.equal(tidemill.decompress(blob), tensor)
    assert torch.equal(
        tidemill.decompress(tidemill.compress(tensor, codec="zstd"), device="cuda").cpu(), tensor
    )
