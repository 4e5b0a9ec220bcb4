import random

import pytest
import torch

import tidemill
from codec import spec_reader


@pytest.mark.parametrize("codec", ["ans", "zstd", "none"])
@pytest.mark.encodes_nothing
def test_any_flip_cut_or_addition_is_corruption(codec, device):
    blob = tidemill.compress(torch.randn(16, 64).bfloat16(), codec=codec)
    choose = random.Random(0)
    damaged = [b"", blob + b"\0", bytes(len(blob))]
    for at in [*range(120), *choose.sample(range(len(blob)), 200)]:
        damaged += [blob[:at], blob[:at] + bytes([blob[at] ^ 1 << choose.randrange(8)]) + blob[at + 1 :]]
    for data in damaged:
        with pytest.raises(tidemill.CorruptionError):
            tidemill.decompress(data, device=device)


def test_swapped_chunks_are_corruption():
    blob = tidemill.compress(torch.arange(2.0).repeat_interleave(1 << 18))
    first, second = spec_reader.read_blob(blob)[3]
    with pytest.raises(tidemill.CorruptionError, match="chunk 1 of 2"):
        tidemill.decompress(blob.replace(first + second, second + first))


@pytest.mark.encodes_nothing
def test_damage_in_one_of_many_chunks_stops_every_thread(device):
    blob = bytearray(tidemill.compress(torch.randn(2048, 1024)))
    blob[len(blob) // 2] ^= 1
    with pytest.raises(tidemill.CorruptionError):
        tidemill.decompress(blob, threads=4, device=device)


def shrunk(size):
    tensor = torch.ones(100)[10:]
    tensor.untyped_storage().resize_(size)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [1.0], "not list"),
        (lambda: torch.ones(3, device="meta"), "meta device"),
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "int_repr"),
        (lambda: shrunk(0), "freed"),
        (lambda: shrunk(398), "freed"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,)), "is a Wrapper"),
    ],
)
def test_what_cannot_be_compressed_is_refused_with_the_reason(make, words):
    with pytest.raises(tidemill.Error, match=words):
        tidemill.compress(make())


@pytest.mark.parametrize(
    "option", [{"codec": "lz4"}, {"level": 23}, {"level": 1.5}, {"threads": 0}, {"threads": "2"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(tidemill.Error, match=next(iter(option))):
        tidemill.compress(torch.ones(3), **option)


def test_decompress_names_a_bad_argument():
    with pytest.raises(tidemill.Error, match="not str"):
        tidemill.decompress("blob")
    for device in ("nowhere", "cuda:99"):
        with pytest.raises(tidemill.Error, match=device):
            tidemill.decompress(tidemill.compress(torch.ones(3)), device=device)
