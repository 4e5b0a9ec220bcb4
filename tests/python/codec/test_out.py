"""`decompress(out=)`, which fills a tensor that the caller already has."""

import pytest
import torch

import tidemill


def test_it_fills_and_returns_out_and_touches_nothing_around_it(device):
    tensor = torch.randn(64, 200).bfloat16()
    whole = torch.full((tensor.numel() + 2,), 7.0, dtype=torch.bfloat16, device=device)
    out = whole[1:-1].view_as(tensor)
    assert tidemill.decompress(tidemill.compress(tensor.to(device)), out=out) is out
    assert torch.equal(out.cpu(), tensor)
    assert whole.cpu()[[0, -1]].tolist() == [7, 7]


@pytest.mark.encodes_nothing
def test_a_parameter_may_be_its_own_base(device):
    earlier = torch.randn(64, 200)
    later = earlier + 1e-6
    blob = tidemill.compress(later, base=earlier)
    assert len(blob) < len(tidemill.compress(later)) / 2
    weight = torch.nn.Parameter(earlier.to(device))
    assert tidemill.decompress(blob, base=weight, out=weight) is weight
    assert torch.equal(weight.cpu(), later)


def test_autograd_sees_the_write():
    weight = torch.nn.Parameter(torch.ones(4))
    loss = weight.square().sum()
    tidemill.decompress(tidemill.compress(torch.zeros(4)), out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_can_be_filled():
    with torch.inference_mode():
        out = torch.zeros(4)
    assert tidemill.decompress(tidemill.compress(torch.ones(4)), out=out).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ([0.0], {}, "must be a torch.Tensor, not list"),
        (torch.zeros(3, 2), {}, r"shape \[2, 3\], but out is torch.float32 of shape \[3, 2\]"),
        (torch.zeros(2, 3, dtype=torch.int32), {}, "out is torch.int32"),
        (torch.zeros(3, 2).T, {}, "must be contiguous"),
        (torch.zeros(1).expand(2, 3), {}, "must be contiguous"),
        (torch.zeros(2, 3, device="meta"), {}, "is on the meta device"),
        (torch.zeros(2, 3).to_sparse(), {}, "is sparse"),
        (torch.zeros(2, 3), {"device": "cuda"}, "leave out device='cuda'"),
    ],
)
def test_an_out_that_does_not_suit_is_refused(out, options, message):
    with pytest.raises(tidemill.Error, match=message):
        tidemill.decompress(tidemill.compress(torch.ones(2, 3)), out=out, **options)


def test_out_may_not_hold_the_blob():
    blob = tidemill.compress(torch.ones(4, dtype=torch.uint8))
    memory = bytearray(blob)
    with pytest.raises(tidemill.Error, match="holds the blob"):
        tidemill.decompress(memory, out=torch.frombuffer(memory, dtype=torch.uint8)[-4:])
    assert memory == blob
