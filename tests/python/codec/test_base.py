"""compress and decompress with `base=`."""

import pytest
import torch

import tidemill
from codec import spec_reader
from codec.test_round_trip import DTYPES, bits, patterned

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

DIFFERENCE = 4


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def trained(*shape, step=1e-4, dtype=torch.float32):
    """Weights after an update, and before it."""
    base = noise(*shape) / 20
    return (base + step * noise(*shape, seed=1)).to(dtype), base.to(dtype)


def chunks_of(blob):
    return spec_reader.read_blob(blob, check_chunks=False)[3]


def methods(blob):
    return [chunk[8] for chunk in chunks_of(blob)]


def round_trip(tensor, base, **options):
    before = bits(base).clone()
    blob = tidemill.compress(tensor, base=base, **options)
    restored = tidemill.decompress(blob, base=base)
    assert (restored.dtype, restored.shape) == (tensor.dtype, tensor.shape)
    assert torch.equal(bits(restored), bits(tensor)) and torch.equal(bits(base), before)
    assert len(blob) <= len(tidemill.compress(tensor, **options))
    return blob


def refused(words, call, *arguments, **options):
    with pytest.raises(tidemill.Error, match=words) as caught:
        call(*arguments, **options)
    assert not isinstance(caught.value, tidemill.CorruptionError)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(dtype):
    base = patterned(dtype, (50, 130))
    for every in (16, 1000):
        data = bits(base).clone()
        data[::every] += 1
        assert methods(round_trip(data.view(dtype).view(base.shape), base)) == [DIFFERENCE]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_any_special_value_may_become_any_other(dtype):
    tensor, base = trained(40, 100, dtype=dtype)
    info = torch.finfo(dtype)
    special = torch.tensor([0, 1, info.tiny / 2, info.max, torch.inf, torch.nan], dtype=dtype)
    special = torch.cat([special, -special])
    tensor[:12, :12], base[:12, :12] = special[:, None], special[None, :]
    assert methods(round_trip(tensor, base)) == [DIFFERENCE]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1,), (129,), (3, 5, 7), (300, 4099)], ids=str)
def test_any_shape_comes_back(shape):
    round_trip(*trained(*shape, dtype=torch.bfloat16))


def test_neither_tensor_need_be_contiguous():
    tensor, base = trained(64, 200)
    blob = tidemill.compress(tensor.T[::2], base=base.T[::2])
    assert blob == round_trip(tensor.T[::2].contiguous(), base.T[::2].contiguous())
    assert methods(blob) == [DIFFERENCE]
    assert torch.equal(tidemill.decompress(blob, base=base.T[::2]), tensor.T[::2])


def test_each_chunk_takes_the_smaller_form_on_any_number_of_threads():
    tensor, base = trained(4, 256, 1024)
    tensor[1] = noise(256, 1024, seed=2)
    tensor[2] = base[2]
    tensor[3] = 0
    blob = round_trip(tensor, base, threads=1)
    assert [method == DIFFERENCE for method in methods(blob)] == [True, False, True, False]
    assert len(chunks_of(blob)[2]) == 20
    assert tidemill.compress(tensor, base=base, threads=3) == blob


@pytest.mark.parametrize("codec", ["auto", "ans", "zstd", "none"])
def test_a_base_never_costs_bytes_even_where_the_plain_form_does_unusually_well(codec):
    values = noise(64, 256)
    for tensor in (
        values.bfloat16().float(),
        values[:1].expand(64, -1),
        values * (torch.arange(64) % 16 == 0)[:, None],
        values * (values > 2),
        values[:, :1].exp() * values[:1].exp(),
        values.mul(4).round(),
        torch.full_like(values, 1.5),
    ):
        for spread in (1, 1 << 6, 1 << 12, 1 << 20, 1 << 23):
            offsets = noise(64, 256, seed=3).mul(spread).int()
            round_trip(
                tensor.contiguous(), (tensor.view(torch.int32) + offsets).view(torch.float32), codec=codec
            )


def test_a_base_that_gains_nothing_gives_the_ordinary_blob():
    tensor, base = noise(100, 100), noise(100, 100, seed=1)
    assert round_trip(tensor, base) == tidemill.compress(tensor)


@pytest.mark.parametrize(
    ("dtype", "step", "ratio"),
    [(torch.float32, 1e-5, 2.1), (torch.bfloat16, 1e-4, 8), (torch.bfloat16, 3e-7, 100)],
)
def test_small_updates_take_little_room(dtype, step, ratio):
    tensor, base = trained(256, 1024, step=step, dtype=dtype)
    assert len(round_trip(tensor, base)) < tensor.nbytes / ratio


@pytest.mark.parametrize("step", [0, 1e-8, 1e-6, 1e-3])
def test_a_base_that_is_wrong_in_one_value_is_named_and_is_not_damage(step):
    tensor, base = trained(64, 1024, step=step, dtype=torch.bfloat16)
    blob = tidemill.compress(tensor, base=base)
    changed = (tensor != base).view(-1).nonzero()[:1].view(-1).tolist()
    for position in (0, base.numel() - 1, *changed):
        for flip in (1, 1 << 9):
            wrong = base.clone()
            wrong.view(torch.int16).view(-1)[position] ^= flip
            refused("wrong base.*chunk 1 of 1", tidemill.decompress, blob, base=wrong)


def test_a_base_that_is_missing_or_of_another_kind_is_named():
    tensor, base = trained(20, 100)
    blob = tidemill.compress(tensor, base=base)
    refused("without its base", tidemill.decompress, blob)
    for other, words in (
        (base.bfloat16(), "dtype and shape.*float32.*bfloat16"),
        (base.view(100, 20), r"dtype and shape.*20, 100.*100, 20"),
        (blob, "base must be a torch.Tensor, not bytes"),
        (base.to("meta"), "base that is on the meta device"),
    ):
        refused(words, tidemill.compress, tensor, base=other)
        refused(words, tidemill.decompress, blob, base=other)


def test_any_flip_or_cut_is_corruption():
    tensor, base = trained(20, 100, dtype=torch.bfloat16)
    blob = tidemill.compress(tensor, base=base)
    assert methods(blob) == [DIFFERENCE]
    for at in range(len(blob)):
        for data in (blob[:at], blob[:at] + bytes([blob[at] ^ 1 << at % 8]) + blob[at + 1 :]):
            with pytest.raises(tidemill.CorruptionError):
                tidemill.decompress(data, base=base)


@pytest.mark.gpu
@pytest.mark.encodes_nothing
def test_cuda_tensors_go_through_the_host():
    tensor, base = trained(100, 100)
    blob = tidemill.compress(tensor.cuda(), base=base.cuda())
    assert blob == tidemill.compress(tensor, base=base) and methods(blob) == [DIFFERENCE]
    restored = tidemill.decompress(blob, base=base.cuda(), device="cuda")
    assert restored.is_cuda and torch.equal(restored.cpu(), tensor)
    refused("without its base", tidemill.decompress, blob, device="cuda")
