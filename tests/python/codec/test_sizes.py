"""What a user would hope of the compressed size. The bounds come from each input's entropy."""

import pytest
import torch

import tidemill


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bits_each(tensor, **options):
    blob = tidemill.compress(tensor, **options)
    assert torch.equal(tidemill.decompress(blob).view(torch.uint8), tensor.view(torch.uint8))
    return 8 * len(blob) / tensor.numel()


def second_moment(*shape):
    """A row scale times a column scale, with noise of a third of a binade. Each matrix has its own."""
    *stack, rows, cols = shape
    return (
        2 * torch.randn(*stack, rows, 1) + 2 * torch.randn(*stack, 1, cols) + torch.randn(shape) / 3 - 30
    ).exp2()


@pytest.mark.parametrize("shape", [(512, 1024), (128, 14336), (6, 200, 768), (8192, 192)])
def test_prediction_finds_row_and_column_scales_at_any_shape(shape):
    # 23.5 bits are noise; the scales would cost 3.1 more.
    assert bits_each(second_moment(*shape)) < 23.9


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [
        (torch.bfloat16, 10.6),
        (torch.float16, 13.6),
        (torch.float32, 26.6),
        (torch.float64, 55.7),
        (torch.float8_e4m3fn, 6.6),
        (torch.float8_e5m2, 5.6),
    ],
    ids=str,
)
def test_normal_values_come_close_to_their_entropy(dtype, bound):
    assert bits_each(torch.randn(512, 1024, dtype=torch.float64).to(dtype)) < bound


def test_zero_moments_take_almost_nothing():
    assert bits_each(torch.zeros(1024, 1024)) < 0.003


def test_rows_that_never_had_a_gradient_are_free():
    moment = second_moment(4096, 256)
    moment[torch.rand(4096) < 0.9] = 0
    assert bits_each(moment) < 24.3 * moment.count_nonzero() / moment.numel()


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_upcast_values_cost_what_they_did_before(narrow):
    weight = torch.randn(512, 1024).to(narrow)
    assert bits_each(weight.float()) < bits_each(weight) + 0.1


def test_repeats_and_small_integers_shrink():
    assert bits_each(torch.arange(2048).repeat(64, 1)) < 0.5
    assert bits_each(torch.arange(200_000)) < 17
    assert bits_each(torch.randint(50_000, (200_000,))) < 16
    assert bits_each(torch.randn(1024).repeat(200, 1)) < 0.5
    assert bits_each(torch.ones(512, 512, dtype=torch.bool).tril()) < 0.1
    assert bits_each(torch.rand(512, 512) < 0.5) < 1.1
    assert bits_each(torch.randn(512, 512).where(torch.rand(512, 512) < 0.05, 0)) < 3


@pytest.mark.parametrize("codec", ["auto", "ans", "zstd", "none"])
def test_noise_grows_by_under_a_thousandth_and_a_header(codec):
    for shape in [(4,), (3000, 1028), (40_000, 4)]:
        noise = torch.randint(256, shape, dtype=torch.uint8).view(torch.float32)
        assert len(tidemill.compress(noise, codec=codec)) < 1.001 * noise.nbytes + 100


def test_zstd_takes_a_level():
    words = torch.randint(256, (500, 8), dtype=torch.uint8)[torch.randint(500, (20_000,))]
    fast, default, slow = (bits_each(words, codec="zstd", level=level) for level in (-5, 1, 19))
    assert fast > default > slow
